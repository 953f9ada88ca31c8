"""Photographs, and features that were computed from them elsewhere."""

import warnings
import zipfile
import zlib
from pathlib import Path

import numpy as np
import safetensors
from numpy.typing import NDArray
from PIL import Image, ImageOps

from rondel.arrays import Floats32
from rondel.data.tables.load import read_table
from rondel.errors import RondelError
from rondel.options import Options
from rondel.parsing import parsing
from rondel.store.files import Arrays, reporting_damage
from rondel.store.paths import existing

IMAGES = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".avif")
ARRAYS = (".npz", ".npy", ".safetensors")
_DTYPES = {"BF16": "<u2", "BOOL": "?"} | {
    f"{kind}{8 * size}": f"<{kind.lower()}{size}"
    for kind in "FIU"
    for size in (1, 2, 4, 8)
    if (kind, size) != ("F", 1)
}


def read_image(path: Path, size: int) -> NDArray[np.uint8]:
    """Returns [size, size, 3]: upright, in colour, and on white where it is transparent."""
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path) as stored:
            stored.draft("RGB", (size, size))
            image = ImageOps.exif_transpose(stored)
            if image.mode.startswith("I"):  # 16 bits, which `convert` would clip
                image = Image.fromarray((np.asarray(image) // 257).astype(np.uint8))
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")
            return np.asarray(image.resize((size, size), Image.Resampling.BICUBIC))
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise RondelError(f"{path} cannot be read as an image ({error})") from None


def read_features(source: str | Path, wanted: list[str] | None) -> dict[str, Floats32]:
    """Returns features by image. Rows without names belong to the `wanted` images in order."""
    if not (path := existing(source)).is_file():
        raise RondelError(f"--features: {path} is not a plain file")
    if path.suffix.lower() not in ARRAYS:
        table = read_table(path, Options())
        if len(table.columns) < 2:
            raise RondelError(f"--features: {path} needs a column of images, and then numbers")
        rows = np.stack([table.numbers(column) for column in table.columns[1:]], 1)
        return _checked(path, dict(zip(table.columns[0].cells, rows, strict=True)))
    arrays = _arrays(path)
    titles = [array for array in arrays.values() if array.dtype.kind in "US"]
    numbers = [array for array in arrays.values() if array.dtype.kind not in "US"]
    if len(numbers) != 1 or numbers[0].ndim < 2:
        return _checked(path, arrays)
    names = titles[0].astype(str).ravel().tolist() if titles else wanted
    names = list(map(str, range(len(numbers[0])))) if names is None else names
    if len(names) != len(numbers[0]):
        raise RondelError(
            f"--features: {path} has {len(numbers[0]):,} rows for {len(names):,} images; "
            "store each image's features under its name"
        )
    return _checked(path, dict(zip(names, numbers[0], strict=True)))


def _arrays(path: Path) -> Arrays:
    if path.suffix.lower() == ".safetensors":
        return _safetensors(path)
    try:
        with path.open("rb") as file:
            stored = np.load(file, allow_pickle=False)
            arrays = {"": stored} if isinstance(stored, np.ndarray) else dict(stored)
    except (ValueError, OSError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise RondelError(f"--features: {path} holds no plain arrays ({error})") from None
    # NumPy has no bfloat16, and saves that of JAX as plain pairs of bytes.
    return {n: _widened(a.view("<u2")) if a.dtype == "V2" else a for n, a in arrays.items()}


def _safetensors(path: Path) -> Arrays:
    """Reads the tensors without safetensors.numpy, which cannot read bfloat16."""
    with reporting_damage(path), parsing(safetensors.SafetensorError):
        tensors = dict(safetensors.deserialize(path.read_bytes()))
    arrays = {}
    for name, stored in sorted(tensors.items()):
        if (kind := stored["dtype"]) not in _DTYPES:
            raise RondelError(f"--features: {path} holds {kind} numbers; save them as float32")
        array = np.frombuffer(stored["data"], _DTYPES[kind]).reshape(stored["shape"])
        arrays[name] = _widened(array) if kind == "BF16" else array
    return arrays


def _widened(bits: NDArray[np.uint16]) -> Floats32:
    """A bfloat16 is the upper half of a float32."""
    return (bits.astype(np.uint32) << 16).view(np.float32)


def _checked(path: Path, arrays: Arrays) -> dict[str, Floats32]:
    size = next((array.size for array in arrays.values()), 0)
    for name, array in arrays.items():
        if (
            array.dtype.kind not in "fiub"
            or not 0 < array.size == size
            or not np.isfinite(array).all()
        ):
            raise RondelError(f"--features: in {path}, {name!r} is not {size} finite numbers")
    return {name.strip(): array.astype(np.float32).ravel() for name, array in arrays.items()}
