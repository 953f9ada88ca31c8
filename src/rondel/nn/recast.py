"""Changing a layer's class, and the way from rondel's layers back to torch's."""

from typing import TypeVar

from torch import nn
from torch.nn.utils import parametrize

from rondel.nn.depth import Depth

Module = TypeVar("Module", bound=nn.Module)

# The options that torch's layers lack, with the values that give torch's behaviour.
OPTIONS: dict[str, object] = {
    "skip": None,
    "merge": "concat",
    "recurrent_dropout": 0.0,
    "weight_dropout": 0.0,
    "layer_norm": False,
    "recompute": False,
    "reset_after": True,
}


_FOR_TRAINING = ("recurrent_dropout", "weight_dropout", "recompute")


def options_beyond_torch(layer: nn.Module) -> list[str]:
    """Returns the names of the options that it uses and torch's layers lack."""
    return [name for name, default in OPTIONS.items() if getattr(layer, name) != default]


def acts_as_torch(layer: nn.Module) -> bool:
    """Returns whether it computes what torch's layer would, in the mode that it is in."""
    used = options_beyond_torch(layer)
    return all(name in _FOR_TRAINING and not layer.training for name in used)


def class_of(module: nn.Module) -> type:
    """Returns its class, apart from the subclass in which torch keeps a module's
    parametrisations."""
    return type(module).__bases__[0] if parametrize.is_parametrized(module) else type(module)


def recast(module: Module, kind: type, copy: bool) -> Module:
    """Returns the module itself in another class, or a `copy` that shares all that it holds."""
    if parametrize.is_parametrized(module):
        kind = type(f"Parametrized{kind.__name__}", (kind,), dict(vars(type(module))))
    if not copy:
        module.__class__ = kind
        return module
    replacement: Module = object.__new__(kind)
    vars(replacement).update(vars(module))
    return replacement


def check_restorable(name: str, layer: nn.Module) -> None:
    used = options_beyond_torch(layer) if isinstance(layer, Depth) else []
    if lacking := [option for option in used if option != "recompute"]:
        raise ValueError(f"cannot restore {name}: torch's layers have no {', '.join(lacking)}")
    if "_accelerates" not in vars(class_of(layer)):
        raise ValueError(f"cannot restore {name}: {type(layer).__name__} is a subclass")


def as_torch(layer: Module, copy: bool) -> Module:
    """Returns the layer in torch's class, which each of rondel's names as `_accelerates`."""
    options = OPTIONS if isinstance(layer, Depth) else ()
    theirs = recast(layer, vars(class_of(layer))["_accelerates"], copy)
    for name in ("_packed", *options):
        vars(theirs).pop(name, None)
    return theirs
