"""Prints src/rondel/keywords.py, from the options. `make docs` stores it."""

import textwrap
import typing
from collections.abc import Iterable, Iterator

from rondel.options import ONE_OR_SEVERAL, SPECS, TYPES
from rondel.task_list import tasks_taking

_HEAD = '''"""The options as an editor and a type checker see them. `make docs` writes this file."""

from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike
from typing import Literal, TypedDict

Name = str | int | PathLike[str]  # a column may be given by its position


class Keywords(TypedDict, total=False):'''
_PARAMETERS = "\n\n@dataclass(kw_only=True, repr=False, eq=False)\nclass"


def annotation(name: str) -> str:
    kind = TYPES[name]
    if name in ONE_OR_SEVERAL or kind == list[str]:
        return "Name | Sequence[Name]"
    if kind == list[float]:
        return "float | Sequence[float]"
    if typing.get_origin(kind) is typing.Literal:
        return str(kind).removeprefix("typing.").replace("'", '"')
    return "Name" if kind is str else kind.__name__


def estimator_options(task: str) -> list[str]:
    """Not those of files and labels, nor those after which a row is no longer one example."""
    groups, others = ("Data", "Network", "Training"), ("text", "features", "categorical")
    names = (name for name, spec in SPECS.items() if spec.group in groups or name in others)
    return [n for n in names if task in tasks_taking(n) and n not in ("per_frame", "seed")]


def fields(names: Iterable[str], default: str = "") -> Iterator[str]:
    for name in names:
        yield f"    {name}: {annotation(name)} | None{default}"
        yield from (f"    {line}" for line in textwrap.wrap(f'"""{SPECS[name].help}"""', 96))


def source() -> str:
    shared, classify = estimator_options("regress"), estimator_options("classify")
    assert set(shared) <= set(classify)
    lines = [_HEAD, *fields(SPECS)]
    lines += [f"{_PARAMETERS} EstimatorOptions:", *fields(shared, " = None")]
    lines += [f"{_PARAMETERS} ClassifierOptions(EstimatorOptions):"]
    lines += fields([name for name in classify if name not in shared], " = None")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    print(source(), end="")
