"""A step that ran for real, and what the steps after it would read and write."""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rondel.backends import selection
from rondel.loops.capture.calls import Call, storage_of
from rondel.loops.capture.guard import LoopGuard
from rondel.loops.capture.indexing import Access, Positions, frames_at, positions_of
from rondel.loops.capture.items import Items
from rondel.loops.capture.numbers import NUMBERS, Columns, Number
from rondel.loops.capture.objects import Changes, Objects, Unsettled
from rondel.loops.capture.recording import Read, Recorder
from rondel.tracing.refusal import Unfusable

Frames = Callable[[range], Tensor]  # gives [steps, *frame], for steps after the recorded one
_MOST_LAGS = 64
_KIND = operator.attrgetter("shape", "dtype", "requires_grad")
_A_LIST = "append the outputs to a list"


class Signature(NamedTuple):
    """Steps that are equal in this differ only in their tensors' values and in their floats."""

    calls: tuple[Call, ...]
    inputs: tuple[int, ...]
    states: tuple[tuple[int, int], ...]  # each before the step and after it
    leaves: tuple[int, ...]  # which all steps share
    outputs: tuple[int, ...]
    reads: tuple[Read, ...]
    changed: frozenset[int]  # the inputs and states that it writes into
    shapes: tuple[object, ...]


class History:
    """What the earlier recorded steps of a loop did."""

    def __init__(self, objects: Objects) -> None:
        self.objects = objects
        self.last: Recorder | None = None
        self.lists: list[object] = []  # from which the last one took tensors
        self.steps = 0
        self.items: dict[int, Tensor] = {}  # by id; others may refer to these too

    def add(self, recorder: Recorder, taken: Sequence[tuple[Any, int]]) -> None:
        made = [*recorder.parents, *(access.frame for access in recorder.accesses)]
        self.objects.new |= {id(recorder.tensors[k]): recorder.tensors[k] for k in made}
        self.items |= {id(recorder.tensors[k]): recorder.tensors[k] for _, k in taken}
        self.lists = [source for source, _ in taken]
        self.last, self.steps = recorder, self.steps + 1


class Write(NamedTuple):
    access: Access
    positions: Positions


class Step:
    """Attributes:
    count: How many further steps do the same.
    floats: Of all that it made.
    doubt: Why a tensor that it read could be a constant, and only by chance a state or an input.
    frames: For each input.
    first: For each state, its value after this step.
    gpu: The device on which the Triton kernels are to run it, or None for the CPU kernels.
    """

    def __init__(
        self,
        recorder: Recorder,
        guard: LoopGuard,
        changes: Changes,
        history: History,
        items: Items,
        taken: Sequence[tuple[Any, int]],
        count: int,
        floats: int,
    ) -> None:
        """`taken` has each tensor of the loop's item, after its source."""
        self.recorder, self.changes, self.objects = recorder, changes, history.objects
        self.tensors, self.columns, self.count = recorder.tensors, Columns(count), count
        self.floats = floats
        self.gpu = recorder.device() if selection.forced() == "cuda" else None
        self.doubt: Unsettled | None = None
        self.frames: dict[int, Frames] = {}
        self.first: dict[int, Tensor] = {}
        self.writes: list[Write] = []
        self.list_writes = guard.list_writes
        self._states: dict[int, int] = {}
        self._lasting: set[int] = set()  # the frames of a written tensor that no later step writes
        self._sequences: dict[int, Sequence[Tensor] | Tensor] = {}  # by the tensor taken
        self._carry_numbers()
        self._limit(self.columns.steps_alike(recorder.numbers))
        self._read_items(items, taken, guard)
        self._read_numbers()
        self._read_frames()
        outputs = self._outputs(guard)
        self._find_states(history, outputs)
        self.signature = self._signature(outputs, guard)
        self._check_lists(history)

    def wiring(self) -> object:
        """Returns what steps at other sizes have in common with this one."""
        calls, inputs, states, _, outputs, *_ = self.signature
        return [(call.function, call.reads) for call in calls], inputs, states, outputs

    def _limit(self, count: int) -> None:
        self.count = min(self.count, count)

    def _carry_numbers(self) -> None:
        numbers = self.recorder.numbers
        for old, new in self.changes.pairs:
            if type(old) in NUMBERS and old is not new:
                if id(old) not in numbers.by_id:
                    raise Unsettled("a number in it changes", "keep that in a variable of its own")
                numbers.by_id[id(old)].update = numbers.find(new)

    def _read_numbers(self) -> None:
        def frames(number: Number, dtype: torch.dtype, steps: range) -> Tensor:
            values = self.columns(number)[steps.start : steps.stop]
            return torch.tensor(values, dtype=dtype, device="cpu")

        for (number, dtype), k in self.recorder.passed.items():
            self.frames[k] = functools.partial(frames, number, dtype)

    def _read_items(self, items: Items, taken: Sequence[tuple[Any, int]], guard: LoopGuard) -> None:
        if not items.are_as_foretold(self.objects.is_touched):
            raise Unfusable("it changes what it goes through", _A_LIST)
        reads: list[tuple[Any, Sequence[int], int]] = [
            (source, range(items.taken, items.count), k) for source, k in taken
        ]
        for holder, index, value in guard.list_reads:
            positions = positions_of(index, None, len(holder), self.columns)
            if self.objects.is_touched(holder):
                self._check_keeps_pace(holder, self.columns(index), index.value)
                continue
            self._limit(len(positions.starts))
            if isinstance(value, Tensor):
                reads.append((holder, positions.starts, self.recorder.number_of(value)))
        sources: dict[int, tuple[int, object]] = {}
        for source, places, k in reads:
            x, ours = self.tensors[k], (id(source), places)
            if sources.setdefault(k, ours) != ours or k in self.recorder.changed:
                raise _unsettled_list()
            if id(x) in guard.identified or vars(x):
                raise Unfusable("it tells the tensors of its list apart", "index a tensor")
            self._sequences[k] = source
            self.frames[k] = functools.partial(_stacked, source, places, x)

    def _check_lists(self, history: History) -> None:
        """A list's tensor is older than the loop, so the step may also reach it in another way.
        It has not if the last step did the same with another tensor of that list."""
        last, recorder = history.last, self.recorder
        lists = {k: each for k, each in self._sequences.items() if not isinstance(each, Tensor)}
        if lists and not (
            last
            and (last.calls, last.floats) == (recorder.calls, recorder.floats)
            and all(last.known(self.tensors[k]) is not None for k in self.signature.leaves)
            and all(last.known(self.tensors[k]) is None for k in lists)
            and set(map(id, lists.values())) <= set(map(id, history.lists))
        ):
            self.doubt = _unsettled_list()

    def _check_keeps_pace(self, holder: Sequence[Any], indices: Sequence[int], now: int) -> None:
        """An index into a list that grows must stay as far from its end."""
        growths = [g for g in self.changes.growths if g.holder is holder and not g.at_the_front]
        pace = len(growths[0].values) if growths else 0
        if now < 0:
            raise Unsettled("it reads a list from its end by the step", "keep the state in a name")
        if not pace or list(indices) != list(
            range(now + pace, now + pace * (len(indices) + 1), pace)
        ):
            raise Unfusable("it reads a list that it changes", "keep the state in a variable")

    def _read_frames(self) -> None:
        by_base: dict[int, dict[int, Write]] = {}
        for access in self.recorder.accesses:
            size = self.tensors[access.base].shape[access.axis]
            positions = positions_of(access.start, access.stop, size, self.columns)
            self._limit(len(positions.starts))
            first = by_base.setdefault(access.base, {}).setdefault(
                access.frame, Write(access, positions)
            )
            if first.positions != positions:
                raise Unsettled("two of its indices meet", "index a tensor at t plus a constant")
            if access.writes:
                access = first.access._replace(writes=True, differentiated=access.differentiated)
                by_base[access.base][access.frame] = Write(access, positions)
        for base, frames in by_base.items() if self.count > 1 else ():
            written = [
                w for k, w in frames.items() if w.access.writes or k in self.recorder.changed
            ]
            if written:
                self._read_written(self.tensors[base], written, list(frames.values()))
                continue
            for k, (access, positions) in frames.items():
                self.frames[k] = functools.partial(
                    frames_at, self.tensors[base], access.axis, positions
                )

    def _read_written(self, base: Tensor, written: list[Write], frames: list[Write]) -> None:
        """What earlier steps wrote is state, as in y[t] = x[t] + a * y[t - 1]."""
        (write, (starts, length)), *others = written
        self.writes.append(written[0])
        if others or type(starts) is not range or (length and abs(starts.step) != length):
            raise Unfusable("it writes a tensor in several places, or unevenly", _A_LIST)
        behind = {0: write.frame}
        for access, positions in frames:
            theirs = positions.starts
            if type(theirs) is not range or (access.axis, theirs.step, positions.length) != (
                write.axis,
                starts.step,
                length,
            ):
                raise Unfusable("it reads and writes a tensor in different orders", _A_LIST)
            lag, rest = divmod(starts.start - theirs.start, starts.step)
            if rest and length:
                raise Unfusable("it reads and writes windows of a tensor that overlap", _A_LIST)
            if lag > 0 and not rest:
                behind[lag] = access.frame
            elif not access.is_replaced:
                fetch = functools.partial(frames_at, base, access.axis, positions)
                self.frames[access.frame] = lambda steps, fetch=fetch: fetch(steps).clone()  # type: ignore[misc]
        if max(behind) > _MOST_LAGS:
            raise Unfusable(f"it reads what it wrote over {_MOST_LAGS} steps before", _A_LIST)
        for lag in range(1, max(behind) + 1):
            at = starts.start - lag * starts.step
            first = frames_at(base, write.axis, Positions(range(at, at + 1), length), range(1))[0]
            k = behind.setdefault(lag, self.recorder.number_of(first) if lag not in behind else 0)
            self._states[k], self.first[k] = behind[lag - 1], first.clone()
        self._lasting.update(behind.values())

    def _outputs(self, guard: LoopGuard) -> list[Tensor]:
        for holder, index, _ in self.list_writes:
            self._limit(len(positions_of(index, None, len(holder), self.columns).starts))
        if len({id(each[0]) for each in self.list_writes}) < len(self.list_writes):
            raise Unfusable("it writes a list in several places", _A_LIST)
        values = [value for growth in self.changes.growths for value in growth.values]
        values += [value for *_, value in self.list_writes]
        leaves = [leaf for value in values for leaf in self.objects.leaves(value)]
        for leaf in leaves:
            if type(leaf) in NUMBERS:
                self.recorder.numbers.find(leaf)
            elif id(leaf) in self.objects.dropped:
                raise _unsettled_state()
            elif id(leaf) in self.objects.new and not isinstance(leaf, Tensor | str | torch.Size):
                raise Unfusable(f"it collects a {type(leaf).__name__}", "collect tensors")
        return [leaf for leaf in leaves if isinstance(leaf, Tensor)]

    def _find_states(self, history: History, outputs: Sequence[Tensor]) -> None:
        recorder, moves = self.recorder, dict[int, dict[int, Tensor]]()
        pairs = [(old, new) for old, new in self.changes.pairs if isinstance(old, Tensor)]
        for old, new in pairs:
            moves.setdefault(id(old), {})[id(new)] = new
        handed_on = {id(new) for old, new in pairs if old is not new}.union(map(id, outputs))
        for old, new in pairs:
            is_read = id(old) in handed_on or recorder.known(old) is not None
            if old is new or not (is_read or id(old) in moves[id(old)]):
                continue
            is_ours = id(old) in self.objects.new or (
                id(old) in history.items and history.steps > 1
            )
            if len(moves[id(old)]) > 1 or old.requires_grad != new.requires_grad:
                raise _unsettled_state()
            self.doubt = self.doubt if is_ours else _unsettled_state()
            if (old.shape, old.dtype) != (new.shape, new.dtype):
                kinds = (f"{x.dtype} of shape {list(x.shape)}" for x in (old, new))
                raise Unsettled(
                    f"a tensor of its state goes from {' to '.join(kinds)}",
                    "keep its shape, or append the outputs to a list and join them after the loop",
                )
            k = recorder.number_of(old)
            self._states[k], self.first[k] = (
                recorder.number_of(new),
                new.clone() if self.writes else new,
            )
        self.in_place = [
            k for k in sorted(recorder.changed) if k not in self._states and k not in self.frames
        ]
        for k in self.in_place:
            self._states[k], self.first[k] = k, self.tensors[k].clone()

    def _signature(self, collected: Sequence[Tensor], guard: LoopGuard) -> Signature:
        recorder, tensors = self.recorder, self.tensors
        calls, sources = self._without_bases(), [*self.frames, *self._states]
        kept = [recorder.number_of(x) for x in collected]
        read = itertools.chain(*(call.reads for call in calls), self._states.values())
        per_step = {*sources, *recorder.parents}
        leaves = [k for k in dict.fromkeys(read) if k not in per_step]
        outputs = [k for k in kept if k in per_step] + [write.access.frame for write in self.writes]
        for k in (*sources, *leaves):
            x = tensors[k]
            if (
                type(x) not in (Tensor, nn.Parameter)
                or not (x.is_cpu or x.device == self.gpu)
                or x.layout != torch.strided
                or not x.numel()
            ):
                raise Unfusable(
                    "a tensor is empty, sparse, of a subclass or on a second GPU",
                    "use dense ones on one device",
                )
        if any(guard.has_made(tensors[k]) for k in (*leaves, *self.in_place)):
            raise Unfusable(
                "it calls Variable, Tensor or from_numpy", "call torch.tensor or torch.zeros"
            )
        if self.writes or recorder.changed:
            values = [k for call in calls for k in call.values_read()] + [*self._states.values()]
            self._check_memory(values + [read.tensor for read in recorder.reads], kept)
        shapes = [(tensors[k].shape, tensors[k].dtype) for k in sources]
        shapes += [(tensors[k].shape, tensors[k].dtype, tensors[k].requires_grad) for k in leaves]  # type: ignore[misc]
        return Signature(
            tuple(calls),
            tuple(self.frames),
            tuple(self._states.items()),
            tuple(leaves),
            tuple(dict.fromkeys(outputs)),
            tuple(recorder.reads),
            frozenset(recorder.changed),
            (torch.is_grad_enabled(), torch.get_default_dtype(), self.gpu, *shapes),
        )

    def _without_bases(self) -> list[Call]:
        """Returns the calls but for those that only make a view to index, such as x.T in x.T[t]."""
        recorder, views = self.recorder, set[int]()
        for base in {access.base for access in recorder.accesses}:
            root = recorder.root_of(base) if base in recorder.parents else base
            if root in recorder.parents or root in self._states or root in self.frames:
                raise Unfusable(
                    "it indexes a tensor of its own by the step",
                    "compute that before the loop, or mask with torch.where",
                )
            while base != root:
                views.add(base)
                base = recorder.parents[base] or 0
        if not views:
            return recorder.calls
        calls: list[Call] = []
        needed = set(self._states.values())
        for call in reversed(recorder.calls):
            if (
                call.changes is not None
                or needed & set(call.results)
                or not views & set(call.results)
            ):
                calls.append(call)
                needed.update(call.reads)
        return calls[::-1]

    def _check_memory(self, read: Sequence[int], kept: Sequence[int]) -> None:
        """Nothing else may see the memory that the step writes."""
        recorder, tensors, states = self.recorder, self.tensors, self._states
        frames = {access.frame for access in recorder.accesses}
        written = [write.access.base for write in self.writes]
        written += [k for k in recorder.changed if k in states and k not in frames]
        storages = {storage_of(tensors[k]) for k in written}
        storages |= {storage_of(self.first[k]) for k in recorder.changed if k in states}
        if any(tensors[k].requires_grad for k in recorder.undifferentiated.intersection(written)):
            raise _unsettled_state()
        others = {access.base for access in recorder.accesses}.difference(written)
        others |= {k for k in read if k not in recorder.parents and k not in (*states, *frames)}
        carried = [k for k in states if k not in written and k not in frames]
        others |= {k for k in carried if recorder.root_of(states[k]) not in self._lasting}
        others |= {
            k
            for k in (*kept, *map(states.get, carried))
            if k is not None and recorder.root_of(k) not in self._lasting
        }
        seen = [tensors[k] for k in others]
        for each in self._sequences.values():
            seen += [each] if isinstance(each, Tensor) else filter(torch.is_tensor, each)
        if (
            len({storage_of(tensors[k]) for k in written}) < len(written)
            or not storages.isdisjoint(map(storage_of, seen))
            or any(tensors[k].requires_grad and tensors[k].is_leaf for k in written)
        ):
            raise Unfusable(
                "it writes into a weight, or into a tensor that it also reads or keeps elsewhere",
                "make a new tensor, and append the outputs to a list",
            )


def _unsettled_state() -> Unsettled:
    return Unsettled("its state does not settle", "keep each tensor of the state in one place")


def _unsettled_list() -> Unsettled:
    return Unsettled("its list, or a tensor there, changes or serves twice", "index a tensor")


def _stacked(
    source: Sequence[Tensor] | Tensor, places: Sequence[int], like: Tensor, steps: range
) -> Tensor:
    places = places[steps.start : steps.stop]
    if isinstance(source, Tensor):
        return source[places[0] : places[-1] + 1]
    frames = [source[k] for k in places]
    if set(map(type, frames)) != {type(like)} or set(map(_KIND, frames)) != {_KIND(like)}:
        raise Unfusable(
            "the tensors of its list differ in shape, type or requires_grad", "pad them, and mask"
        )
    return torch.stack(frames)
