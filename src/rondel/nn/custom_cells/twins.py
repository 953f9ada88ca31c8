"""Tracing a cell that lies on a GPU. Traces are made on the CPU, so they are made of its twin."""

import types
import weakref
from collections import OrderedDict

import torch
from torch import Tensor, nn

from rondel.tracing.example import Example
from rondel.tracing.tracer import Found, Tracer


class Twins:
    """Shallow copies of modules and containers, whose tensors are on the CPU and hold nothing."""

    def __init__(self) -> None:
        self._twins: dict[int, object] = {}  # by the id of the original
        self._tensors: dict[int, tuple[Tensor, Tensor]] = {}  # by the id of the twin, both

    def of_module(self, module: nn.Module) -> nn.Module:
        self._twins[id(module)] = twin = object.__new__(type(module))
        vars(twin).update({name: self.of(member) for name, member in vars(module).items()})
        return twin

    def of(self, item: object) -> object:
        if id(item) in self._twins:
            return self._twins[id(item)]
        if isinstance(item, nn.Module):
            return self.of_module(item)
        if isinstance(item, types.MethodType):
            return types.MethodType(item.__func__, self.of(item.__self__))
        if isinstance(item, weakref.ref) and isinstance(item(), Tensor):  # as in torch.nn.GRU
            return weakref.ref(self.of(item()))
        if isinstance(item, dict) and type(item) in (dict, OrderedDict) and item:
            return type(item)({key: self.of(member) for key, member in item.items()})
        if isinstance(item, list | tuple) and type(item) in (list, tuple):
            return type(item)(map(self.of, item))
        if not isinstance(item, Tensor) or type(item) not in (Tensor, nn.Parameter):
            return item
        twin = torch.empty_like(item, device="cpu", requires_grad=item.requires_grad)
        twin = nn.Parameter(twin, item.requires_grad) if isinstance(item, nn.Parameter) else twin
        self._twins[id(item)], self._tensors[id(twin)] = twin, (twin, item)
        return twin

    def fill(self) -> None:
        for twin, original in self._tensors.values():
            twin.detach().copy_(original.detach())

    def original(self, x: Tensor) -> Tensor:
        return self._tensors[id(x)][1] if id(x) in self._tensors else x


class TwinTracer(Tracer):
    """A replay reads no values, so weights leave the GPU only when a real step is taken."""

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return TwinTracer, ()

    def find(self, example: Example, rows: int) -> Found:
        twins = Twins()
        with torch.inference_mode(False):
            cell, constants = twins.of_module(example.cell), _Constants(example, twins)
        found = super().find(example._replace(cell=cell, constants=constants), rows)
        return found._replace(leaves=list(map(twins.original, found.leaves)))

    def _look_again(self, example: Example, rows: int, key: object) -> Found:
        assert isinstance(example.constants, _Constants)
        example.constants.twins.fill()
        return super()._look_again(example, rows, key)


class _Constants(list[object]):
    """They bring the call's twins along, as threads may share the tracer."""

    def __init__(self, example: Example, twins: Twins) -> None:
        super().__init__(map(twins.of, example.constants))
        self.twins = twins
