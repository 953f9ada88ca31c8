"""Checks of what a file holds. The runtime uses them too, so they do without msgspec."""

import contextlib
import inspect
import json
import types
import typing
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NoReturn, TypeVar

from rondel.errors import FormatError, is_out_of_memory

Item = TypeVar("Item")
Json = Any  # whatever a file held


class Entries(dict[str, Item]):
    """A file's items by name. A missing one is the file's fault, so it raises a FormatError."""

    def __missing__(self, key: str) -> NoReturn:
        raise FormatError(f"no {key!r}")


@contextlib.contextmanager
def parsing(*errors: type[Exception]) -> Iterator[None]:
    """Turns the errors with which a library refuses a file into a FormatError.

    Only calls of that library belong inside: a bug of ours would pass for damage there.
    """
    try:
        yield
    except errors as error:
        if is_out_of_memory(error):
            raise
        lines = [line.strip() for line in str(error).splitlines()]
        raise FormatError(" ".join(lines[:2])) from error


def parse_json(text: str | bytes) -> Json:
    """Parses JSON whose integers fit into 64 bits."""
    with parsing(ValueError, RecursionError):
        return json.loads(text, parse_int=_int64)


def _int64(digits: str) -> int:
    if not -(2**63) <= (number := int(digits)) < 2**63:
        raise FormatError(f"the number {digits:.40} is too large")
    return number


def fits(value: Json, kind: object) -> bool:
    """Checks JSON against a class, a Literal, a union, or a list, tuple or dict of such."""
    if isinstance(kind, type):
        if isinstance(value, bool):
            return kind in (bool, object)
        return isinstance(value, int | float if kind is float else kind)
    origin, args = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        return any(fits(value, arg) for arg in args)
    if origin is typing.Annotated:
        return fits(value, args[0])
    if origin is Literal:
        return value in args
    if origin is dict:
        return isinstance(value, dict) and all(fits(item, args[1]) for item in value.values())
    if not isinstance(value, list | tuple):
        return False
    if origin is tuple:
        return len(value) == len(args) and all(map(fits, value, args))
    assert origin in (list, Sequence), kind
    return all(fits(item, args[0]) for item in value)


def entry(holder: Json, key: str, kind: object = object, default: object = ...) -> Json:
    """Returns the value under a key of a JSON object, if it has the type `kind`."""
    if not isinstance(holder, dict) or (key not in holder and default is ...):
        raise FormatError(f"no {key!r}")
    if key in holder and not fits(holder[key], kind):
        raise FormatError(f"{key!r} cannot be {holder[key]!r:.40}")
    return holder.get(key, default)


def record(kind: Callable[..., Item], fields: Json) -> Item:
    """Builds a class from a JSON object that fits the annotations of its arguments."""
    signature = inspect.signature(kind)
    with parsing(TypeError):
        signature.bind(**fields)
    for name, parameter in signature.parameters.items():
        if parameter.annotation is not parameter.empty:
            entry(fields, name, parameter.annotation, None)
    return kind(**fields)
