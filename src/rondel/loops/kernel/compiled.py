"""All further steps of a loop at once.

A kernel takes what leads from one state to the next. What only leads to outputs and mixes
sequences, as a loss does, follows for all steps under `vmap`. So does a whole step without a state.
"""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from rondel.backends.triton.pieces import CannotServe
from rondel.loops.capture.calls import run
from rondel.loops.capture.step import Step
from rondel.loops.kernel.batch import Layout, layouts
from rondel.loops.kernel.body import Body
from rondel.loops.kernel.dataflow import Dataflow
from rondel.tracing.refusal import CellFailed, Unfusable, summary
from rondel.tracing.tracer import Match
from rondel.tracing.trial import keeping_the_seed, trial

Tensors = dict[int, Tensor]
_LARGE_CALL = 1 << 14  # floats of a result, from which taking steps together gains little
_WINDOW = 1 << 20  # floats
_BRANCHES = "choose with torch.where, and keep numbers in tensors"
ERRORS = (RuntimeError, ValueError, IndexError, OverflowError, ZeroDivisionError, TypeError)


def may_fail(error: Exception) -> Unfusable:
    if isinstance(error, CannotServe):
        return Unfusable(str(error), 'run it outside rondel.backend("cuda")')
    return Unfusable(f"a later step may fail, with {summary(error)}", "give it other values")


def _is_in_order(x: Tensor) -> bool:
    strides = [
        stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1 and stride
    ]
    return strides == sorted(strides, reverse=True)


def _moved_back(step: Step, tensors: Tensors) -> Tensors:
    return {k: x.to(step.tensors[k].device) for k, x in tensors.items()}


class Compiled:
    """Runs many steps like a recorded one. It holds no tensor of the step that it was made from."""

    def __init__(self, step: Step) -> None:
        signature, floats = step.signature, step.recorder.floats
        self._calls = signature.calls
        if step.gpu:
            calls_on_cpu = tuple(call.on_cpu(step.gpu) for call in signature.calls)
            signature = signature._replace(calls=calls_on_cpu)
        with trial():
            flow = Dataflow(signature, step.tensors, floats)
        reads = [read for read in signature.reads if flow.varies(read.tensor)]
        for read in reads:
            if read.truth is None:
                problem = f"Python reads a tensor that changes, with {read.name}"
                raise Unfusable(problem, _BRANCHES, step.recorder.lines[read])
        self._branches = {read: step.recorder.lines[read] for read in reads}
        self._sums = list(filter(None, (flow.running_sum(*state) for state in signature.states)))
        summed = {i for each in self._sums for i in each.calls}
        calls = [i for i in range(len(signature.calls)) if i not in summed]
        states = {k: new for k, new in signature.states if all(k != s.state for s in self._sums)}
        terms = [k for each in self._sums for _, k in each.terms]
        self._wanted = [*signature.outputs, *terms, *(read.tensor for read in reads)]
        self._varying = set(filter(flow.varies, range(len(step.tensors))))
        self._body: Body | None = None
        self._draws_like = flow.sources if flow.random else set()
        if not states:
            self._leave_for_later(flow, flow.varying - summed, flow.step.inputs)
            return
        refusals = []
        with trial():
            for layout in layouts(flow, calls, states, floats):
                try:
                    self._make_body(step, flow, layout, states, set(calls))
                    return
                except Unfusable as refusal:
                    refusals.append(refusal)
        raise min(refusals, key=lambda refusal: isinstance(refusal, CellFailed))

    def _make_body(
        self, step: Step, flow: Dataflow, layout: Layout, states: Mapping[int, int], calls: set[int]
    ) -> None:
        later = calls - layout.calls.keys()
        if later & flow.before(states.values()):
            raise Unfusable("its next state mixes sequences", "work on each sequence alone")
        self._leave_for_later(flow, later)
        unchanged = set(flow.step.inputs) - flow.step.changed
        outputs = [
            k for k in dict.fromkeys([*self._wanted, *self._read_later]) if k in self._varying
        ]
        outputs = [k for k in outputs if k not in self._made_later and k not in unchanged]
        self._body = Body(flow.step, layout, states, outputs, step.tensors, step.gpu)
        self._find(step)

    def _leave_for_later(
        self, flow: Dataflow, calls: set[int], writable: Sequence[int] = ()
    ) -> None:
        """The calls may write into the `writable` inputs, as in y[t] += x[t]."""
        self._later = [self._calls[i] for i in sorted(calls)]
        self._made_later = flow.made_by(calls)
        reads = [
            (i, k) for i in calls for k in flow.step.calls[i].reads if k not in self._made_later
        ]
        self._read_later = list(dict.fromkeys(k for _, k in sorted(reads)))
        if calls & flow.random:
            raise Unfusable(
                "it draws random numbers, and they lead to no state", "draw them before the loop"
            )
        if any(
            j >= i or j in calls for i, k in reads if k not in writable for j in flow.writers_of(k)
        ):
            raise Unfusable("it writes in place into what leads to no state", "make a new tensor")
        if sum(flow.tensors[k].numel() for k in self._made_later) > _LARGE_CALL * len(calls):
            raise Unfusable("its steps are large, and lead to no state", "leave it as it is")

    def _find(self, step: Step) -> Match:
        assert self._body
        return self._body.find(step.tensors, step.recorder.floats, step.recorder.has_functions)

    def run(self, step: Step, count: int) -> tuple[Tensors, Tensors, Callable[[], str]]:
        """Returns the outputs of so many steps, the state after them, and what describes the run.
        If it raises, nothing has changed."""
        if not all(_is_in_order(step.tensors[k]) for k in self._draws_like):
            raise Unfusable("it draws random numbers for a transposed tensor", "make it contiguous")
        match, seed = self._find(step) if self._body else None, torch.get_rng_state()
        try:
            outputs, finals = self._in_windows(step, match, count)
            if self._branches:  # the step that follows must set the same names
                with torch.no_grad(), keeping_the_seed():
                    self._run(step, match, range(count, count + 1), finals)
        except (Unfusable, *ERRORS) as error:
            torch.set_rng_state(seed)
            if isinstance(error, Unfusable):
                raise
            raise may_fail(error) from error
        return outputs, finals, lambda: self._explain(match, count)

    def _in_windows(self, step: Step, match: Match | None, count: int) -> tuple[Tensors, Tensors]:
        """A kernel needs a copy of scattered frames, which in inference can stay in the cache."""
        scattered = sum(
            x.numel()
            for k in step.frames
            if not (x := step.tensors[k]).is_contiguous() and x.dim() > 2
        )
        length = (
            count
            if torch.is_grad_enabled() or scattered * count < 4 * _WINDOW
            else max(_WINDOW // scattered, 16)
        )
        parts, finals = [], step.first
        for start in range(0, count, length):
            outputs, finals = self._run(
                step, match, range(start, min(start + length, count)), finals
            )
            parts.append(outputs)
        return {k: torch.cat([each[k] for each in parts]) for k in outputs} if parts[
            1:
        ] else outputs, finals

    def _run(
        self, step: Step, match: Match | None, steps: range, first: Tensors
    ) -> tuple[Tensors, Tensors]:
        tensors, finals = {k: frames(steps) for k, frames in step.frames.items()}, Tensors()
        if step.gpu:
            tensors = {k: x.to(step.gpu) for k, x in tensors.items()}
        if self._body and match:
            outputs, finals = self._body.run(match, len(steps), tensors, first, step.tensors)
            tensors |= outputs
        changed = {call.changes for call in self._later}
        if self._later:  # even if nothing is wanted, as a shape may depend on values
            wanted = [k for k in self._wanted if k in self._made_later or k in changed]
            tensors |= self._run_later(step, tensors, wanted)
        for k in self._wanted:
            if k not in self._varying:
                tensors[k] = step.tensors[k].expand(len(steps), *step.tensors[k].shape)
        for read, line in self._branches.items():
            if tensors[read.tensor].ne(bool(read.truth)).any():
                raise Unfusable("a branch on a tensor's value goes both ways", _BRANCHES, line)
        for state, terms, _ in self._sums:
            finals[state] = first[state]
            for sign, k in terms:
                finals[state] = finals[state].add(
                    tensors[k].sum(0, dtype=first[state].dtype), alpha=sign
                )
        outputs = {k: tensors[k] for k in step.signature.outputs}
        return (
            (_moved_back(step, outputs), _moved_back(step, finals))
            if step.gpu
            else (outputs, finals)
        )

    def _run_later(self, step: Step, known: Tensors, wanted: Sequence[int]) -> Tensors:
        varying = [k for k in self._read_later if k in self._varying]

        def one_step(*frames: Tensor) -> list[Tensor]:
            tensors = {k: step.tensors[k] for k in self._read_later}
            tensors.update(zip(varying, frames, strict=True))
            run(self._later, tensors, step.recorder.floats)
            return [tensors[k] for k in wanted]

        return dict(zip(wanted, torch.vmap(one_step)(*(known[k] for k in varying)), strict=True))

    def _explain(self, match: Match | None, count: int) -> str:
        lines = [
            self._body.explain(match, count) if self._body and match else "fused, with no state"
        ]
        if self._later:
            lines.append(f"for all steps at once, in torch: {len(self._later)} operation(s)")
        return "\n  ".join(lines + [f"{len(self._sums)} running sum(s)"] * bool(self._sums))
