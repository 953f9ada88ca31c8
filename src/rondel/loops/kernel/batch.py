"""Finding a step's batch axis, by running its calls at another batch size.

This only guesses. The tracer then proves that the step keeps sequences apart, and that it treats
the real batch as it treats others.
"""

import itertools
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rondel.loops.capture.calls import CONSTANT, SIZE, TENSOR, Argument, Call, run
from rondel.loops.kernel.dataflow import Dataflow, cpu_copy
from rondel.tracing.trial import keeping_the_seed

Choice = tuple[str, int]  # "tensor" or "call", and its number
_RESHAPES = ("view", "reshape", "unflatten")
_TAKE_SIZES = (
    *("zeros", "ones", "empty", "full", "rand", "randn", "normal", "arange", "new_zeros"),
    *("new_ones", "new_empty", "new_full", "expand", "broadcast_to", "repeat", "tile"),
)
_LAYERS = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_MATMULS = (
    *("linear", "matmul", "__matmul__", "__rmatmul__", "mm", "bmm", "addmm", "baddbmm", "einsum"),
    *(*_LAYERS, "lstm_cell", "gru_cell", "rnn_tanh_cell"),
    *("rnn_relu_cell", "conv1d", "conv2d", "conv3d", "bilinear", "embedding"),
)
_MOST_TRIALS = 100
_WIDE = 16  # floats of a sequence's state, which fill a vector
_FEW = 4096  # floats of the whole state


class Layout(NamedTuple):
    batch: int
    axes: Mapping[int, int]  # of each tensor that has the batch
    calls: Mapping[int, Call]  # by place, those that keep sequences apart, with sizes that scale


def layouts(
    flow: Dataflow, calls: Sequence[int], states: Mapping[int, int], floats: Sequence[float]
) -> Iterator[Layout]:
    """Yields the likely ones, the fastest first. One takes all tensors for a single sequence."""
    step, tensors = flow.step, flow.tensors
    anchor = max(states, key=lambda k: tensors[k].numel())
    shape, size = tensors[anchor].shape, tensors[anchor].numel()
    has_weights = any(
        step.calls[i].name in _MATMULS and not all(map(flow.varies, step.calls[i].reads))
        for i in calls
    )
    axes = [axis for axis, n in enumerate(shape) if n > 1]
    if has_weights:
        first = [axis for axis in axes if axis < len(shape) - 1 or not axis]
    else:
        first = [axis for axis in axes if axis == 0 and (size >= _WIDE * shape[0] or size > _FEW)]
    for axis in [*first, None, *(axis for axis in axes if axis not in first)]:
        if axis is None:
            yield Layout(1, {}, {i: step.calls[i] for i in calls})
        elif layout := _Search(flow, calls, states, floats, anchor, axis).layout():
            yield layout


class _Search:
    """Where a call fails, it tries other choices for the tensors and sizes that lead there."""

    def __init__(
        self,
        flow: Dataflow,
        calls: Sequence[int],
        states: Mapping[int, int],
        floats: Sequence[float],
        anchor: int,
        axis: int,
    ) -> None:
        self._flow, self._calls, self._states, self._floats = flow, calls, states, floats
        self._tensors, self._batch = flow.tensors, flow.tensors[anchor].shape[axis]
        sizes = {n for x in flow.tensors for n in x.shape}
        self._trial = next(n for n in itertools.count(3, 2) if n not in sizes and self._batch % n)
        self._needed = flow.before(states.values())
        self._options: dict[Choice, list[int | None]] = {("tensor", anchor): [axis]}
        for k in {*flow.sources, *flow.step.leaves} - {anchor}:
            x = flow.tensors[k]
            candidates = sorted(
                (a for a, n in enumerate(x.shape) if n == self._batch),
                key=lambda a: a != axis or k not in states,
            )
            is_weight = k not in flow.sources and (
                isinstance(x, torch.nn.Parameter) or x.dim() < len(flow.tensors[anchor].shape)
            )
            self._options["tensor", k] = [None, *candidates] if is_weight else [*candidates, None]
        for i in calls:
            if (call := flow.step.calls[i]).name in _TAKE_SIZES:
                candidates = [j for j, n in enumerate(_integers(call)) if n == self._batch]
                self._options["call", i] = [*candidates, None]

    def layout(self) -> Layout | None:
        choices = {choice: options[0] for choice, options in self._options.items()}
        with torch.no_grad(), keeping_the_seed(), warnings.catch_warnings(action="ignore"):
            reached, suspects, layout = self._run(choices)
            trials = 0
            while layout is None:
                for choice, option in (
                    (c, o) for c in suspects for o in self._options[c] if o != choices[c]
                ):
                    if (trials := trials + 1) > _MOST_TRIALS:
                        return None
                    if (outcome := self._run(choices | {choice: option}))[0] > reached:
                        choices[choice], (reached, suspects, layout) = option, outcome
                        break
                else:
                    return None
        return layout

    def _run(self, choices: Mapping[Choice, int | None]) -> tuple[int, list[Choice], Layout | None]:
        """Returns how far it got and the choices that may be wrong, or else the layout."""
        flow, values, axes = self._flow, dict[int, Tensor](), dict[int, int]()
        sequences = torch.arange(self._trial, device="cpu") % self._batch
        for (kind, k), axis in choices.items():
            if kind == "tensor":
                x = self._tensors[k]
                x = x if x.is_cpu and k not in flow.step.changed else cpu_copy(x)
                values[k] = x if axis is None else x.index_select(axis, sequences)
                axes |= {} if axis is None else {k: axis}
        calls, mixing = dict[int, Call](), set[int]()
        for i in self._calls:
            if i in mixing:
                continue
            call = self._scaled(flow.step.calls[i], choices.get(("call", i)), axes)
            result_axes = self._axes_after(call, values) if _is_safe(call, axes) else None
            if (
                result_axes == {}
                and any(call.results)
                and any(k in axes for k in call.reads)
                and call.changes is None
            ):
                if i not in self._needed and i in flow.varying:
                    mixing |= flow.after([i])
                    continue
                result_axes = (
                    {} if call.name.startswith("new_") or call.name in ("type_as", "to") else None
                )
            if result_axes is None:
                return i, self._suspects(call.reads, [i]), None
            calls[i], axes = call, axes | result_axes
        for j, (old, new) in enumerate(self._states.items(), len(flow.step.calls)):
            if axes.get(old) != axes.get(new):
                return j, self._suspects([old, new], []), None
        return 1 << 30, [], Layout(self._batch, axes, calls)

    def _suspects(self, tensors: Sequence[int], calls: Sequence[int]) -> list[Choice]:
        behind = sorted(self._flow.before(tensors, calls), reverse=True)
        choices = [("tensor", k) for k in tensors]
        for i in behind:
            choices += [("call", i), *(("tensor", k) for k in self._flow.step.calls[i].reads)]
        return [choice for choice in dict.fromkeys(choices) if choice in self._options]

    def _scaled(self, call: Call, place: int | None, axes: Mapping[int, int]) -> Call:
        """Returns the call with the size that is the batch's marked as such."""
        if place is not None:
            counter = itertools.count()

            def marked(x: Argument) -> Argument:
                return (SIZE, 1) if type(x) is int and next(counter) == place else x

            return call.with_arguments(marked)
        if call.name not in _RESHAPES or call.reads[0] not in axes or not _integers(call):
            return call
        old, new = self._tensors[call.reads[0]].shape, self._tensors[call.results[0] or 0].shape
        outer = math.prod(old[: axes[call.reads[0]]])
        axis = next(a for a in range(len(new)) if math.prod(new[: a + 1]) > outer)
        sizes = [
            (SIZE, n // self._batch) if a == axis and n % self._batch == 0 else n
            for a, n in enumerate(new)
        ]
        function = Tensor.reshape if call.name == "reshape" else Tensor.view
        return call._replace(
            function=function, args=((TENSOR, call.reads[0]), (tuple, *sizes)), kwargs=()
        )

    def _axes_after(self, call: Call, values: dict[int, Tensor]) -> dict[int, int] | None:
        """Runs the call. Returns its results' batch axes, or None if they are not as recorded."""
        try:
            run([call], values, self._floats, self._trial)
        except (RuntimeError, IndexError, ValueError, AssertionError):
            return None
        axes: dict[int, int] = {}
        for k in call.results:
            if k is None:
                continue
            if k not in values or values[k].dim() != self._tensors[k].dim():
                return None
            sizes = list(zip(values[k].shape, self._tensors[k].shape, strict=True))
            for axis, (now, recorded) in enumerate(sizes):
                if now != recorded and (k in axes or now * self._batch != recorded * self._trial):
                    return None
                axes |= {k: axis} if now != recorded else {}
        return axes


def _is_safe(call: Call, axes: Mapping[int, int]) -> bool:
    """torch's layers leave their sizes to the caller, and crash on wrong ones."""
    actual = [axes.get(k) for k in call.reads]
    if call.name not in _LAYERS or set(actual) == {None}:
        return True
    batch_first = (CONSTANT, True, bool) in call.args[8:]
    wanted = [0 if batch_first else 1, *[1] * (2 if call.name == "lstm" else 1)]
    return actual == [*wanted, *[None] * (len(actual) - len(wanted))]


def _integers(call: Call) -> list[int]:
    arguments: list[Argument] = []
    call.with_arguments(arguments.append)
    return [x for x in arguments if type(x) is int]
