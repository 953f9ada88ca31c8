"""CoNLL and CoNLL-U: a word a line, and an empty line after each sentence."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from conllu.exceptions import ParseException
from conllu.parser import DEFAULT_FIELDS, parse_id_value

from rondel.data.readers.examples import Tagged
from rondel.data.reading import Reading
from rondel.data.tables import column_names
from rondel.data.tables.load import TYPED
from rondel.data.tables.numbers import is_number
from rondel.data.tables.source import Source
from rondel.data.tables.table import Column, Table
from rondel.data.text.decode import TextFile
from rondel.errors import RondelError
from rondel.options import Options
from rondel.store.paths import existing, files_in

_SUFFIXES = (".conll", ".conllu", ".bio", ".iob", ".iob2")
_UNIVERSAL = re.compile(r"^\d+(\t[^\t\n]*){9}$", re.MULTILINE)


@dataclass
class Document:
    """The file's lines, to be written back with other tags."""

    lines: list[str]
    rows: list[int]  # the line of each word, counted from 0
    field: int | None  # that holds the tag; None if there is none, and tags are appended
    separator: str

    def with_tags(self, tags: Sequence[str]) -> str:
        lines = self.lines.copy()
        for row, tag in zip(self.rows, tags, strict=True):
            fields = _fields(lines[row], self.separator)
            place = len(fields) if self.field is None else self.field
            fields[place : place + 1] = [tag]
            lines[row] = self.separator.join(fields)
        return "\n".join(lines)


def _fields(line: str, separator: str) -> list[str]:
    """Only spaces and tabs part fields: a no-break space may be a word."""
    return line.rstrip(" \t").split("\t") if separator == "\t" else re.findall(r"[^ \t]+", line)


def read_conll(source: Source, options: Options, labelled: bool) -> Tagged[list[str]] | None:
    """None if the source is some other kind of table."""
    if not isinstance(source, str | Path) or options.features or options.separator or options.group:
        return None
    path = existing(source)
    paths = (
        [p for p in files_in(path) if p.suffix.lower() in _SUFFIXES] if path.is_dir() else [path]
    )
    if not paths or path.suffix.lower() in (*TYPED, ".csv"):
        return None
    files = [TextFile(file, options.encoding) for file in paths]
    text = "\n\n".join(file.read() for file in files)
    lines, universal = text.split("\n"), bool(_UNIVERSAL.search(text[:1_000_000]))
    head = [
        line
        for line in lines[:2000]
        if line.strip(" \t") and not line.startswith(("#", "-DOCSTART-"))
    ]
    separator = "\t" if 2 * sum("\t" in line for line in head) > len(head) else " "
    widths = Counter(len(_fields(line, separator)) for line in head)
    width = max(widths, key=lambda count: widths[count], default=0)
    if not universal and paths[0].suffix.lower() not in _SUFFIXES:
        numbers = sum(
            is_number(cell)
            for line in head[:50]
            for cell in _fields(line, separator)[-2:-1] or [line]
        )
        if (
            not re.search(r"\S[ \t]*\n[ \t]*\n", text)
            or numbers > len(head[:50]) / 2
            or (labelled and width < 2)
        ):
            return None
        if (
            sum(bool(re.search(r"\w[,;]\S", line)) for line in head) > len(head) / 2
            and separator == " "
        ):
            return None
    reading = Reading(str(path), f"CoNLL{'-U' * universal}, {files[0].encoding}")
    rows, places = _sentences(lines, separator, width, universal, reading)
    if not rows:
        raise RondelError(f"{path} is empty: it holds no words")
    cells = [_fields(lines[row], separator) for row in rows]
    titles = DEFAULT_FIELDS if universal else [str(i + 1) for i in range(width)]
    if (
        not universal
        and options.header is not False
        and column_names.key(cells[0][0]) in column_names.WORD
        and (column_names.key(cells[0][-1]) in column_names.LABEL | {"pos", "ner", "upos"})
    ):
        titles, rows, cells = cells[0], rows[1:], cells[1:]
        places = [
            sentence
            for sentence in ([i - 1 for i in sentence if i] for sentence in places)
            if sentence
        ]
    columns = [Column(title, [fields[i] for fields in cells]) for i, title in enumerate(titles)]
    table = Table(reading, columns, [row + 1 for row in rows], options)
    word, tag = _roles(table, options, universal, places, labelled)
    tags = (
        [None if universal and cell == "_" else cell.strip() for cell in tag.cells]
        if tag
        else [None] * len(rows)
    )
    if labelled:
        if not any(tags):
            raise RondelError(f"{path} has no tags; name their column with --label")
        table.note(
            "words with no tag, read but not scored",
            (i for i, cell in enumerate(tags) if cell is None),
        )
    document = Document(lines, rows, columns.index(tag) if tag else None, separator)
    words = [[word.cells[i] for i in place] for place in places]
    labels = [[tags[i] for i in place] for place in places]
    return Tagged(reading, "words", words, labels, [], table, places, document.with_tags)


def _sentences(
    lines: list[str], separator: str, width: int, universal: bool, reading: Reading
) -> tuple[list[int], list[list[int]]]:
    """The lines that hold words, and each sentence's places among those."""
    rows: list[int] = []
    places: list[list[int]] = [[]]
    for row, line in enumerate(lines):
        fields = _fields(line, separator)
        if not line.strip(" \t") or line.startswith("-DOCSTART-"):
            places += [[]] * bool(places[-1])
        elif line.startswith("#") and (universal or (len(fields) != width and not places[-1])):
            continue
        elif len(fields) != width:
            raise RondelError(
                f"{reading.name}, line {row + 1}: "
                f"{len(fields)} fields where other lines have {width}"
            )
        elif not universal or _is_word(fields[0], f"{reading.name}, line {row + 1}"):
            places[-1].append(len(rows))
            rows.append(row)
    return rows, [sentence for sentence in places if sentence]


def _is_word(number: str, place: str) -> bool:
    """Ranges such as 3-4 and empty nodes such as 8.1 are not."""
    try:
        return isinstance(parse_id_value(number), int)
    except (ParseException, ValueError):
        raise RondelError(f"{place}: {number[:20]!r} is not a word's number") from None


def _roles(
    table: Table, options: Options, universal: bool, places: list[list[int]], labelled: bool
) -> tuple[Column, Column | None]:
    """A model remembers only columns that were asked for: it may meet both formats."""
    columns = table.columns
    numbered = len(columns) > 2 and all(
        columns[0].cells[sentence[0]] in ("0", "1") for sentence in places
    )
    word = (options.text and table.lookup(options.text)) or columns[universal or numbered]
    if options.label and (labelled and not options.of_model):
        return word, table.find("label", options.label)
    tag = (options.label and table.lookup(options.label)) or columns[3 if universal else -1]
    table.reading.form += f"; words in column {word.name}" + f", tags in column {tag.name}" * (
        tag is not word
    )
    return word, None if tag is word else tag
