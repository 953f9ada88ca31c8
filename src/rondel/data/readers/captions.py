"""The reader of caption: a table of images' names and their captions."""

import json
import re
from collections.abc import Mapping
from pathlib import Path

from rondel.arrays import Floats32
from rondel.data.readers.images import ARRAYS, IMAGES, read_features, read_image
from rondel.data.readers.pairs import Pairs, remember
from rondel.data.reading import Known, Reading
from rondel.data.tables import column_names
from rondel.data.tables.load import read_table
from rondel.data.tables.source import Source
from rondel.data.tables.table import Column, Table
from rondel.data.text.decode import TextFile
from rondel.data.waiting import watched
from rondel.errors import FormatError, RondelError
from rondel.options import Options
from rondel.parsing import Entries, entry, parsing
from rondel.store.paths import existing, files_in
from rondel.store.vocabulary import normal

Picture = Path | Floats32  # its file, or its features


def read_captions(source: Source, options: Options, labelled: bool, known: Known) -> Pairs[Picture]:
    """Without captions, DATA may also be an image, a folder of them, or a file of features."""
    path = existing(source) if isinstance(source, str | Path) else None
    if path and (path.is_dir() or path.suffix.lower() in IMAGES + ARRAYS):
        if labelled:
            raise RondelError(f"{path}: give the file of captions, and this with --images")
        table, options = _listing(path, options)
    else:
        table = (path and _coco(path, options)) or read_table(source, options)
    image = _image_column(table, options, labelled)
    cells = [re.sub(r"#\d+$", "", cell.strip()) for cell in image.cells]
    inputs = _inputs(list(dict.fromkeys(cells)), table.reading, options, path)
    numbers = {name: i for i, name in enumerate(inputs)}
    owners = list(map(numbers.get, cells))
    pairs = Pairs(table.reading, list(inputs.values()), [], table, owners, list(inputs))
    return _with_captions(pairs, image, options) if labelled else pairs


def _with_captions(pairs: Pairs[Picture], image: Column, options: Options) -> Pairs[Picture]:
    """Returns the images that have captions, with those as their references."""
    table = pairs.table
    others = [c for c in table.columns if c is not image and c.kind == "text"]
    caption = table.find("target", options.target[0]) if options.target else None
    _, caption = remember(
        table, image, caption or table.only("target", others, column_names.TEXT, "texts")
    )
    table.note("empty captions skipped", (i for i, c in enumerate(caption.cells) if not c.strip()))
    pairs.references = [[] for _ in pairs.inputs]
    for owner, text in zip(pairs.owners, caption.cells, strict=True):
        if owner is not None and text.strip():
            pairs.references[owner].append(text.strip())
    return pairs.take([i for i, captions in enumerate(pairs.references) if captions])


def _listing(path: Path, options: Options) -> tuple[Table, Options]:
    if path.suffix.lower() in ARRAYS:
        cells = list(read_features(path, None))
        options = options.but(features=[str(path)], images=None)
    else:
        folder, files = (path, files_in(path)) if path.is_dir() else (path.parent, [path])
        cells = [file.relative_to(folder).as_posix() for file in files if _is_image(file.name)]
        options = options if options.features else options.but(images=str(folder))
    if not cells:
        raise RondelError(f"{path} holds no images")
    reading = Reading(str(path), "images")
    return Table(reading, [Column("image", cells)], range(1, len(cells) + 1), options), options


def _coco(path: Path, options: Options) -> Table | None:
    if path.suffix.lower() != ".json":
        return None
    text = TextFile(path, options.encoding).read()
    try:
        with parsing(ValueError, RecursionError):
            stored = json.loads(text)
        files = Entries(
            (entry(image, "id", float | str), str(entry(image, "file_name")))
            for image in entry(stored, "images", list)
        )
        rows = [
            (files[entry(note, "image_id", float | str)], str(entry(note, "caption")))
            for note in entry(stored, "annotations", list)
        ]
    except FormatError:
        return None  # another kind of JSON, which is read as a table
    columns = [
        Column(name, [row[i] for row in rows]) for i, name in enumerate(["image", "caption"])
    ]
    return Table(Reading(str(path), "COCO JSON"), columns, range(1, len(rows) + 1), options)


def _is_image(name: str) -> bool:
    return name.partition("#")[0].strip().lower().endswith(IMAGES)


def _image_column(table: Table, options: Options, labelled: bool) -> Column:
    if len(table.columns) == 1 and not labelled:
        return table.columns[0]
    if options.source:
        return table.find("source", options.source)
    files = [c for c in table.columns if any(map(_is_image, c.sample))]
    return table.only("source", files or table.columns[:1], column_names.IMAGE, "images")


def _located(name: str, flag: str, data: Path | None) -> Path:
    """A model stores only the last name of a path, which is also looked for beside the data."""
    path = Path(name).expanduser()
    for place in (path, (data.parent if data else Path()) / path):
        if place.exists():
            return place.absolute()
    raise RondelError(f"{path}: no such file or folder; give its path with {flag}")


def _inputs(
    wanted: list[str], reading: Reading, options: Options, data: Path | None
) -> dict[str, Picture]:
    """Returns the path or the features of each readable image. Its suffix may be left out."""
    if bool(options.images) == bool(options.features) or len(options.features or []) > 1:
        raise RondelError("caption needs either --images DIR or --features FILE")
    stored: Mapping[str, Picture]
    if options.features:
        place = _located(options.features[0], "--features", data)
        stored, reading.choices["features"] = read_features(place, wanted), [str(place)]
    else:
        place = _located(options.images or "", "--images", data)
        files = [file for file in files_in(place) if _is_image(file.name)]
        stored = {file.relative_to(place).as_posix(): file for file in files}
        reading.choices["images"] = str(place)
    known = {normal(name): picture for name, picture in stored.items()}
    short: dict[str, list[Picture]] = {}
    for name, picture in known.items():
        short.setdefault(_short(name), []).append(picture)
    pictures, missing, corrupt = {}, [], []
    for _, name in watched(enumerate(wanted), "Checking images", lambda at: at[0] / len(wanted)):
        matches = [known[normal(name)]] if normal(name) in known else short.get(_short(name), [])
        if len(matches) != 1:
            missing.append(repr(name))
        elif isinstance(matches[0], Path) and not _readable(matches[0]):
            corrupt.append(repr(name))
        else:
            pictures[name] = matches[0]
    if not pictures:
        raise RondelError(
            f"{reading.name}: none of its images, such as {wanted[0]!r}, can be read from {place}"
        )
    reading.note(f"images skipped, as {place.name} does not have them", missing, "image")
    reading.note("corrupt or oversized images skipped", corrupt, "image")
    return pictures


def _short(name: str) -> str:
    name = normal(name).replace("\\", "/").rpartition("/")[2].lower()
    return name.rpartition(".")[0] if _is_image(name) else name


def _readable(path: Path) -> bool:
    try:
        return read_image(path, 8) is not None
    except RondelError:
        return False
