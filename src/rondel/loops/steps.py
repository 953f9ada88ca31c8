"""`steps`: an iterable that fuses the `for` loop over it."""

import dis
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Generic, TypeVar

import torch

from rondel.backends import selection
from rondel.errors import RondelError
from rondel.loops.capture.items import KINDS, Items, items_of
from rondel.loops.capture.recording import Recorder
from rondel.loops.loop import FEWEST_STEPS, Caller, Loop, Nested, observer
from rondel.loops.sites import Site, site_of
from rondel.torch_private import (
    count_dispatch_modes,
    function_modes,
    jit_tracing,
    saving_hook,
    transformed,
)
from rondel.tracing.purity.natives import not_watched

Item = TypeVar("Item")
_FILLERS = (dis.opmap["CACHE"], dis.EXTENDED_ARG)


class Steps(Generic[Item]):
    """An iterable whose `for` loop is fused."""

    @not_watched
    def __init__(
        self, iterable: Iterable[Item], strict: bool, owner: int = 0, site: Site | None = None
    ) -> None:
        self._iterable, self._strict, self._owner, self._site = iterable, strict, owner, site

    def __len__(self) -> int:
        return len(self._iterable)  # type: ignore[arg-type]

    @not_watched
    def __iter__(self) -> Iterator[Item]:
        frame, items = sys._getframe(1), items_of(self._iterable)
        if not _starts_a_loop(frame):
            problem = "it is not the iterable of a `for` statement"
            remedy = "put rondel.steps outermost"
        elif items is None:
            problem = "its items cannot be known in advance"
            remedy = "loop over a range, tensors or numbers"
        else:
            return self._loop(frame, items)
        if self._strict:
            raise RondelError(f"the loop at {site_of(frame)} cannot be fused: {problem}; {remedy}")
        return iter(self._iterable)

    def _loop(self, frame: types.FrameType, items: Items) -> Iterator[Item]:
        insists = self._strict or observer.get() is not None
        if (items.count < FEWEST_STEPS and not insists) or not _may_fuse(items.count):
            return items.rest()
        site = self._site or site_of(frame)
        key = Caller(self._owner, torch.is_grad_enabled(), selection.forced())
        # Checkpointing runs a loop twice, and expects the same of it.
        if not (insists or saving_hook()) and site.rests(key, items.count):
            return items.rest()
        return iter(Loop(site, key, frame, items, self._strict))


@not_watched
def steps(iterable: Iterable[Item], *, strict: bool = False) -> Iterable[Item]:
    """Fuses the `for` loop that goes through `iterable`, and changes none of its results.

    Args:
        iterable: A range, a tensor, a list or tuple of tensors or numbers, or `reversed`,
            `enumerate` or `zip` of those.
        strict: Raises if the loop cannot be fused. Otherwise it goes on in Python.

    Example:
        ```python
        xs, h, outputs = torch.randn(500, 4, 32), torch.zeros(4, 32), []
        for x in rondel.steps(xs):
            h = torch.tanh(0.9 * h + x)
            outputs.append(h)
        ```
    """
    if torch.compiler.is_compiling() or not (strict or type(iterable) in KINDS):
        return iterable
    return Steps(iterable, strict)


def _starts_a_loop(frame: types.FrameType) -> bool:
    code, at = frame.f_code.co_code, frame.f_lasti
    names = [dis.opname[op] for op in code[at : at + 8 : 2] if op not in _FILLERS]
    return names[:2] == ["GET_ITER", "FOR_ITER"]


def _may_fuse(count: int) -> bool:
    """Returns whether nothing else follows torch's operators. An outer loop gives way to a long
    one."""
    modes = function_modes()
    for mode in modes:
        if isinstance(mode, Recorder) and count >= FEWEST_STEPS:
            mode.leave_to(Nested("it holds a long loop", "nothing, as that one is tried instead"))
            return _may_fuse(0)
    is_watched = modes or count_dispatch_modes() or jit_tracing() or transformed()
    return not is_watched and selection.forced() != "reference"
