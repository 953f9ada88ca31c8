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

from rondel.errors import FormatError, RondelError
from rondel.parsing import Entries, parse_json, parsing
from rondel.store.writing import write_whole

FORMAT_VERSION = 3

Arrays = dict[str, NDArray[Any]]  # of whatever types a file held


@contextlib.contextmanager
def reporting_damage(path: Path) -> Iterator[None]:
    """Reports a failed check of a stored file as that file's damage. Any other error is a bug."""
    try:
        yield
    except FormatError as error:
        raise RondelError(f"{path} is damaged ({error!s:.200}); copy or make it again") from None


def check_version(path: Path, version: object) -> None:
    """Refuses a file that a later release wrote."""
    if type(version) is not int or version < 1:
        raise FormatError(f"{version!r:.40} is no format version")
    if version > FORMAT_VERSION:
        raise RondelError(
            f"{path} has format version {version!r}, and this rondel reads up to "
            f"{FORMAT_VERSION}; upgrade rondel"
        )


def read_arrays(path: Path) -> tuple[Arrays, Any]:
    """Returns a safetensors file's arrays, and the JSON that `write_arrays` put beside them."""
    with reporting_damage(path):
        # The last two are for a type of number that NumPy lacks.
        refusals = SafetensorError, OSError, ValueError, TypeError, AttributeError
        with parsing(*refusals), safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            arrays = Entries((name, file.get_tensor(name)) for name in file.keys())  # noqa: SIM118
        if not isinstance(about := parse_json(metadata.get("rondel", "{}")), dict):
            raise FormatError("its metadata is no JSON object")
        stored = about.pop("checksum", None)
        if stored not in (None, checksum(arrays, about)):
            raise FormatError("its checksum does not match")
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
        raise FormatError(f"{wrong[0]} holds NaN or infinities")
