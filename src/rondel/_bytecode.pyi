from collections.abc import Callable
from typing import TypeVar

_Result = TypeVar("_Result")
_Method = TypeVar("_Method")

NULL: object
"""Stands for an empty slot among an instruction's operands."""

def run(
    function: Callable[[], _Result],
    guard: object,
    plans: dict[int, object],
    made: dict[int, object],
) -> _Result:
    """Calls the function, and enters each object that it makes in `made`, by its id.

    A code object's plan is `plans[id(code)]`, or else `guard.plan(code)`. It is None to watch
    neither that code nor what it calls, False to watch only what it calls, or two lists with an
    item for each code unit: its entry, and the stack's depth where Python does not record that.
    Before an instruction whose entry is (check, harmless, detail, count, variable), it calls
    `check(guard, detail, *operands)`. They are the top `count` values of the stack or, if
    `variable` is not negative, the frame's slots from that one on. The call is left out if the set
    `harmless` has the id of the first operand, or of its type.

    An iterator that is not in `made` goes to `guard.old_iterator`. While `guard.constructing` is
    not None, the first argument of a function that starts goes to `guard.constructed`.
    """

def unwatched(method: _Method) -> _Method:
    """Makes a method run at full speed, with tracing off, when watched code calls it."""
