"""Tags that mark spans, in the usual schemes: from tags to spans, and back."""

import itertools
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from rondel.errors import FormatError

Tags = Sequence[str | None]  # None where a step has no label
# "mixed" marks spans by no one rule, and "none" marks none.
Rule = Literal["IO", "IOB1", "IOB2", "IOE1", "IOE2", "BIOES", "mixed", "none"]

_ROLES = "BIES"  # begins a span, is inside one, ends one, and is one by itself
_SPELLINGS = ("BIES", "BILU", "BMES", "BMEW")
_OUTSIDE = ("O", "o", "-", "0")
_PREFIXED = re.compile(r"(?P<letter>[A-Za-z])(?:(?P<separator>[-_])(?P<type>.+))?", re.DOTALL)
_SUFFIXED = re.compile(r"(?:(?P<type>.+)(?P<separator>[-_]))?(?P<letter>[A-Za-z])", re.DOTALL)
_FITS = 0.9  # the share of spans that must follow a rule, as real files have slips
_MOST_STRAYS = 0.02


class Mark(NamedTuple):
    role: str  # one of _ROLES, or O
    type: str


class Span(NamedTuple):
    start: int
    end: int  # as in a slice
    type: str


def continues(before: Mark, mark: Mark) -> bool:
    """Returns whether `mark` continues the span that `before` is in. A bare I continues any."""
    return before.role in "BI" and mark.role in "IE" and mark.type in (before.type, "")


@dataclass(frozen=True)
class Scheme:
    rule: Rule
    letters: str = _ROLES  # the file's, for each role; none if a tag is just the type
    separator: str = "-"
    suffix: bool = False  # PER-B
    bare_inside: bool = False  # B_LOC, I
    outside: str = "O"

    def __post_init__(self) -> None:
        if len(self.letters) not in (0, len(_ROLES)):
            raise FormatError("a scheme of tags needs a letter for each role")

    @property
    def marks_spans(self) -> bool:
        return self.rule != "none"

    def mark(self, tag: str | None) -> Mark:
        if not tag or tag == self.outside:
            return Mark("O", "")
        if not self.letters:
            return Mark("I", tag)
        match = (_SUFFIXED if self.suffix else _PREFIXED).fullmatch(tag)
        place = self.letters.upper().find(match["letter"].upper()) if match else -1
        return Mark(_ROLES[place], match["type"] or "") if match and place >= 0 else Mark("O", "")

    def spans(self, tags: Tags) -> list[Span]:
        """Returns the spans as conlleval reads them: a tag that continues nothing starts a span."""
        marks = {tag: self.mark(tag) for tag in set(tags)}
        spans: list[Span] = []
        before = Mark("O", "")
        for i, tag in enumerate(tags):
            mark = marks[tag]
            if continues(before, mark):
                spans[-1], mark = spans[-1]._replace(end=i + 1), mark._replace(type=before.type)
            elif mark.role != "O":
                spans.append(Span(i, i + 1, mark.type))
            before = mark
        return spans

    def tags(self, spans: Sequence[Span], length: int) -> list[str]:
        tags = [self.outside] * length
        starts = {(span.start, span.type) for span in spans}
        ends = {(span.end, span.type) for span in spans}
        for start, end, kind in spans:
            roles = ["I"] * (end - start)
            if self.rule in ("IOB2", "BIOES", "mixed") or (
                self.rule == "IOB1" and (start, kind) in ends
            ):
                roles[0] = "B"
            if self.rule in ("IOE2", "BIOES") or (self.rule == "IOE1" and (end, kind) in starts):
                roles[-1] = "S" if roles[-1] == "B" else "E"
            tags[start:end] = [self._spelt(role, kind) for role in roles]
        return tags

    def _spelt(self, role: str, kind: str) -> str:
        if not self.letters:
            return kind
        letter = self.letters[_ROLES.index(role)]
        if not kind or (self.bare_inside and role == "I"):
            return letter
        return kind + self.separator + letter if self.suffix else letter + self.separator + kind

    def fit(self, labels: Sequence[Tags]) -> float:
        """Returns the share of spans that are tagged as this scheme would tag them."""
        right = total = 0
        for tags in labels:
            spans = self.spans(tags)
            written = self.tags(spans, len(tags))
            same = [not a or a == b for a, b in zip(tags, written, strict=True)]
            right += sum(all(same[start:end]) for start, end, _ in spans)
            strays = sum(
                not ok and tag == self.outside for ok, tag in zip(same, written, strict=True)
            )
            total += len(spans) + strays
        return right / total if total else 1.0

    def of_file(self, labels: Sequence[Tags]) -> "Scheme":
        """Returns this scheme, unless these tags clearly follow another."""
        if not self.marks_spans:
            return self
        sample, other = _sample(labels), detect(labels, bare_types=True)
        if other.rule in ("none", "mixed") or (
            self.letters and not other.letters and self.fit(sample) > 0
        ):
            return self
        # Any tag is a type, to a scheme without letters.
        return other if (other.letters and not self.letters) or self.fit(sample) < _FITS else self

    def converted(self, tags: Tags, other: "Scheme") -> list[str | None]:
        """Returns the tags of the same spans in another scheme."""
        if other == self:
            return list(tags)
        written = other.tags(self.spans(tags), len(tags))
        return [new if old else None for old, new in zip(tags, written, strict=True)]


def detect(labels: Sequence[Tags], bare_types: bool) -> Scheme:
    """With `bare_types`, tags such as PER and LOC among mostly O mark spans too."""
    counts = Counter(filter(None, itertools.chain.from_iterable(labels)))
    outside = next((tag for tag in _OUTSIDE if tag in counts), None)
    marked = Counter({tag: count for tag, count in counts.items() if tag != outside})
    for suffix in (False, True):
        if marked and (scheme := _lettered(labels, marked, outside, suffix)):
            return scheme
    if bare_types and outside == "O" and 0 < marked.total() < counts["O"]:
        return Scheme("IO", letters="")
    return Scheme("none")


def _lettered(
    labels: Sequence[Tags], marked: Counter[str], outside: str | None, suffix: bool
) -> Scheme | None:
    pattern = _SUFFIXED if suffix else _PREFIXED
    matches = [m for m in map(pattern.fullmatch, marked) if m and m["letter"].upper() in "BIESLUMW"]
    strays = marked.total() - sum(marked[match[0]] for match in matches)
    seen = {match["letter"].upper() for match in matches}
    letters = next((spelling for spelling in _SPELLINGS if seen <= set(spelling)), None)
    if strays > _MOST_STRAYS * marked.total() or not letters:
        return None
    typed = [match for match in matches if match["type"]]
    if not typed and not _bare_letters_mark_spans(seen, outside):
        return None
    spelt = Scheme(
        "mixed",
        letters.lower() if matches[0]["letter"].islower() else letters,
        typed[0]["separator"] if typed else "-",
        suffix,
        bool(typed) and letters[1] in {tag.upper() for tag in marked},
        outside or "O",
    )
    return _with_rule(spelt, seen, labels, bool(typed))


def _bare_letters_mark_spans(letters: set[str], outside: str | None) -> bool:
    """Single letters may as well be classes: B and S for buy and sell."""
    if outside == "O" and letters & {"B", "I"}:
        return True
    return letters >= {"B", "E"} or letters == {"B", "I"}


def _with_rule(spelt: Scheme, seen: set[str], labels: Sequence[Tags], typed: bool) -> Scheme | None:
    """Returns the scheme with the rule that fits best. Tags without types must all follow it."""
    roles = {_ROLES[spelt.letters.upper().index(letter)] for letter in seen}
    sample = _sample(labels) if typed else labels
    fits = {rule: replace(spelt, rule=rule).fit(sample) for rule in _rules(roles)}
    best = max(fits, key=lambda rule: fits[rule])
    if fits[best] >= (_FITS if typed else 1):
        return replace(spelt, rule=best)
    return spelt if typed else None


def _rules(roles: set[str]) -> list[Rule]:
    """Returns the rules that use these roles."""
    if roles == {"I"}:
        return ["IO"]
    if roles <= {"B", "I"}:
        return ["IOB2", "IOB1"]
    return ["IOE2", "IOE1"] if roles <= {"I", "E"} else ["BIOES"]


def _sample(labels: Sequence[Tags]) -> Sequence[Tags]:
    return labels[:: max(len(labels) // 2000, 1)]
