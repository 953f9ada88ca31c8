"""CoNLL and CoNLL-U: a word a line, and an empty line after each sentence."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from conllu.exceptions import ParseException
from conllu.parser import DEFAULT_FIELDS, parse_id_value

from rondel.data.readers.examples import Tagged
from rondel.data.reading import Known, Reading
from rondel.data.tables import column_names
from rondel.data.tables.load import TYPED
from rondel.data.tables.numbers import is_number
from rondel.data.tables.source import Source
from rondel.data.tables.table import Column, Table
from rondel.data.text.decode import TextFile
from rondel.data.text.spans import detect
from rondel.errors import RondelError
from rondel.options import Options, first
from rondel.store.paths import existing, files_in

_SUFFIXES = (".conll", ".conllu", ".conllup", ".cupt", ".bio", ".iob", ".iob2")
_UNIVERSAL = re.compile(r"^\d+(\t[^\t\n]*){9}$", re.MULTILINE)
_COLUMNS = re.compile(r"^#\s*global\.columns\s*=\s*(\S.*)$", re.MULTILINE)  # of CoNLL-U Plus
_ALL_QUOTED = re.compile(r'"[^\t]*"(\t"[^\t]*")*')
_SETTING = re.compile(r"#+ *\w[\w. -]* = ")
_SPAN_TAG = re.compile(r"[BIESU][-_].+|.+[-_][BIESU]")


class Dialect(NamedTuple):
    separator: str
    width: int
    titles: Sequence[str]  # of CoNLL-U's columns; plain CoNLL has none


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


def read_conll(
    source: Source, options: Options, labelled: bool, known: Known
) -> Tagged[list[str]] | None:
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
    lines = _unquoted(text.split("\n"))
    head = [
        line
        for line in lines[:2000]
        if line.strip(" \t") and not line.startswith(("#", "-DOCSTART-"))
    ]
    dialect = _dialect(text, head)
    named = dialect.titles or paths[0].suffix.lower() in _SUFFIXES
    if 2 * sum(" " in line.partition("\t")[0].strip() for line in head if "\t" in line) > len(head):
        return None  # a sentence a row
    if not named and not _looks_like_conll(text, head, dialect, labelled):
        return None
    reading = Reading(str(path), f"CoNLL{'-U' * bool(dialect.titles)}, {files[0].encoding}")
    sentences = _sentences(lines, dialect, reading)
    titles = dialect.titles or _take_header(lines, sentences, dialect, options)
    rows = [row for sentence in sentences for row in sentence]
    if not rows:
        raise RondelError(f"{path} is empty: it holds no words")
    cells = [_fields(lines[row], dialect.separator) for row in rows]
    columns = [Column(title, [fields[i] for fields in cells]) for i, title in enumerate(titles)]
    table = Table(reading, columns, [row + 1 for row in rows], options)
    ends = itertools.accumulate(map(len, sentences), initial=0)
    places = [range(*pair) for pair in itertools.pairwise(ends) if pair[0] < pair[1]]

    word, tag = _roles(table, places, known, labelled, universal=bool(dialect.titles))
    tags: list[str | None] = [None] * len(rows)
    if tag:
        tags = [None if dialect.titles and cell == "_" else cell.strip() for cell in tag.cells]
    if labelled:
        if not any(tags):
            raise RondelError(f"{path} has no tags; name their column with --label")
        absent = (i for i, cell in enumerate(tags) if cell is None)
        table.note("words with no tag, read but not scored", absent)
    document = Document(lines, rows, columns.index(tag) if tag else None, dialect.separator)
    words = [word.cells[place.start : place.stop] for place in places]
    labels = [tags[place.start : place.stop] for place in places]
    field = None if document.field is None else (document.field, len(columns))
    return Tagged(reading, "words", words, labels, [], table, places, document.with_tags, field)


def _unquoted(lines: list[str]) -> list[str]:
    """Quotes are words, unless every cell stands in them, as some programs save TSV."""
    if not all(_ALL_QUOTED.fullmatch(line) for line in lines[:200] if line.strip()):
        return lines
    return ["\t".join(next(csv.reader([line], delimiter="\t"), [])) for line in lines]


def _dialect(text: str, head: list[str]) -> Dialect:
    if plus := _COLUMNS.search(text[:10_000]):
        titles = plus[1].lower().split()
        return Dialect("\t", len(titles), titles)
    if _UNIVERSAL.search(text[:1_000_000]):
        return Dialect("\t", len(DEFAULT_FIELDS), DEFAULT_FIELDS)
    separator = "\t" if 2 * sum("\t" in line for line in head) > len(head) else " "
    widths = Counter(len(_fields(line, separator)) for line in head)
    return Dialect(separator, max(widths, key=lambda count: widths[count], default=0), ())


def _looks_like_conll(text: str, head: list[str], dialect: Dialect, labelled: bool) -> bool:
    """For a file whose suffix does not say so."""
    rows = [_fields(line, dialect.separator) for line in head[:200]]

    def most(found: Iterable[object]) -> bool:
        return 2 * sum(map(bool, found)) > len(rows)

    if not re.search(r"\S[ \t]*\n[ \t]*\n", text) or (labelled and dialect.width < 2):
        return False
    if most(is_number(fields[-2:][0]) for fields in rows if fields) and not _numbered(rows):
        return False
    if dialect.separator == "\t":
        return True
    if not labelled and not re.search(r"\S[ \t]*\n[ \t]*\S", text):  # sentences, with gaps between
        return False
    even = sum(len(fields) == dialect.width for fields in rows) > 0.9 * len(rows)
    return (even or labelled) and not most(re.search(r"\w[,;]\S", line) for line in head[:200])


def _numbered(rows: list[list[str]]) -> bool:
    """Whether they are such as 1, a word, and more."""
    wide = [fields for fields in rows if len(fields) > 2]
    worded = sum(fields[0].isdecimal() and not is_number(fields[1]) for fields in wide)
    return 2 * worded > len(rows) and sum(fields[0] == "1" for fields in wide) > 1


def _sentences(lines: list[str], dialect: Dialect, reading: Reading) -> list[list[int]]:
    """The lines that hold each sentence's words."""
    separator, width, titles = dialect
    plain = (_fields(line, separator) for line in lines[:20_000] if not line.startswith("#"))
    values = {pair for fields in plain for pair in enumerate(fields[1:])} | {(0, "#")}
    sentences: list[list[int]] = [[]]
    for row, line in enumerate(lines):
        fields, place = _fields(line, separator), f"{reading.name}, line {row + 1}"
        if not line.strip(" \t") or line.startswith("-DOCSTART-"):
            sentences += [[]] if sentences[-1] else []
        elif line.startswith("#") and (
            "id" in titles[:1]
            or (
                _is_comment(line, fields, width, values)
                if not sentences[-1]
                else line.startswith("# ") and len(fields) != width
            )
        ):
            continue
        elif len(fields) != width:
            raise RondelError(f"{place}: {len(fields)} fields where other lines have {width}")
        elif "id" not in titles[:1] or _is_word(fields[0], place):
            sentences[-1].append(row)
    return sentences


def _is_comment(line: str, fields: list[str], width: int, values: set[tuple[int, str]]) -> bool:
    """Before a sentence, where # and #hashtag may as well be its first word. `values` are those
    that other lines have after their word, by the place."""
    if len(fields) != width or _SETTING.match(line) or " " in fields[0].strip():
        return True
    rest = fields[1:]
    return bool(rest) and not any(
        pair in values or _SPAN_TAG.fullmatch(pair[1]) for pair in enumerate(rest)
    )


def _is_word(number: str, place: str) -> bool:
    """Ranges such as 3-4 and empty nodes such as 8.1 are not."""
    try:
        return isinstance(parse_id_value(number), int)
    except (ParseException, ValueError):
        raise RondelError(f"{place}: {number[:20]!r} is not a word's number") from None


def _take_header(
    lines: list[str], sentences: list[list[int]], dialect: Dialect, options: Options
) -> list[str]:
    """The columns' names, which leave the first sentence; or else their positions."""
    if sentences[0] and options.header is not False:
        fields = _fields(lines[sentences[0][0]], dialect.separator)
        first, last = column_names.key(fields[0]), column_names.key(fields[-1])
        others = (
            _fields(lines[row], dialect.separator) for rows in sentences[:200] for row in rows
        )
        alone = (
            sum(bool({*enumerate(other[1:])} & {*enumerate(fields[1:])}) for other in others) == 1
        )
        named = last in column_names.LABEL | {"pos", "ner", "upos"} or (alone and len(fields) > 2)
        if options.header or (first in column_names.WORD and named):
            del sentences[0][0]
            return fields
    return [str(i + 1) for i in range(dialect.width)]


def _roles(
    table: Table, places: list[range], known: Known, labelled: bool, universal: bool
) -> tuple[Column, Column | None]:
    """A model remembers only columns that were asked for: it may meet several formats."""
    options, columns = table.options, table.columns
    numbered = len(columns) > 2 and all(columns[0].cells[p.start] in ("0", "1") for p in places)
    word = (
        (options.text and table.lookup(options.text))
        or (universal and table.lookup("form"))
        or columns[numbered]
    )
    if word is columns[0] and len(columns) == 2 and not options.text and _marks_spans(word, places):
        word, columns = columns[1], columns[::-1]  # the tag comes first
    if options.label and labelled and not options.of_model:
        return word, table.find("label", first(options.label))
    tag = table.lookup(first(options.label)) if options.label else None
    if not tag and [column.name for column in columns] == list(DEFAULT_FIELDS):
        tag = table.lookup("upos")
    if not tag and (others := columns[columns.index(word) + 1 :]):
        tag = _known_tags(table, others, known) if known.classes else None
        if not tag and (labelled or others[-1].distinct == 1):
            tag = _guess_tags(others, places)
    table.reading.form += f"; words in column {word.name}"
    if tag is None or tag is word:
        return word, None
    table.reading.form += f", tags in column {tag.name}"
    return word, tag


def _marks_spans(column: Column, places: list[range]) -> bool:
    return detect(
        [column.cells[p.start : p.stop] for p in places[:2000]], bare_types=False
    ).marks_spans


def _known_tags(table: Table, columns: list[Column], known: Known) -> Column | None:
    """Where a model's tags stood, if that holds a placeholder; or the last column like them."""
    classes = set(known.classes)
    if known.tag_field:
        index, fields = known.tag_field
        if index < fields == len(table.columns) and table.columns[index].distinct == 1:
            return table.columns[index]
    alike = [c for c in columns if 2 * sum(cell in classes for cell in c.cells) > len(c.cells)]
    return max(reversed(alike), key=lambda c: len(classes.intersection(c.cells)), default=None)


def _guess_tags(columns: list[Column], places: list[range]) -> Column:
    """The last column with spans, or else that says anything."""
    if len(columns) == 1:
        return columns[0]
    spans = {}
    for column in columns:
        labels = [column.cells[p.start : p.stop] for p in places[:2000]]
        if (
            scheme := detect(labels, bare_types=False)
        ).marks_spans or column.distinct == 1 == column.cells[:1].count("O"):
            spans[column] = Counter(span.type for tags in labels for span in scheme.spans(tags))
    if spans:
        *earlier, last = spans
        # Spans nested in those of the column before are fewer, and of the same types.
        if earlier and spans[last] < spans[earlier[-1]]:
            return earlier[-1]
        return last
    named = [column for column in columns if column.name == "upos"]
    return (named or [column for column in columns if column.distinct > 1] or columns)[-1]
