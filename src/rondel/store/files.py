"""Writing a file whole or not at all, and reading one that may be damaged."""

import contextlib
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import safetensors.numpy
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from rondel.errors import RondelError

FORMAT_VERSION = 2

Arrays = dict[str, NDArray[Any]]  # of whatever types a file held


@contextlib.contextmanager
def reporting_damage(path: Path) -> Iterator[None]:
    """Whatever goes wrong while a stored file is taken apart is that file's damage."""
    try:
        yield
    except RondelError:
        raise
    except (
        *(ValueError, LookupError, TypeError, AttributeError, ArithmeticError),
        *(RuntimeError, OSError, SafetensorError),
    ) as error:
        lines = [line.strip() for line in str(error).splitlines()]
        cause = f"no {error}" if isinstance(error, KeyError) else " ".join(lines[:2])
        raise RondelError(f"{path} is damaged ({cause[:200]}); copy or make it again") from None


def check_version(path: Path, version: object) -> None:
    """Every earlier version opens as it is."""
    if type(version) is not int or version < 1:
        raise ValueError(f"{version!r:.40} is no format version")
    if version > FORMAT_VERSION:
        raise RondelError(
            f"{path} has format version {version!r}, and this rondel reads up to "
            f"{FORMAT_VERSION}; upgrade rondel"
        )


def read_arrays(path: Path) -> tuple[Arrays, Any]:
    """A safetensors file's arrays, and the JSON that `write_arrays` put beside them."""
    with reporting_damage(path), safe_open(path, "numpy") as file:
        about = json.loads((file.metadata() or {}).get("rondel", "null"))
        return {name: file.get_tensor(name) for name in file.keys()}, about  # noqa: SIM118


def write_arrays(path: Path, arrays: Arrays, about: object = None) -> None:
    metadata = None if about is None else {"rondel": json.dumps(about)}
    write_whole(path, safetensors.numpy.save(arrays, metadata))


def write_whole(path: Path, content: bytes | Iterable[bytes]) -> None:
    """Replaces a file atomically: after a crash or on a full disk, the old one is still there."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        partial.unlink(missing_ok=True)
        with partial.open("xb") as file:
            file.writelines([content] if isinstance(content, bytes) else content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise RondelError(f"cannot write {path}: {error.strerror}") from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
