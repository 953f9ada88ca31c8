"""A text in each row, with its entities as character offsets, as annotation tools export them."""

import ast
import bisect
import itertools
import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from rondel.data.readers.examples import Tagged
from rondel.data.reading import Reading
from rondel.data.tables import column_names
from rondel.data.tables.categories import class_names
from rondel.data.tables.source import Source
from rondel.data.tables.table import Column, Table, as_text
from rondel.data.text.decode import TextFile
from rondel.data.text.spans import Scheme, Span
from rondel.data.text.splitting import Token, plain_splitter
from rondel.data.text.token_features import is_wide
from rondel.options import Options, first
from rondel.store.paths import existing
from rondel.store.vocabulary import normal

_COLUMNS = column_names.LABEL | {"spans", "entities", "ents", "annotations"}
_STARTS, _ENDS = ("start", "start_offset", "start_char"), ("end", "end_offset", "end_char")
_TYPES = ("label", "labels", "type", "entity_group", "entity")
_NESTED = re.compile(r"\s*(\{|\[\s*[\[({])")
_LOOKED_AT = 200  # cells of a column
_SCHEME = Scheme("IOB2")


class _Entity(NamedTuple):
    """An entity as the file has it, before any check."""

    start: object
    end: object
    type: object
    quoted: object = None  # its text, where the tool repeats it


def read_spacy_pairs(source: Source, options: Options) -> Table | None:
    """Reads spaCy's `[text, {"entities": …}]`, a line each or in one list. Else returns None."""
    if not isinstance(source, str | Path) or Path(source).suffix.lower() not in (".json", ".jsonl"):
        return None
    file = TextFile(existing(source), options.encoding)
    text = file.read()
    if not "".join(text[:100].split()).startswith(('["', '[["')):
        return None
    lines = [(n, line) for n, line in enumerate(text.split("\n"), 1) if line.strip()]
    whole = _parsed(text)
    if isinstance(whole, list) and isinstance(whole[0], list):
        rows = dict(enumerate(whole, 1))
    else:
        rows = {number: _parsed(line) for number, line in lines}
    pairs = [row for row in rows.values() if isinstance(row, list) and len(row) == 2]
    if len(pairs) < len(rows):
        return None
    names = ("text", "entities")
    columns = [Column(name, [as_text(pair[i]) for pair in pairs]) for i, name in enumerate(names)]
    return Table(Reading(str(source), f"JSON, {file.encoding}"), columns, list(rows), options)


def read_offsets(table: Table, labelled: bool) -> Tagged[list[str]] | None:
    """Returns each line of each text as tokens with IOB2 tags, or None if there are no offsets."""
    options = table.options
    named = table.lookup(first(options.label)) if options.label else None
    columns = [c for c in ([named] if named else table.columns) if _has_offsets(c)]
    if not columns or (options.label and not (named or options.of_model)):
        return None
    label = table.only("label", columns, _COLUMNS, "entities")
    column = _text_column(table, label)
    texts = unwrapped(column)
    table.reading.choices |= {"text": table.reference(column), "label": table.reference(label)}
    if not labelled:
        return Tagged(table.reading, "words", [], [], [], table, raw_texts=texts)
    characters = options.tokens == "char" if options.of_model else is_wide(texts)
    table.reading.form += f"; entities as offsets, over {'characters' if characters else 'words'}"
    sentences, places = [], []
    token_spans: list[list[Span]] = []
    notes, answers = defaultdict[str, list[int]](list), table.lookup_or_blank("answer").cells
    of_label_studio = (column.name, label.name) == ("data", "annotations")
    for row, (text, cell) in enumerate(zip(texts, label.cells, strict=True)):
        value = _parsed(cell) if cell.strip() else []
        if answers[row] in ("reject", "ignore") or (of_label_studio and _is_undone(value)):
            notes["texts that were rejected or never annotated, skipped"].append(row)
            continue
        if not isinstance(value, list | tuple | dict):
            raise table.error(row, f"{label.name!r} holds no list of entities: {cell[:40]!r}")
        problems = set[str]()
        spans = _without_overlaps(
            [_span(table, row, text, entity, problems) for entity in _entities(value)], problems
        )
        for tokens in plain_splitter(characters).sentences(text):
            cut = tokens if characters else list(_cut(text, tokens, spans))
            if len(cut) > len(tokens):
                problems.add(
                    "texts with an entity that starts or ends in a word, which is cut there"
                )
            sentences.append([token.text for token in cut])
            token_spans.append(_over_tokens(cut, spans))
            places.append([row] * len(cut))
        for problem in sorted(problems):
            notes[problem].append(row)
    for what, rows in notes.items():
        table.note(what, rows)
    tags = _tags(sentences, token_spans, table.reading)
    return Tagged(table.reading, "words", sentences, tags, [], table, places)


def unwrapped(column: Column) -> list[str]:
    """Returns a column's texts. Label Studio wraps each, as in `{"text": …}`."""

    def text_in(cell: str) -> str:
        if not (cell.startswith("{") and isinstance(data := _parsed(cell), dict)):
            return cell
        texts = [value for value in data.values() if isinstance(value, str)]
        return as_text(data.get("text")) or max(texts, key=len, default="")

    return list(map(text_in, column.cells)) if column.name == "data" else column.cells


def _parsed(cell: str) -> object:
    """Parses JSON, or what Python prints. Anything else is None."""
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(cell.strip())
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            continue
    return None


def _first_of(record: dict[str, object], keys: Sequence[str]) -> object:
    return next((record[key] for key in keys if key in record), None)


def _entities(value: object, depth: int = 0) -> Iterator[_Entity]:
    """Yields the entities in `[start, end, type]`, in objects with such keys, and in Label Studio's
    annotations, of which the last counts."""
    if depth > 5:
        return
    if isinstance(value, dict):
        if (start := _first_of(value, _STARTS)) is not None:
            kind = _first_of(value, _TYPES)
            kind = kind[0] if isinstance(kind, list) and kind else kind
            yield _Entity(start, _first_of(value, _ENDS), kind, value.get("text"))
        else:
            yield from _entities(_first_of(value, ("entities", "result", "value")), depth + 1)
    elif isinstance(value, list | tuple):
        if value and not isinstance(value[0], list | tuple | dict):
            yield _Entity(*[*value, None, None][:3])
        else:
            for item in _annotations(value)[-1:] or value * (not _is_undone(value)):
                yield from _entities(item, depth + 1)


def _annotations(value: Sequence[object]) -> list[object]:
    """Returns those of a task of Label Studio that were not cancelled."""
    return [
        a for a in value if isinstance(a, dict) and "result" in a and not a.get("was_cancelled")
    ]


def _is_undone(value: object) -> bool:
    return isinstance(value, list) and all(
        isinstance(item, dict) and item.get("was_cancelled") for item in value
    )


def _has_offsets(column: Column) -> bool:
    """Numbers alone may be frames, so a type must be a name unless it has a key."""
    cells = filter(_NESTED.match, column.cells if column.kind == "text" else [])
    return any(
        as_text(entity.start).isdecimal()
        and isinstance(entity.type, (str, int) if "{" in cell else str)
        for cell in itertools.islice(cells, _LOOKED_AT)
        for entity in _entities(_parsed(cell))
    )


def _text_column(table: Table, label: Column) -> Column:
    name = first(table.options.text)
    if name and (table.lookup(name) or not table.options.of_model):
        return table.find("text", name)
    texts = [c for c in table.columns if c is not label and c.kind == "text" and not table.is_id(c)]
    plain = [c for c in texts if not all(cell.startswith(("[", "{")) for cell in c.sample)]
    likely = [c for c in texts if c.called(column_names.TEXT | {"data"})] or plain
    return table.only("text", likely, frozenset({"text"}), "texts")


def _span(table: Table, row: int, text: str, entity: _Entity, problems: set[str]) -> Span:
    """Checks an entity, and returns its place without the spaces around it."""
    start, end = as_text(entity.start), as_text(entity.end)
    if not (kind := as_text(entity.type).strip()):
        raise table.error(row, f"the entity from {start[:20]} to {end[:20]} has no type")
    if not all(offset.isdecimal() and len(offset) < 10 for offset in (start, end)):
        raise table.error(row, f"the offsets {start[:20]!r} and {end[:20]!r} are not counts from 0")
    low, high = int(start), int(end)
    if isinstance(entity.quoted, str) and text[low:high].split() != entity.quoted.split():
        units = text.encode("utf-16-le", "replace")  # in which JavaScript counts
        before, inside = (
            part.decode("utf-16-le", "replace")
            for part in (units[: 2 * low], units[2 * low : 2 * high])
        )
        if inside.split() == entity.quoted.split():
            low, high = len(before), len(before) + len(inside)
        else:
            problems.add("texts with an entity whose offsets do not give its own 'text'")
    if not low <= high <= len(text):
        raise table.error(
            row,
            f"the entity from {low} to {high} does not lie in the text's {len(text)} characters",
        )
    inside = text[low:high]
    low += len(inside) - len(inside.lstrip())
    return Span(low, low + len(inside.strip()), kind)


def _without_overlaps(spans: list[Span], problems: set[str]) -> list[Span]:
    """Returns the spans in order. Of those that overlap, the longest stays."""
    kept: list[Span] = []
    for span in sorted(dict.fromkeys(spans), key=lambda span: span.start - span.end):
        place = bisect.bisect(kept, span)
        around = kept[max(place - 1, 0) : place + 1]
        if span.start == span.end:
            problems.add("texts with an empty entity, which is left out")
        elif any(other.start < span.end and span.start < other.end for other in around):
            problems.add("texts with entities that overlap, of which the longest is kept")
        else:
            kept.insert(place, span)
    return kept


def _cut(text: str, tokens: list[Token], spans: list[Span]) -> Iterator[Token]:
    """Cuts words where an entity starts or ends."""
    edges = {edge for span in spans for edge in span[:2]}
    for token in tokens:
        inner = [place for place in range(token.start + 1, token.end) if place in edges]
        for start, end in itertools.pairwise([token.start, *inner, token.end]):
            yield Token(normal(text[start:end]), start, end) if inner else token


def _over_tokens(tokens: list[Token], spans: list[Span]) -> list[Span]:
    """A token belongs to the span that its last character is in."""
    ends = [token.end for token in tokens]
    places = [Span(bisect.bisect(ends, a), bisect.bisect(ends, b), kind) for a, b, kind in spans]
    return [span for span in places if span.start < span.end]


def _tags(
    sentences: list[list[str]], spans: list[list[Span]], reading: Reading
) -> list[list[str | None]]:
    """Returns IOB2 tags. The spellings of a type are joined, as those of a label are."""
    types = [span.type for row in spans for span in row]
    names = dict(zip(types, class_names(Column("", types), reading, noun="type"), strict=True))
    return [
        [*_SCHEME.tags([span._replace(type=str(names[span.type])) for span in row], len(words))]
        for words, row in zip(sentences, spans, strict=True)
    ]
