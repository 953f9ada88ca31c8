"""One run of a loop: its first steps run for real and are recorded, a kernel takes the middle, and
the last step runs for real on the kernel's state."""

import contextvars
import time
import types
import warnings
from collections.abc import Callable, Generator, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rondel.backends import selection
from rondel.errors import RondelError, RondelWarning
from rondel.loops.capture.guard import LoopGuard
from rondel.loops.capture.items import Items, Together
from rondel.loops.capture.numbers import Number, Numbers
from rondel.loops.capture.objects import Objects, Unsettled
from rondel.loops.capture.recording import Recorder
from rondel.loops.capture.results import write_results
from rondel.loops.capture.step import History, Step
from rondel.loops.kernel.compiled import ERRORS, Compiled, may_fail
from rondel.loops.sites import Site, Start
from rondel.torch_private import saving_hook
from rondel.tracing.purity.guard import Plans, check_python
from rondel.tracing.purity.natives import not_watched
from rondel.tracing.refusal import Unfusable

FEWEST_STEPS = 12
_FEWEST_FUSED = 2
_CALLS_THAT_PAY = {False: 500, True: 150}  # for recording and for the kernel's call, by grad mode
_CELLS = {  # each of which takes as long as so many calls
    name + suffix: 7 for name in ("lstm", "gru", "rnn_tanh", "rnn_relu") for suffix in ("", "_cell")
}
_FLOATS_PER_CALL = 8192  # of results, which take torch as long as a call does
_MOST_RECORDED = 8  # steps, until the state has settled
_MOST_SHORT_RUNS = 3
_MOST_FLOATS = 1 << 28  # over the steps of one run, in inference
_LONG = 64  # steps of a loop that warns
_PLANS = Plans()


class Caller(NamedTuple):
    """What the runs of a loop have in common if they are expected to go alike."""

    owner: int  # the id of the accelerated model or function, or 0 inside `steps`
    grad_mode: bool
    backend: str


class Report(NamedTuple):
    site: Site
    owner: int
    steps: int
    fused: int
    seconds: float
    text: str


Observer = Callable[[Report], None] | None
observer = contextvars.ContextVar[Observer]("observer", default=None)


class _TooShort(Unfusable):
    """Fusing the steps that are alike would take longer than running them."""


class Nested(Unfusable):
    """A long loop in the step is fused instead."""


class _NotOnCpu(Unfusable):
    """The kernels for GPUs are opt-in."""


class _Recorded(NamedTuple):
    recorder: Recorder
    guard: LoopGuard
    taken: list[tuple[Any, int]]  # each tensor of the item, after its source


class Loop:
    def __init__(
        self, site: Site, key: Caller, frame: types.FrameType, items: Items, strict: bool
    ) -> None:
        self._site, self._key, self._frame, self._items = site, key, frame, items
        self._strict, self._fused, self._horizon = strict, 0, items.count
        self._iterator, self._uses_tensors = 0, items.count < FEWEST_STEPS
        self._describe: Callable[[], str] = lambda: "Python: it has too few steps"

    def __iter__(self) -> Iterator[Any]:
        """Only the `for` holds the iterator, so a `break` or an error closes it at once."""
        self._iterator = id(iterator := self._steps())
        return iterator

    @not_watched
    def _steps(self) -> Iterator[Any]:
        items, start, report = self._items, time.perf_counter(), observer.get()
        try:
            try:
                yield from self._in_runs()
            except Unfusable as refusal:
                self._refused(refusal)
            yield from items.rest()
        finally:
            if report and self._uses_tensors:
                seconds, text = time.perf_counter() - start, self._describe()
                report(Report(self._site, self._key.owner, items.count, self._fused, seconds, text))

    def _left(self) -> int:
        return self._items.count - self._items.taken

    def _in_runs(self) -> Iterator[Any]:
        """A branch on the step, such as `if t == 57`, ends a run."""
        check_python()
        short_runs = 0
        while self._left() >= (_FEWEST_FUSED + 3 if self._strict else FEWEST_STEPS):
            if (step := (yield from self._settled_step())) is None:
                return
            count, is_last = step.count - 1, step.count == self._left()
            calls = sum(_CELLS.get(call.name, 1) for call in step.signature.calls)
            work = count * (calls + step.floats / _FLOATS_PER_CALL)
            pays = self._strict or work >= _CALLS_THAT_PAY[torch.is_grad_enabled()]
            if pays and count >= _FEWEST_FUSED:
                self._run(step, count)
            elif is_last or (short_runs := short_runs + 1) > _MOST_SHORT_RUNS:
                if is_last and self._items.taken <= _MOST_RECORDED:
                    raise _TooShort("it is too short to gain", "leave it as it is")
                raise _TooShort("it often branches on the step", "choose with torch.where")
            else:
                count = 0
            yield from self._items.take(step.count - count)

    def _settled_step(self) -> Generator[Any, None, Step | None]:
        """Runs steps until one leaves all but its tensors and numbers as it found them. One step
        may do anything, such as fill a cache. Only that last one need be recorded again."""
        is_first, mishaps = self._items.taken == 0 and not saving_hook(), 0
        start = self._site.starts.get(self._key) if is_first else None
        if start and start.steps + _FEWEST_FUSED + 2 <= self._left():
            yield from self._items.take(start.steps)
        history = History(Objects(self._frame, start.changing if start else ()))
        reason: Unfusable = _TooShort("it has too few steps", "leave it as it is")
        for _ in range(min(_MOST_RECORDED, self._left() - _FEWEST_FUSED - 1)):
            changing = history.objects.changing_variables()
            try:
                if (recorded := (yield from self._recorded(history.objects))) is None:
                    return None
            except Unfusable as refusal:
                if (mishaps := mishaps + 1) > 1 or isinstance(refusal, Nested | _NotOnCpu):
                    raise
                history, reason = History(Objects(self._frame)), refusal
                continue
            try:
                step = self._step(recorded, history)
                if step.doubt and not (start and start.wiring == step.wiring()):
                    raise step.doubt
            except Unsettled as refusal:
                reason, start = refusal, None
                history.add(recorded.recorder, recorded.taken + recorded.guard.tensors_read())
                continue
            if is_first and not start and changing is not None:
                self._site.starts[self._key] = Start(self._items.taken - 1, changing, step.wiring())
            return step
        raise reason

    def _recorded(self, objects: Objects) -> Generator[Any, None, _Recorded | None]:
        """Runs a step, unless the loop has shortened its own list."""
        numbers, taken, mode = Numbers(), list[tuple[Any, int]](), torch.is_grad_enabled()
        objects.begin_step(lambda x: numbers.follow(Number(x)))
        recorder = Recorder(numbers)
        guard = LoopGuard(_PLANS, objects, recorder)
        for original in self._items.take(1):
            item = self._followed(self._items.source, original, recorder, taken)
            try:
                guard.start(self._frame, self._iterator)
                yield item
            finally:
                guard.stop()
                self._uses_tensors |= bool(recorder.tensors)
            _check_device(recorder.device())
            objects.new |= guard.finish()
            if mode != torch.is_grad_enabled():
                raise Unfusable("it leaves torch's grad mode changed", "set that in a with block")
            return _Recorded(recorder, guard, taken)
        return None

    def _followed(
        self, source: Any, item: Any, recorder: Recorder, taken: list[tuple[Any, int]]
    ) -> Any:
        if isinstance(source, Together):
            parts = zip(source.parts, item, strict=True)
            return tuple(self._followed(*each, recorder, taken) for each in parts)
        if not self._items.check(source, item):
            return item
        if isinstance(item, Tensor):
            taken.append((source, recorder.number_of(item)))
            return item
        at = self._items.taken
        return recorder.numbers.follow(Number(item, later=lambda count: source[at : at + count]))

    def _step(self, recorded: _Recorded, history: History) -> Step:
        recorder, guard, taken = recorded
        changes, count = history.objects.changes(guard.uses), min(self._left(), self._horizon)
        if not recorder.calls:
            raise Unfusable("it computes nothing with tensors", "leave it as it is")
        floats = sum(recorder.tensors[k].numel() for k in recorder.parents)
        if not torch.is_grad_enabled():
            count = min(count, max(_MOST_FLOATS // max(floats, 1), _LONG))
        try:
            return Step(recorder, guard, changes, history, self._items, taken, count, floats)
        except ERRORS as error:
            raise may_fail(error) from error

    def _run(self, step: Step, count: int) -> None:
        try:
            outputs, finals, self._describe = self._site.compiled(step, Compiled).run(step, count)
        except ERRORS as error:
            raise may_fail(error) from error
        write_results(step, count, outputs, finals)
        self._items.skip(count)
        self._fused, self._horizon = self._fused + count, 4 * count + _LONG

    def _refused(self, refusal: Unfusable) -> None:
        count, site = self._items.count, self._site
        if not self._fused:
            self._describe = lambda: f"Python: {refusal}"
            if isinstance(refusal, _NotOnCpu):
                site.pause(self._key)
            else:
                site.rest(self._key, count, until_longer=isinstance(refusal, _TooShort))
        message = f"the loop at {site} cannot be fused: {refusal}"
        if self._strict and not (self._fused and isinstance(refusal, _TooShort)):
            raise RondelError(message) from None
        is_quiet = (
            isinstance(refusal, _TooShort | Nested | _NotOnCpu) or observer.get() or self._fused
        )
        if count >= _LONG and self._uses_tensors and not (is_quiet or site.has_warned):
            site.has_warned = True
            warnings.warn_explicit(
                f"{message}. It runs in Python.", RondelWarning, site.file, site.line
            )


def _check_device(device: torch.device) -> None:
    if device.type != "cpu" and selection.forced() != "cuda":
        opt_in = 'run it inside rondel.backend("cuda")'
        remedy = opt_in if device.type == "cuda" else "move it to the CPU"
        raise _NotOnCpu(f"it runs on {device.type}", remedy)
