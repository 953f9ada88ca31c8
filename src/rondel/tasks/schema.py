"""What a stored card must hold for its task, so that damage shows when it is loaded."""

import dataclasses
from typing import Annotated, Any, Literal, TypedDict

import msgspec

from rondel.data.calendar import Calendar
from rondel.data.folder import Card
from rondel.data.scaling import Scaling

Count = Annotated[int, msgspec.Meta(ge=0, le=10**12)]
Size = Annotated[int, msgspec.Meta(ge=1, le=10**9)]
Number = Annotated[float, msgspec.Meta(ge=-1e308, le=1e308)]
Scale = Annotated[float, msgspec.Meta(gt=0, le=1e308)]
Step = Annotated[int, msgspec.Meta(ge=-(2**62), le=2**62)]


class _Classes(TypedDict):
    classes: list[str]
    counts: list[Count]


class _Classify(_Classes):
    kind: Literal["text", "sequences", "rows"]


class _Regress(TypedDict):
    kind: Literal["text", "sequences", "rows"]
    mean: Number
    scale: Scale


class _Tag(_Classes):
    kind: Literal["words", "frames"]


class _Calendar(TypedDict):
    unit: Literal["time", "workday", "month", "number"]
    size: Annotated[int, msgspec.Meta(ge=1, le=2**62)]
    origin: Step
    day: Annotated[int, msgspec.Meta(ge=1, le=31)]
    week: Annotated[str, msgspec.Meta(pattern="^(?=.*1)[01]{7}$")]


class _Forecast(TypedDict):
    calendar: _Calendar
    segment: Size
    period: Size
    scales: list[Scale]
    naive_errors: list[Number]
    floored: list[bool]
    tails: dict[str, tuple[Step, list[list[Number | None]]]]


class _Caption(TypedDict):
    commonest: str
    longest_output: Count


class _Translate(_Caption):
    longest_input: Count


_SEARCH = "beam length_penalty max_length label_smoothing"
# The facts, and the options that every run settles.
_NEEDS: dict[str, tuple[Any, str]] = {
    "lm": (dict, "tokens bptt"),
    "classify": (_Classify, "pooling"),
    "regress": (_Regress, "pooling"),
    "tag": (_Tag, ""),
    "forecast": (_Forecast, "target horizon lookback season"),
    "translate": (_Translate, _SEARCH),
    "caption": (_Caption, _SEARCH),
}
_OF_KIND = {"text": "tokens max_length", "frames": "bptt"}


def check_card(card: Card) -> None:
    """Raises a ValueError or a KeyError that names what is wrong."""
    facts, given = card.facts, card.options.given()
    schema, names = _NEEDS[card.task]
    msgspec.convert(facts, schema)
    names += f" cell hidden layers dropout batch_size {_OF_KIND.get(facts.get('kind', ''), '')}"
    if lacking := [name for name in names.split() if name not in given]:
        raise KeyError(lacking[0])
    if "classes" in facts:
        _same("classes and counts", len(set(facts["classes"])), len(facts["counts"]))
    if "scaling" in facts:
        _check_scaling(msgspec.convert(facts["scaling"], Scaling))
    if card.task == "forecast":
        _check_series(facts, given)


def _check_scaling(scaling: Scaling) -> None:
    features, means, scales, gappy, optional = dataclasses.astuple(scaling)
    msgspec.convert((means, scales), tuple[list[Number], list[Scale]])
    _same("features and scales", *map(len, (features, means, scales)))
    if not {*gappy, *optional} <= {*range(len(features))}:
        raise ValueError("it marks features that it does not have")


def _check_series(facts: dict[str, Any], given: dict[str, Any]) -> None:
    Calendar(**facts["calendar"])
    targets, inputs = len(given["target"]), len(given.get("features", []))
    sizes = (len(facts[name]) for name in ("scales", "naive_errors", "floored"))
    _same("targets and scales", targets, *sizes)
    for _, rows in facts["tails"].values():
        _same("columns and tails", targets + inputs, *map(len, rows or [[]]))
    if max(facts["period"], facts["segment"] / 2) > given["lookback"]:
        raise ValueError("its period or its segment is longer than its lookback")


def _same(what: str, *sizes: int) -> None:
    if len(set(sizes)) > 1:
        raise ValueError(f"its {what} differ in number")
