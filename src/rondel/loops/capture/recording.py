"""Recording the torch functions that a real step calls."""

import enum
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from rondel._bytecode import unwatched
from rondel.loops.capture.calls import CONSTANT, CPU, FLOAT, TENSOR, Argument, Call, storage_of
from rondel.loops.capture.indexing import Access, is_whole, split_index
from rondel.loops.capture.numbers import Number, Numbers
from rondel.torch_private import any_autocast_enabled, remove_function_mode, without_function_modes
from rondel.tracing.functions import METADATA, OF_AUTOGRAD, STEERS_AUTOGRAD
from rondel.tracing.refusal import Unfusable, current_line, summary
from rondel.tracing.variables import dtype_for, taking_tensors

if TYPE_CHECKING:
    from rondel.loops.capture.guard import LoopGuard

Function = Callable[..., Any]
_MOST_CALLS = 5000
_CONSTANTS = (
    *(bool, str, complex, type(...), range, enum.Enum, np.generic),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)
_IN_PLACE = {
    f"__i{name}__"
    for name in (
        "add",
        "sub",
        "mul",
        "truediv",
        "div",
        "floordiv",
        "mod",
        "pow",
        "and",
        "or",
        "xor",
        "lshift",
        "rshift",
    )
} | {"__setitem__"}
_RESHAPING = (
    *("squeeze_", "unsqueeze_", "t_", "transpose_", "swapaxes_", "swapdims_", "as_strided_"),
    *("resize_", "resize_as_", "set_"),
)
_INDEXING = ("__getitem__", "__setitem__", "select", "narrow")
_OUTSIDE = "do that outside the loop"


class Read(NamedTuple):
    """Python has learnt something of a tensor that may differ between steps."""

    tensor: int
    name: str
    truth: bool | None = None  # if it only branched on it


class _Changing(Exception):
    """An argument holds a number that changes."""


def _truth(x: Tensor) -> Tensor:
    return x.detach().ne(0)


class Recorder(TorchFunctionMode):
    """Attributes:
    tensors: By their numbers.
    parents: For each tensor that a call made, the first one that this read.
    passed: The tensor that stands for each changing number in the calls.
    lines: Of each read.
    undifferentiated: The tensors that needed no gradient when it first read them.
    """

    def __init__(self, numbers: Numbers) -> None:
        super().__init__()
        self.numbers = numbers
        self.tensors: list[Tensor] = []
        self.calls: list[Call] = []
        self.floats: list[float] = []
        self.parents: dict[int, int | None] = {}
        self.accesses: list[Access] = []
        self.passed: dict[tuple[Number, torch.dtype], int] = {}
        self.reads: list[Read] = []
        self.lines: dict[Read, str] = {}
        self.changed: set[int] = set()  # the tensors from outside that it writes into
        self.undifferentiated: set[int] = set()
        self.has_functions = False
        self._known: dict[int, int] = {}  # by id
        self._frames: dict[object, int] = {}
        self._guard: LoopGuard | None = None
        self._is_on = False
        self._reads: list[int] = []  # of the call that is being described
        self._functions: list[
            tuple[Function, Sequence[Any], dict[str, Any], dict[int, object]]
        ] = []

    def start(self, guard: "LoopGuard") -> None:
        self._guard, self._is_on = guard, True
        self.__enter__()

    def stop(self) -> None:
        if self._is_on:
            remove_function_mode(self)
        self._guard, self._is_on = None, False

    def give_up(self, problem: str, remedy: str) -> None:
        if self._guard:
            self._guard.give_up(Unfusable(problem, remedy, current_line()))
            self._guard = None

    def leave_to(self, reason: Unfusable) -> None:
        """Stops at once, from code that is not watched."""
        if guard := self._guard:
            guard.give_up(reason)
            guard.stop()

    def device(self) -> torch.device:
        """A step on a GPU may also have scalars and indices on the CPU."""
        return next((x.device for x in self.tensors if not x.is_cpu), CPU)

    def known(self, x: object) -> int | None:
        return self._known.get(id(x))

    def number_of(self, x: Tensor) -> int:
        if (number := self._known.get(id(x))) is None:
            number = self._known[id(x)] = len(self.tensors)
            self.tensors.append(x)
        return number

    def _first_read(self, x: Tensor) -> int:
        number = self.number_of(x)
        if not x.requires_grad:
            self.undifferentiated.add(number)
        return number

    def root_of(self, number: int) -> int:
        """Returns the first tensor of which this is a view."""
        storage = storage_of(self.tensors[number])
        while (parent := self.parents.get(number)) is not None:
            if storage_of(self.tensors[parent]) != storage:
                break
            number = parent
        return number

    def enter(self, apply: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        """An autograd.Function is one call."""
        known = self._functions[0][3] if self._functions else {id(x): x for x in args}
        self._functions.append((apply, args, kwargs, known))
        self.has_functions = True

    def leave(self, result: object) -> None:
        apply, args, kwargs, _ = self._functions.pop()
        if result is None:
            self.give_up("an autograd.Function returns nothing", _OUTSIDE)
        elif self._guard and not self._functions:
            with without_function_modes():
                self._try(apply, args, kwargs, result)

    @unwatched
    def __torch_function__(
        self,
        function: Function,
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        try:
            result = function(*args, **kwargs)
        except Exception:
            self.give_up("it catches an error, which other values may not raise", "use torch.where")
            raise
        if self._guard:
            self._try(function, args, kwargs, result)
        return result

    def _try(
        self, function: Function, args: Sequence[Any], kwargs: dict[str, Any], result: Any
    ) -> None:
        try:
            if self._functions:
                self._note_inner(function, [*args, *kwargs.values()], result)
            elif result is not NotImplemented:
                self._record(function, args, kwargs, result)
        except Unfusable as refusal:
            self.give_up(refusal.problem, refusal.remedy)
        except RuntimeError as error:  # as for the memory of a sparse tensor
            self.give_up(f"recording it fails, with {summary(error)}", "use dense tensors")

    def _note_inner(self, function: Function, operands: Sequence[Any], result: Any) -> None:
        known = self._functions[0][3]
        for x in operands:
            if isinstance(x, tuple | list):
                self._note_inner(function, x, None)
            elif isinstance(x, Tensor) and id(x) not in known:
                self._note_read(Read(self.number_of(x), "an autograd.Function's closure"))
            elif id(x) in self.numbers.by_id:
                raise Unfusable("an autograd.Function uses a number that changes", "pass a tensor")
        known.update((id(x), x) for x in (result if isinstance(result, tuple | list) else [result]))

    def _record(
        self, function: Function, args: Sequence[Any], kwargs: dict[str, Any], result: Any
    ) -> None:
        name = getattr(function, "__name__", "")
        if name == "__get__":
            name = function.__self__.__name__  # type: ignore[attr-defined]
        if name in STEERS_AUTOGRAD or name == "__set__" or kwargs.get("out") is not None:
            raise Unfusable(f"it uses {'out=' if 'out' in kwargs else name}", _OUTSIDE)
        if any_autocast_enabled():
            raise Unfusable("it runs under autocast", "turn that off around the loop")
        if len(self.calls) > _MOST_CALLS:
            raise Unfusable(
                f"a step has more than {_MOST_CALLS:,} operations", "work on whole tensors"
            )
        results = result if isinstance(result, tuple | list) else (result,)
        floats = len(self.floats)
        try:
            if (results and isinstance(results[0], Tensor)) or name == "__setitem__":
                self.add(function, args, kwargs, results, name)
            else:
                self._note_answer(name, [*args, *kwargs.values()], result)
        except _Changing:
            del self.floats[floats:]
            if name in _INDEXING and self._index(name, args, kwargs, result):
                return
            self._with_numbers(function, list(args), dict(kwargs), results, name)

    def add(
        self,
        function: Function,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        results: Sequence[Any],
        name: str = "",
    ) -> None:
        reads = self._reads = []
        described = tuple(map(self._argument, args))
        named = tuple((key, self._argument(x)) for key, x in kwargs.items()) if kwargs else ()
        numbers, changes = [], None
        for x in results:
            if isinstance(x, Tensor) and id(x) not in self._known:
                self.parents[len(self.tensors)] = reads[0] if reads else None
            numbers.append(self.number_of(x) if isinstance(x, Tensor) else None)
        in_place = name in _IN_PLACE or name[-1:] == "_" != name[-2:-1] or kwargs.get("inplace")
        if reads and in_place and (root := self.root_of(changes := reads[0])) not in self.parents:
            if name in _RESHAPING:
                raise Unfusable(f"it reshapes in place, with {name}", "make a new tensor")
            self.changed.add(root)
        self.calls.append(
            Call(
                function,
                described,
                named,
                tuple(reads),
                tuple(numbers),
                torch.is_grad_enabled(),
                changes,
            )
        )

    def _argument(self, x: Any) -> Argument:
        kind = type(x)
        if (number := self._known.get(id(x))) is not None or isinstance(x, Tensor):
            self._reads.append(number := self._first_read(x) if number is None else number)
            return TENSOR, number
        if id(x) in self.numbers.by_id:
            raise _Changing
        if kind is int or x is None:
            return x
        if kind is float:
            self.floats.append(x)
            return FLOAT, len(self.floats) - 1
        if kind is slice:
            return slice, self._argument(x.start), self._argument(x.stop), self._argument(x.step)
        if isinstance(x, tuple | list):
            return list if isinstance(x, list) else tuple, *map(self._argument, x)
        if isinstance(x, _CONSTANTS):
            return CONSTANT, x, kind
        raise Unfusable(f"it passes torch a {kind.__name__}", "use tensors and numbers")

    def _note_answer(self, name: str, operands: Sequence[Any], answer: Any) -> None:
        """Handles a call that gives no tensor."""
        self._reads, floats = [], len(self.floats)
        for x in operands:
            self._argument(x)
        del self.floats[floats:]
        if name == "__bool__":
            self.add(_truth, operands, {}, [truth := _truth(operands[0])])
            self._note_read(Read(self.number_of(truth), name, answer))
        elif name not in METADATA or name in OF_AUTOGRAD:
            for number in self._reads:
                self._note_read(Read(number, name))

    def _note_read(self, read: Read) -> None:
        self.reads.append(read)
        self.lines[read] = current_line()

    def _index(self, name: str, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> bool:
        """Records a read or a write at a changing index, as one of a frame. Returns False if the
        index does not change."""
        if not (split := split_index(name, args, kwargs, self.numbers)):
            return False
        (axis, start, stop, rest), base = split, args[0]
        frame = Access(self._first_read(base), axis, start, stop, len(self.tensors))
        key, part = frame.key(base.shape[axis])
        is_new, whole = key not in self._frames, is_whole(rest)
        if not is_new:
            tensor = self.tensors[self._frames[key]]
        elif name != "__setitem__" and whole:
            tensor = result
        else:
            tensor = base.detach()[(slice(None),) * axis + (part,)]
        if name == "__setitem__":
            value = args[2]
            alike = isinstance(value, Tensor) and (value.shape, value.dtype) == (
                tensor.shape,
                tensor.dtype,
            )
            if is_new and whole and alike:
                self.add(Tensor.clone, [value], {}, [tensor])
                frame = frame._replace(is_replaced=True)
            else:
                self._record(Tensor.__setitem__, [tensor, rest, value], {}, None)
        elif tensor is not result:
            self._record(Tensor.__getitem__, [tensor, rest], {}, result)
        self._frames[key] = self.number_of(tensor)
        self.accesses.append(
            frame._replace(
                frame=self._frames[key],
                writes=name == "__setitem__",
                differentiated=torch.is_grad_enabled(),
            )
        )
        return True

    def _with_numbers(
        self,
        function: Function,
        args: list[Any],
        kwargs: dict[str, Any],
        results: Sequence[Any],
        name: str,
    ) -> None:
        """Records a call with a tensor for each number that changes."""
        original = list(args), dict(kwargs)
        for holder, keys in ((args, range(len(args))), (kwargs, list(kwargs))):
            for key in keys:
                if not isinstance(number := self._nested(holder[key]), Number):  # type: ignore[index]
                    continue
                dtype = dtype_for(function, *original, key, results[0])
                if dtype is None:
                    raise Unfusable(
                        f"{name} gets a number that changes with each step",
                        "write that with arithmetic or torch.where",
                    )
                if (number, dtype) not in self.passed:
                    tensor = torch.tensor(number.value, dtype=dtype, device="cpu")
                    self.passed[number, dtype] = self.number_of(tensor)
                holder[key] = self.tensors[self.passed[number, dtype]]  # type: ignore[index]
        try:
            self.add(taking_tensors(function), args, kwargs, results, name)
        except _Changing:
            raise Unfusable(f"{name} gets a number that changes with each step", _OUTSIDE) from None

    def _nested(self, x: Any) -> Any:
        """Returns a Number for a number that changes, or for lists with one."""
        if type(x) not in (list, tuple):
            return self.numbers.find(x)
        members = list(map(self._nested, x))
        is_fixed = not any(isinstance(member, Number) for member in members)
        return x if is_fixed else Number(x, lambda *each: each, members)
