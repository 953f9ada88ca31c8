"""Prints src/rondel/keywords.py, from the options. `make docs` stores it."""

import textwrap
import typing

from rondel.options import ONE_OR_SEVERAL, SPECS, TYPES

_HEAD = '''"""The options as an editor and a type checker see them. `make docs` writes this file."""

from collections.abc import Sequence
from os import PathLike
from typing import Literal, TypedDict

Name = str | int | PathLike[str]  # a column may be given by its position


class Keywords(TypedDict, total=False):'''


def annotation(name: str) -> str:
    kind = TYPES[name]
    if name in ONE_OR_SEVERAL or kind == list[str]:
        return "Name | Sequence[Name]"
    if kind == list[float]:
        return "float | Sequence[float]"
    if typing.get_origin(kind) is typing.Literal:
        return str(kind).removeprefix("typing.").replace("'", '"')
    return "Name" if kind is str else kind.__name__


def source() -> str:
    lines = [_HEAD]
    for name, spec in SPECS.items():
        about = textwrap.wrap(f'"""{spec.help}"""', 96)
        lines += [f"    {name}: {annotation(name)} | None", *(f"    {line}" for line in about)]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    print(source(), end="")
