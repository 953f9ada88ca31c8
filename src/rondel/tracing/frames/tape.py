"""One real call of a module, lowered operator by operator as it runs.

A storage that depends on the frame or on the state has a buffer of ids. All others are constants,
and are read off the real tensors.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rondel.backends.reference.evaluate import Known
from rondel.torch_private import (
    OpOverload,
    composite_kernel,
    mutates,
    without_dispatch_modes,
)
from rondel.tracing.entries import Entry, Window
from rondel.tracing.frames.operators import LAYERS, FrameOperators
from rondel.tracing.frames.tensors import Tensors
from rondel.tracing.functions import tensors_in
from rondel.tracing.lowering.memory import Ids, dense_strides
from rondel.tracing.refusal import Unfusable
from rondel.tracing.tape import INDEX_FILLS, INDICES, RefusingMode, fill_as_put
from rondel.tracing.trial import plain_operators

_IN_A_TENSOR = "choose with torch.where, or give fixed= if it is an argument that never changes"
_KEEP_A_STATE = ("cat", "stack", "clone", "_to_copy")


class FrameTape(RefusingMode):
    """Inference mode lets it see a whole layer, which autograd would have taken apart."""

    def __init__(self, t: Tensors) -> None:
        super().__init__()
        self._t, self._memory, self._operators = t, t.memory, FrameOperators(t)
        self._buffers: dict[object, int] = {}  # by `_key`
        self._final_states: set[object] = set()
        self._held: list[Tensor] = []  # so that no storage's address is used twice

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        fast_path = torch.backends.mha.get_fastpath_enabled()
        torch.backends.mha.set_fastpath_enabled(False)
        try:
            with torch.inference_mode(), plain_operators(), self:
                yield
        except Exception as error:  # as which a refusal comes out of TorchScript
            raise self._refusal or error from None
        finally:
            torch.backends.mha.set_fastpath_enabled(fast_path)
        if self._refusal:  # which the module caught
            raise self._refusal

    def define(self, x: Tensor, ids: Ids) -> None:
        self._memory.write(self._writable_window(x, keeps=True), ids)

    def ids_of(self, x: Tensor) -> Ids:
        return self._memory.read(self._window(x))

    def varies(self, x: Tensor) -> bool:
        return (
            _key(x) in self._buffers
            and x.numel() > 0
            and not self._memory.is_shared(self._window(x))
        )

    def is_final_state(self, x: Tensor) -> bool:
        """Returns whether it is a recurrent layer's."""
        return _key(x) in self._final_states

    def __torch_dispatch__(
        self,
        operator: OpOverload,
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> object:
        with self.refusing():
            return self._run(operator, args, kwargs or {})

    def _run(self, operator: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
        name, tensors = operator.overloadpacket.__name__, tensors_in([*args, *kwargs.values()])
        if operator.namespace == "prim":  # a question about a shape or a device
            return operator(*args, **kwargs)
        if operator in INDEX_FILLS and args[0].dim():
            return fill_as_put(self._run, operator, args)
        has_rule = name in self._operators.rules and not operator.__name__.endswith(".vec")
        if not has_rule and (kernel := composite_kernel(operator)):
            with self:
                return kernel(*args, **kwargs)
        if torch.Tag.nondeterministic_seeded in operator.tags and name not in LAYERS:
            raise Unfusable(f"{name} draws random numbers in eval mode", "draw only in training")
        if not any(_key(x) in self._buffers for x in tensors):
            return operator(*args, **kwargs)
        if mutates(operator) and torch.Tag.inplace_view not in operator.tags:
            return self._in_place(operator, name, args, kwargs)
        answer = operator(*args, **kwargs)
        made = list(answer) if isinstance(answer, tuple | list) else [answer]
        self._held += tensors_in(made)
        is_view = tensors_in(made) and all(
            x is not None and _key(x) == _key(tensors[0]) for x in made
        )
        if is_view or not any(map(self.varies, tensors)):
            return answer
        if not tensors_in(made):
            if name.startswith(("sym_", "is_")) or answer is None or answer == []:
                return answer
            what = "item, or a branch on it" if name == "_local_scalar_dense" else name
            raise Unfusable(f"it reads a tensor's value with {what}", _IN_A_TENSOR)
        if torch.Tag.dynamic_output_shape in operator.tags and any(
            self.varies(x)
            for x in tensors[name == "index" :]
            if name != "index" or x.dtype == torch.bool
        ):
            raise Unfusable(f"the shape that {name} gives depends on values", _IN_A_TENSOR)
        self._note_final_states(name, tensors, made)
        entry = self._entry(operator, name, args, kwargs, made)
        if any(x is not None and x.numel() for x in made) and not self._operators.is_constant(
            entry
        ):
            self._store(entry, made)
        return answer

    def _in_place(
        self, operator: OpOverload, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> object:
        if tensors_in(list(kwargs.values())) or not name.endswith("_"):
            raise Unfusable(f"{name} writes into a tensor that it is given", "take its result")
        window = self._writable_window(args[0], keeps=True)
        entry = self._entry(operator, name, args, kwargs, args[:1])
        answer = operator(*args, **kwargs)
        if args[0].numel():
            self._memory.write(window, self._lowered(entry)[0])
        return answer

    def _note_final_states(
        self, name: str, tensors: Sequence[Tensor], made: Sequence[Tensor]
    ) -> None:
        if name in (*LAYERS, "forward"):
            self._final_states.update(map(_key, made[3 if name == "forward" else 1 :]))
        elif name in _KEEP_A_STATE and all(map(self.is_final_state, tensors)):
            self._final_states.add(_key(made[0]))

    def _entry(
        self,
        operator: OpOverload,
        name: str,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        made: Sequence[Tensor | None],
    ) -> Entry:
        def argument(item: object, indexes: bool = False) -> object:
            if isinstance(item, tuple | list):
                return [argument(each, indexes) for each in item]
            if not isinstance(item, Tensor):
                return item
            return (
                Known(item.tolist(), item.dtype)
                if indexes and not self.varies(item)
                else self._window(item)
            )

        described = tuple(argument(item, k == INDICES.get(name)) for k, item in enumerate(args))
        results = tuple(None if x is None else _geometry(x, 0) for x in made)
        return Entry(
            operator,
            described,
            {key: argument(x) for key, x in kwargs.items()},
            results,
            len(made) > 1,
        )

    def _lowered(self, entry: Entry) -> Sequence[Ids]:
        try:
            lowered = self._operators.lower(entry)
        except (TypeError, ValueError, IndexError) as error:
            raise Unfusable(
                f"{entry.name} has arguments that rondel does not know",
                "write it with other operations",
            ) from error
        if not lowered:
            kinds = {
                str(w.dtype).removeprefix("torch.") for w in (*entry.windows, *entry.results) if w
            }
            of = f" in {' and '.join(sorted(kinds))}" * (kinds != {"float32"})
            raise Unfusable(f"programs lack {entry.name}{of}", "write it with other operations")
        return lowered

    def _store(self, entry: Entry, made: Sequence[Tensor | None]) -> None:
        lowered = self._lowered(entry)
        for k, x in enumerate(made):
            if x is None or not x.numel():
                continue
            window = self._writable_window(x, keeps=False)
            if k < len(lowered):
                self._memory.write(window, lowered[k])
            else:
                lacking = f"programs lack result {k} of {entry.name}"
                self._memory.define(window, Unfusable(lacking, "write it with other operations"))

    def _window(self, x: Tensor) -> Window:
        if _key(x) in self._buffers:
            return _geometry(x, self._buffers[_key(x)])
        buffer = self._memory.new_buffer(np.ascontiguousarray(self._constant(x)).ravel())
        return Window(buffer, 0, tuple(x.shape), dense_strides(x.shape), x.dtype, False)

    def _writable_window(self, x: Tensor, keeps: bool) -> Window:
        """Gives its storage a buffer, which `keeps` the numbers that lie there."""
        if _key(x) not in self._buffers:
            size = x.untyped_storage().nbytes() // x.element_size()
            with without_dispatch_modes():
                whole = self._constant(x.as_strided([size], [1], 0)) if keeps else self._t.number(0)
            self._buffers[_key(x)] = self._memory.new_buffer(np.broadcast_to(whole, size).copy())
            self._held.append(x)
        return self._window(x)

    def _constant(self, x: Tensor) -> Ids:
        with without_dispatch_modes():
            x = x.detach().resolve_conj().resolve_neg()
            if x.is_complex():
                return self._operators.joined(self._constant(x.real), self._constant(x.imag))
            return self._memory.constant(x.float().numpy())


def _key(x: Tensor) -> object:
    """A view as another type gets a buffer of its own."""
    return x.untyped_storage().data_ptr() or id(x), x.dtype, x.is_conj(), x.is_neg()


def _geometry(x: Tensor, buffer: int) -> Window:
    return Window(buffer, int(x.storage_offset()), tuple(x.shape), x.stride(), x.dtype, False)
