"""What each call of a step depends on."""

from collections.abc import Iterable, Sequence, Set
from typing import NamedTuple

import torch
from torch import Tensor

from rondel.loops.capture.calls import CPU, TENSOR, Call, run, storage_of
from rondel.loops.capture.step import Signature
from rondel.torch_private import version_of
from rondel.tracing.refusal import Unfusable
from rondel.tracing.trial import keeping_the_seed

_SIGNS = {
    **dict.fromkeys(["add", "add_", "__add__", "__iadd__", "__radd__"], 1),
    **dict.fromkeys(["sub", "sub_", "__sub__", "__isub__"], -1),
}
_SUMMED = (torch.float32, torch.float64, torch.int32, torch.int64)
_LARGEST_SUM = 4096  # floats, of which every step's are then kept


class RunningSum(NamedTuple):
    state: int
    terms: list[tuple[int, int]]  # each a sign and a tensor
    calls: list[int]


def _hidden_write() -> Unfusable:
    return Unfusable(
        "a function changes its arguments, as batch norm does in training",
        "make a new tensor, or use layer norm or eval mode",
    )


def cpu_copy(x: Tensor) -> Tensor:
    """Steps are tried out on the CPU. On a GPU, a wrong index would end the user's process."""
    return x.to(CPU, copy=True)


class Dataflow:
    """Calls are known by their places. A write counts for all tensors that share its memory."""

    def __init__(self, step: Signature, tensors: Sequence[Tensor], floats: Sequence[float]) -> None:
        self.step, self.tensors = step, tensors
        self.sources = {*step.inputs, *(old for old, _ in step.states)}
        self._makers: dict[int, int] = {}
        self._writers: dict[int, list[int]] = {}  # by storage
        self._needs: list[set[int]] = []
        for i, call in enumerate(step.calls):
            self._needs.append(self._behind(call.reads))
            for k in call.results:
                if k is not None and k not in call.reads:
                    self._makers.setdefault(k, i)
            if call.changes is not None:
                self._writers.setdefault(storage_of(tensors[call.changes]), []).append(i)
        self.random = self._random_calls(floats)
        reading = [
            i for i, call in enumerate(step.calls) if not self.sources.isdisjoint(call.reads)
        ]
        self.varying = self.after([*reading, *self.random])

    def _behind(self, tensors: Iterable[int]) -> set[int]:
        """Returns the calls so far that made these tensors or wrote into them."""
        calls: set[int] = set()
        for k in tensors:
            calls.update(self._writers.get(storage_of(self.tensors[k]), ()))
            calls.update([self._makers[k]] if k in self._makers else ())
        return calls

    def _random_calls(self, floats: Sequence[float]) -> set[int]:
        """It also refuses writes that a call's name does not show, as those of batch norm."""
        tensors, random = dict(enumerate(self.tensors)), set[int]()
        inputs = {*self.sources, *self.step.leaves}
        tensors |= {k: cpu_copy(self.tensors[k]) for k in inputs | self.step.changed}
        with torch.no_grad(), keeping_the_seed():
            for i, call in enumerate(self.step.calls):
                seed = torch.get_rng_state()
                written = None if call.changes is None else storage_of(tensors[call.changes])
                read = {k: version_of(tensors[k]) for k in call.reads}
                run([call], tensors, floats)
                if not all(tensors[k].is_cpu for k in call.results if k is not None):
                    raise Unfusable(f"{call.name} chooses a device", "give it device=x.device")
                if any(
                    version_of(tensors[k]) != version and storage_of(tensors[k]) != written
                    for k, version in read.items()
                ):
                    raise _hidden_write()
                random |= set() if seed.equal(torch.get_rng_state()) else {i}
            for k in inputs - self.step.changed:
                if not tensors[k].allclose(cpu_copy(self.tensors[k]), 0, 0, equal_nan=True):
                    raise _hidden_write()
        return random

    def after(self, calls: Iterable[int]) -> set[int]:
        """Returns these calls, and those that depend on them."""
        dependent = set(calls)
        for i, needs in enumerate(self._needs):
            dependent |= {i} if needs & dependent else set()
        return dependent

    def before(self, tensors: Iterable[int], calls: Iterable[int] = ()) -> set[int]:
        """Returns the calls that these tensors and calls depend on, with the latter."""
        needed = self._behind(tensors).union(calls)
        for i in reversed(range(len(self._needs))):
            needed |= self._needs[i] if i in needed else set()
        return needed

    def varies(self, tensor: int) -> bool:
        return tensor in self.sources or not self.varying.isdisjoint(self._behind([tensor]))

    def made_by(self, calls: Set[int]) -> set[int]:
        return {k for k, i in self._makers.items() if i in calls}

    def writers_of(self, tensor: int) -> list[int]:
        return self._writers.get(storage_of(self.tensors[tensor]), [])

    def running_sum(self, old: int, new: int) -> RunningSum | None:
        """Returns the state as a sum, if the step only adds to it."""
        step, like = self.step, self.tensors[old]
        running, totals = RunningSum(old, [], []), [old]
        for i, call in enumerate(step.calls):
            if set(totals).isdisjoint(call.reads):
                continue
            term = self._term(call, totals[-1])
            if term is None or term in totals or any(j > i for j in self.writers_of(term)):
                return None
            running.terms.append((_SIGNS[call.name], term))
            running.calls.append(i)
            totals.append(call.results[0] or 0)
        elsewhere = {*step.outputs, *(k for other, k in step.states if other != old)}
        elsewhere |= {read.tensor for read in step.reads}
        alike = all(
            (self.tensors[k].shape, self.tensors[k].dtype) == (like.shape, like.dtype)
            for k in totals
        )
        fits = like.dtype in _SUMMED and like.numel() <= _LARGEST_SUM
        return (
            running
            if running.calls
            and totals[-1] == new
            and alike
            and fits
            and elsewhere.isdisjoint(totals)
            else None
        )

    def _term(self, call: Call, total: int) -> int | None:
        plain = call.args == tuple((TENSOR, k) for k in call.reads) and not call.kwargs
        if not (
            plain
            and len(call.args) == 2
            and call.name in _SIGNS
            and call.differentiated == self.step.shapes[0]
        ):
            return None
        if call.reads[0] == total:
            return call.reads[1]
        commutes = _SIGNS[call.name] == 1 and call.changes is None
        return call.reads[0] if commutes and call.reads[1] == total else None
