"""Stored arrays, and files that may be damaged."""

import contextlib
import json
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from rondel.errors import RondelError, is_out_of_memory
from rondel.store.writing import write_whole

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
        if is_out_of_memory(error):
            raise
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
        about = json.loads((file.metadata() or {}).get("rondel", "{}"))
        arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        stored = about.pop("checksum", None)  # version 1 has none
        if stored not in (None, checksum(arrays, about)):
            raise ValueError("its checksum does not match")
        return arrays, about


def write_arrays(path: Path, arrays: Arrays, about: Mapping[str, object]) -> None:
    metadata = {"rondel": json.dumps({**about, "checksum": checksum(arrays, about)})}
    write_whole(path, safetensors.numpy.save(arrays, metadata))


def checksum(arrays: Arrays, about: Mapping[str, object]) -> int:
    total = zlib.crc32(json.dumps(about).encode())
    for name in sorted(arrays):
        total = zlib.crc32(arrays[name].tobytes(), zlib.crc32(name.encode(), total))
    return total


def check_finite(arrays: Arrays) -> None:
    if wrong := [name for name, array in arrays.items() if not np.isfinite(array).all()]:
        raise ValueError(f"{wrong[0]} holds NaN or infinities")
