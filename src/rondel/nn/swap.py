"""Swapping torch's recurrent layers for rondel's, and back.

A layer inside a model changes its class and keeps its identity, so everything that refers to it
or to its parameters (parents, optimisers, hooks, parametrisations) stays valid.
"""

import functools
import warnings
from typing import TypeVar, cast

from torch import nn

from rondel.nn.layers import GRU, LSTM, RNN
from rondel.nn.recast import OPTIONS, as_torch, check_restorable, class_of, recast
from rondel.nn.stack import Stack

Model = TypeVar("Model", bound=nn.Module)

_OURS: dict[type, type[Stack]] = {nn.RNN: RNN, nn.LSTM: LSTM, nn.GRU: GRU}


def accelerate(model: Model) -> Model:
    """Swaps every torch.nn.RNN, LSTM and GRU in `model` for rondel's, in place, and returns it.

    The parameters stay the same objects. Given a bare layer, returns its replacement. Warns of
    each recurrent module that it has to leave alone, and if it swaps nothing.
    """
    swapped = False
    for name, module in list(_modules(model)):
        theirs = next((kind for kind in _OURS if isinstance(module, kind)), None)
        if isinstance(module, nn.RNNCellBase):
            _warn(name, module, "a loop over single steps cannot be fused; use a whole layer")
        elif theirs is None or isinstance(module, Stack):
            continue
        elif getattr(module.forward, "__func__", None) is not vars(theirs)["forward"]:
            _warn(name, module, "it has its own forward")
        else:
            layer = recast(module, _accelerated(class_of(module)), copy=module is model)
            vars(layer).update(OPTIONS | vars(layer))
            model, swapped = cast(Model, layer) if module is model else model, True
    if not swapped:
        warnings.warn(
            f"rondel.accelerate swapped nothing: {type(model).__name__} has no torch.nn.RNN, "
            "LSTM or GRU that can be swapped",
            stacklevel=2,
        )
    return model


def restore(model: Model) -> Model:
    """Swaps rondel's layers in `model` back for torch's, in place, and returns it.

    Given a bare layer, returns its replacement. Raises, before it changes anything, if a layer
    computes what torch's cannot.
    """
    layers = {name: module for name, module in _modules(model) if isinstance(module, Stack)}
    for name, layer in layers.items():
        check_restorable(name, layer)
    for layer in layers.values():
        theirs = as_torch(layer, copy=layer is model)
        model = cast(Model, theirs) if layer is model else model
    return model


def _modules(model: nn.Module) -> list[tuple[str, nn.Module]]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model: expected a torch.nn.Module, got {type(model).__name__}")
    return [(repr(name) if name else "the layer", module) for name, module in model.named_modules()]


def _warn(name: str, module: nn.Module, reason: str) -> None:
    message = f"rondel.accelerate left {name} ({type(module).__name__}) alone: {reason}"
    warnings.warn(message, stacklevel=3)


@functools.cache
def _accelerated(kind: type) -> type[Stack]:
    """rondel's class for one of torch's. A subclass keeps what it defines, but for its kernels."""
    if kind in _OURS:
        return _OURS[kind]
    theirs = next(base for base in _OURS if issubclass(kind, base))
    subclasses = kind.__mro__[: kind.__mro__.index(theirs)]
    overridden = {name for base in subclasses for name in vars(base)} & {*vars(Stack), "__init__"}
    members = {name: getattr(kind, name) for name in overridden - {"__annotations__"}}
    members["__reduce_ex__"] = lambda self, protocol: (_blank, (kind,), self.__getstate__())
    members["_accelerates"] = kind
    return type(kind.__name__, (_OURS[theirs], kind), members)


def _blank(kind: type) -> Stack:
    """For pickle, which cannot find a class that was made at run time by its name."""
    return object.__new__(_accelerated(kind))
