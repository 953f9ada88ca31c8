"""Recording a step as the list of torch's operators that it ran."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from rondel._bytecode import unwatched
from rondel.backends.reference.evaluate import Known
from rondel.torch_private import (
    CPP_FUNCTION,
    DispatchMode,
    OpOverload,
    mutates,
    without_dispatch_modes,
    without_function_modes,
)
from rondel.tracing.entries import CustomFunction, Entry, Window
from rondel.tracing.example import Example
from rondel.tracing.functions import CheckedRecording, changes_in_place, tensors_in
from rondel.tracing.purity.guard import Guard
from rondel.tracing.refusal import MixesSequences, Unfusable, current_line
from rondel.tracing.structure import StepResult
from rondel.tracing.trial import keeping_the_seed
from rondel.tracing.watch import run_backward, seed_for

aten = torch.ops.aten

_KNOWN_LIBRARIES = ("aten", "prims", "prim", "rondel")
# The place of the indices among an operator's arguments.
INDICES = {
    "index": 1,
    "index_put": 1,
    "index_put_": 1,
    "index_select": 2,
    "gather": 2,
    "index_copy": 2,
}
INDEX_FILLS = {
    aten.index_fill.int_Scalar: aten.index_put.default,
    aten.index_fill_.int_Scalar: aten.index_put_.default,
}
_ORDINARY = (Tensor, torch.nn.Parameter)


def fill_as_put(
    run: Callable[[OpOverload, tuple[Any, ...], dict[str, Any]], object],
    operator: OpOverload,
    args: tuple[Any, ...],
) -> object:
    """Runs index_fill as index_put. `x[:, indices] = 0` is either, by the version of torch."""
    x, axis, indices, number = args
    value = run(aten.scalar_tensor.default, (number,), {"dtype": x.dtype, "device": x.device})
    return run(INDEX_FILLS[operator], (x, [*[None] * (axis % x.dim()), indices], value), {})


class RefusingMode(DispatchMode):
    """Remembers its first refusal, as the code that it watches may swallow or replace that."""

    _refusal: Unfusable | None = None

    @contextlib.contextmanager
    def refusing(self) -> Iterator[None]:
        """Gives a refusal its line, and remembers it."""
        try:
            yield
        except Unfusable as refusal:
            self._refusal = self._refusal or refusal.at(current_line())
            raise self._refusal from None


class Tape(RefusingMode):
    """Runs a step on a made-up batch, and refuses before anything of the user's is changed.

    Attributes:
        watchable: Whether all that decides the entries shows in the calls of torch's functions.
            It does not if the step reads a weight's values, or runs TorchScript.
    """

    def __init__(
        self, example: Example, batch: int, lines: bool, guard: Guard | None = None
    ) -> None:
        super().__init__()
        self.batch, self.watchable = batch, True
        self.entries: list[Entry | CustomFunction] = []
        self.lines: dict[int, str] = {}  # by an entry's id
        self.results: list[Window] = []
        self.leaves: list[Tensor] = []
        self.leaf_windows: list[Window] = []
        self._wants_lines, self._in_backward = lines, False
        self._tensors: list[Tensor] = []  # which also keeps their ids taken
        self._buffers: dict[int, tuple[int, int]] = {}  # by id: its number, and its first offset
        self._read_only: set[int] = set()  # such as the buffers that the step was given
        self._varying: set[int] = set()  # those that hold more than weights
        self._tracked: set[int] = set()  # by id: what gets a gradient, though it has no grad_fn
        self._functions: dict[BackwardCFunction, tuple[CustomFunction, list[Tensor]]] = {}

        arguments = example.tensors(batch)
        self.arguments = [self._new_buffer(tensor, True) for tensor in arguments]
        self._read_only.update(window.buffer for window in self.arguments)
        self.recording = CheckedRecording(arguments, self, guard)
        with self:
            try:
                self.result = self.recording.run(example)
            except Exception as error:  # as which a refusal comes out of TorchScript
                raise self._refusal or error from None
            for function, (entry, results) in self._functions.items():
                if not entry.seeds:  # no torch function made its results, so no watch finds it
                    self.watchable = False
                    seeds = {x.output_nr: seed_for(x) for x in results}
                    self.record_backward(
                        function, seeds, functools.partial(run_backward, guard=guard)
                    )
        if self._refusal:  # which the step caught
            raise self._refusal
        watched = set(map(id, self.recording.leaves))
        self.watchable &= watched.issuperset(map(id, self.leaves))

    @property
    def signature(self) -> tuple[object, ...]:
        """A value that is equal for tapes that give the same program."""
        calls = self.recording.tokens
        entries = repr(self.entries)  # as NaN != NaN
        return entries, self.arguments, self.leaf_windows, self.results, self.watchable, calls

    @unwatched
    def __torch_dispatch__(
        self,
        operator: OpOverload,
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> object:
        with without_function_modes(), self.refusing():
            return self._record(operator, args, kwargs or {})

    def may_change(self, x: Tensor) -> bool:
        return id(x) in self._buffers and self._buffers[id(x)][0] not in self._read_only

    def varies(self, x: Tensor) -> bool:
        """Returns whether a tensor depends on more than weights."""
        return self._buffers.get(id(x), (None,))[0] in self._varying

    def finish(self, result: StepResult) -> None:
        self.results = [self._window(x) for x in result.outputs + result.state]

    def assume(self, truths: Tensor) -> None:
        """Goes on as if they all held, which the program then checks."""
        with without_dispatch_modes():
            self._append(Entry(aten.all.default, (self._window(truths),), {}, (), False))

    def note_values_read(self, name: str, tensors: Sequence[Tensor]) -> None:
        if any(self._window(x).buffer in self._varying for x in tensors):
            raise Unfusable(
                f"it reads a tensor's values with {name}, as a branch on them does",
                "choose with torch.where, and keep numbers in tensors",
            )
        self.watchable &= not tensors

    def _record(
        self, operator: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> object:
        self.watchable &= self.recording.running or operator is aten.detach.default
        name, tensors = operator.overloadpacket.__name__, tensors_in([*args, *kwargs.values()])
        if operator is aten.lift_fresh.default:
            return self._literal(args[0])
        if operator in INDEX_FILLS and args[0].dim():
            return fill_as_put(self._record, operator, args)
        entry_args = tuple(
            self._argument(arg, i == INDICES.get(name)) for i, arg in enumerate(args)
        )
        entry_kwargs = {key: self._argument(arg, False) for key, arg in kwargs.items()}
        in_place = mutates(operator) and torch.Tag.inplace_view not in operator.tags
        if in_place:
            self._check_mutation(name, args, kwargs)
        self._check_operator(operator, name, args, kwargs)

        if name == "_linalg_check_errors":  # which the made-up values may well fail
            self._check_errors_of(self._window(tensors[0]))
            return None
        draws = torch.Tag.nondeterministic_seeded in operator.tags
        with keeping_the_seed() if draws else contextlib.nullcontext():
            answer = operator(*args, **kwargs)
        several = isinstance(answer, tuple | list)
        made = list(answer) if several else [answer]
        if not tensors_in(made):
            self._check_other_answer(name, tensors, answer)
        elif in_place or not self._are_views(made, tensors):
            varying = draws or any(map(self.varies, tensors))
            if in_place:
                results = self._written(args[0], varying)
            else:
                results = self._new_results(name, made, tensors, varying)
            self._append(Entry(operator, entry_args, entry_kwargs, results, several))
        return answer

    def _check_other_answer(self, name: str, tensors: Sequence[Tensor], answer: object) -> None:
        """Handles an operator that returns no tensor, and so checks, prints or reads values."""
        if name in ("_assert_async", "_print"):
            raise Unfusable(f"it calls {name}", "do that outside the cell")
        if tensors and not isinstance(answer, tuple | list | None):
            self.note_values_read("item" if name == "_local_scalar_dense" else name, tensors)

    def _written(self, x: Tensor, varying: bool) -> tuple[Window | None, ...]:
        """Returns the results of an operator that wrote into `x`."""
        if varying:
            self._varying.add(self._buffers[id(x)][0])
        return (self._geometry(x),)

    def _new_results(
        self, name: str, made: Sequence[Tensor | None], tensors: Sequence[Tensor], varying: bool
    ) -> tuple[Window | None, ...]:
        """Gives each tensor that an operator made a buffer."""
        results = tuple(x if x is None else self._new_buffer(x, varying) for x in made)
        if not tensors or made[0] is None:
            return results
        source = tensors[0]
        if name == "clone" and source.requires_grad and (source.is_conj() or source.is_neg()):
            self._tracked.add(id(made[0]))  # torch copies such a view below autograd
        if _share_memory(made[0], source):
            # A view as another type got a buffer of its own, which a write would not reach.
            self._read_only.update(self._buffers[id(x)][0] for x in (made[0], source))
        return results

    def _append(self, entry: Entry | CustomFunction) -> None:
        self.entries.append(entry)
        if self._wants_lines:
            self.lines[id(entry)] = current_line()

    def _check_errors_of(self, info: Window) -> None:
        """Makes the operator that gave this status raise by itself, wherever it comes to run."""
        for entry in reversed(self.entries):
            if isinstance(entry, Entry) and any(
                w and w.buffer == info.buffer for w in entry.results
            ):
                entry.kwargs["check_errors"] = True
                return

    def _literal(self, x: Tensor) -> Tensor:
        known = Known(x.tolist(), x.dtype)
        self._append(
            Entry(aten.lift_fresh.default, (known,), {}, (self._new_buffer(x, False),), False)
        )
        if not x.untyped_storage().resizable():  # its memory is a NumPy array's
            self._read_only.add(self._buffers[id(x)][0])
        return x

    def _check_operator(
        self, operator: OpOverload, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        if operator.namespace not in _KNOWN_LIBRARIES:
            problem = f"it calls {operator.name()}, which is not known to be free of side effects"
            raise Unfusable(problem, "do that outside the cell")
        if "batch_norm" in name and any(arg is True for arg in args):
            raise MixesSequences(
                "batch norm mixes sequences in training, and instance norm is built on it",
                "use layer norm, group norm, or eval mode",
            )
        if kwargs.get("generator") is not None:
            raise Unfusable(f"{name} has a generator of its own", "use torch's default one")
        if torch.Tag.dynamic_output_shape in operator.tags and name != "one_hot":
            masks = [x for x in tensors_in(args[1:]) if x.dtype == torch.bool]
            if deciding := masks if name == "index" else tensors_in(args):
                self.note_values_read("a mask as an index" if name == "index" else name, deciding)

    def _check_mutation(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if (
            tensors_in(list(kwargs.values()))
            or not name.endswith("_")
            or not isinstance(args[0], Tensor)
        ):
            raise Unfusable(f"{name} writes into a tensor that it is given", "take its result")
        if self._window(args[0]).buffer in self._read_only:
            raise changes_in_place(name)

    def _argument(self, item: object, indexes: bool) -> object:
        if isinstance(item, tuple | list):
            return [self._argument(element, indexes) for element in item]
        if not isinstance(item, Tensor):
            return item
        window = self._window(item)
        if indexes and not item.is_floating_point() and window.buffer not in self._varying:
            self.watchable &= window.buffer in self._literals()
            return Known(item.tolist(), item.dtype)
        return window

    def _literals(self) -> set[int]:
        """Returns the buffers that are computed from the step's own numbers alone."""
        literals: set[int] = set()
        for entry in self.entries:
            if isinstance(entry, Entry):
                made = {window.buffer for window in entry.results if window}
                is_literal = all(window.buffer in literals for window in entry.windows)
                literals = literals | made if is_literal else literals - made
        return literals

    def _are_views(self, made: Sequence[Tensor], tensors: Sequence[Tensor]) -> bool:
        if not tensors or not all(x is not None and _share_memory(x, tensors[0]) for x in made):
            return False
        kinds = {(x.dtype, x.is_conj(), x.is_neg()) for x in (made[0], tensors[0])}
        if len(kinds) > 1:
            return False
        self._tensors += made
        self._buffers |= dict.fromkeys(map(id, made), self._buffers[id(tensors[0])])
        return True

    def _new_buffer(self, x: Tensor, varying: bool) -> Window:
        if type(x) not in _ORDINARY or x.layout != torch.strided or not x.is_cpu:
            kind = f"{type(x).__name__} of {x.dtype} ({x.layout}, on {x.device})"
            raise Unfusable(f"it uses a {kind}", "use dense tensors on the CPU")
        buffer = len(self._tensors)
        self._tensors.append(x)
        self._buffers[id(x)] = buffer, int(x.storage_offset())
        if varying:
            self._varying.add(buffer)
        return self._geometry(x)

    def _geometry(self, x: Tensor, tracked: bool | None = None) -> Window:
        buffer, start = self._buffers[id(x)]
        if tracked is None:
            # Not by requires_grad, which a view that was made under no_grad has too.
            tracked = torch.is_grad_enabled() and (x.grad_fn is not None or id(x) in self._tracked)
        return Window(
            buffer, int(x.storage_offset()) - start, tuple(x.shape), x.stride(), x.dtype, tracked
        )

    def _window(self, x: Tensor) -> Window:
        if id(x) not in self._buffers:
            self._adopt(x)
        function = x.grad_fn
        if (
            type(function).__name__ == CPP_FUNCTION
            and self._buffers[id(x)][0] not in self._read_only
        ):
            raise Unfusable(
                "it runs optimised TorchScript or an extension, whose gradient cannot be traced",
                "call plain Python there",
            )
        if (
            isinstance(function, BackwardCFunction)
            and not (self._in_backward or function in self._functions)
            and not any(x is leaf for leaf in self.leaves)  # whose history lies before the step
        ):
            self._record_function(function)
        return self._geometry(x)

    def _adopt(self, x: Tensor) -> None:
        """Takes in a tensor that no operator made: a leaf, or another name for memory that one did
        make."""
        for tensor in self._tensors:
            if self._buffers[id(tensor)][0] not in self._read_only and _share_memory(tensor, x):
                self._are_views([x], [tensor])
                return
        window = self._new_buffer(x, False)
        if x.is_leaf and x.requires_grad and _overlaps(window):
            raise Unfusable("it uses a parameter whose elements share memory", "clone that first")
        self.leaves.append(x)
        if x.requires_grad:
            self._tracked.add(id(x))
        self.leaf_windows.append(self._geometry(x, x.requires_grad))
        self._read_only.add(self.leaf_windows[-1].buffer)

    def _record_function(self, function: BackwardCFunction) -> None:
        results = list(
            {x.output_nr: x for x in self._tensors if id(x.grad_fn) == id(function)}.values()
        )
        entry = CustomFunction(
            type(function).__name__.removesuffix("Backward"), [], [], [], [], [], []
        )
        self._functions[function] = entry, results
        for node, output in function.next_functions:
            if node is not None:
                entry.inputs.append(
                    self._window(self._tensor_of(node, output))._replace(tracked=True)
                )
        for x in results:
            entry.computed.append(self._geometry(x, False))
            entry.results.append(self._new_buffer(x, entry.computed[-1].buffer in self._varying))
        self._append(entry)

    def _tensor_of(self, node: torch.autograd.graph.Node, output: int) -> Tensor:
        if hasattr(node, "variable"):
            return node.variable
        for x in self._tensors:
            if x.grad_fn is node and x.output_nr == output:
                return x
        raise Unfusable("an autograd.Function ignores one of its inputs", "leave that input out")

    def record_backward(
        self,
        function: BackwardCFunction,
        seeds: dict[int, Tensor],
        run: Callable[[BackwardCFunction, dict[int, Tensor]], object],
    ) -> None:
        windows = {k: self._new_buffer(seed, True) for k, seed in seeds.items()}
        forward, self.entries, self._in_backward = self.entries, [], True
        gradients = run(function, seeds)
        if function in self._functions:  # or else nothing reads its results
            entry, results = self._functions[function]
            entry.seeds.extend(windows[x.output_nr] for x in results)
            each = zip(
                gradients if isinstance(gradients, tuple) else [gradients],
                function.needs_input_grad,
                strict=False,
            )
            entry.gradients.extend(
                self._window(g) if isinstance(g, Tensor) else None for g, need in each if need
            )
            entry.backward.extend(entry for entry in self.entries if isinstance(entry, Entry))
        self.entries, self._in_backward = forward, False


def _overlaps(window: Window) -> bool:
    span = 1
    for stride, size in sorted(zip(window.strides, window.shape, strict=True)):
        if size > 1 and stride < span:
            return True
        span += stride * (size - 1)
    return False


def _share_memory(a: Tensor, b: Tensor) -> bool:
    return a.untyped_storage() is b.untyped_storage()
