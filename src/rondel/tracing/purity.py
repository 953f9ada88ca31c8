"""A fused step is not called at every step, so it may do nothing but compute."""

import collections
import contextlib
import logging
import operator
import random
import types
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.modules import module as torch_module
from torch.nn.modules.batchnorm import _BatchNorm

from rondel.tracing.refusal import MixesRows, Unfusable

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_CONTAINERS = {dict, list, set, collections.deque, collections.defaultdict}
_TORCH_KEEPS = vars(nn.Module()).keys() - {"_parameters", "_buffers", "_modules"}
_DEEPEST = 2
_NOT_PLAIN = (torch.Tensor, types.ModuleType, logging.Logger)
_Container = Any  # one of those
_hooks_of = operator.attrgetter(*_HOOKS)
_global_hooks = operator.attrgetter(*(f"_global{name}" for name in _HOOKS))


class Contents:
    """What a cell's modules hold now. On leaving, it puts back what changed, and then refuses."""

    def __init__(self, cell: nn.Module, deep: bool = False) -> None:
        """A `deep` look also goes into the containers and plain objects that they hold."""
        self._cell = cell
        self._copies: list[tuple[nn.Module, _Container, _Container]] = []
        if any(_global_hooks(torch_module)):
            raise Unfusable("all modules have a hook", "remove it, as it must run at every step")
        modules = [cell]
        for module in modules:
            held = vars(module)
            if isinstance(module, _BatchNorm) and module.training:
                raise MixesRows("batch norm mixes rows in training", "use layer norm, or eval mode")
            if any(_hooks_of(module)):
                raise Unfusable(
                    f"{self._name(module) or 'it'} has a hook",
                    "remove it, or compute a weight with torch.nn.utils.parametrize",
                )
            for child in module._modules.values():
                if child is not None and child not in modules:
                    modules.append(child)
            self._copies.append((module, held, held.copy()))
            for name in held.keys() - _TORCH_KEEPS:
                if type(member := held[name]) in _CONTAINERS:
                    self._copies.append((module, member, member.copy()))
                if deep:
                    self._copies += (
                        (module, each, each.copy()) for each in _inside(member, _DEEPEST)
                    )

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: type[BaseException] | None, *rest: object) -> None:
        changed = [
            copied
            for copied in self._copies
            if (copied[1] or copied[2]) and not _same(copied[1], copied[2])
        ]
        if not changed:
            return
        name = self._changed_name(*changed[0])
        for _, now, before in changed:
            now.clear()
            (now.update if hasattr(now, "update") else now.extend)(before)
        if kind is None:
            raise Unfusable(f"it changes its own {name}", "carry that in the state, or return it")

    def _name(self, module: nn.Module) -> str:
        return next(name for name, candidate in self._cell.named_modules() if candidate is module)

    def _changed_name(self, module: nn.Module, now: _Container, before: _Container) -> str:
        if now is vars(module) or now is module._buffers or now is module._parameters:
            names = (
                key for key in {**now, **before} if now.get(key, now) is not before.get(key, before)
            )
        else:
            names = (key for key, member in vars(module).items() if member is now)
        return f"{self._name(module)}.{next(names, 'attributes')}".lstrip(".")


def _inside(item: object, depth: int) -> Iterator[_Container]:
    """The containers in a container, and those in which plain objects keep their attributes."""
    if type(item) not in _CONTAINERS and type(item) is not tuple:
        if (
            callable(item)
            or isinstance(item, _NOT_PLAIN)
            or type(getattr(item, "__dict__", None)) is not dict
        ):
            return
        yield (item := vars(item))
    assert isinstance(item, Iterable)
    for child in (item.values() if isinstance(item, dict) else item) if depth else ():
        if type(child) in _CONTAINERS:
            yield child
        yield from _inside(child, depth - 1)


def _same(now: _Container, before: _Container) -> bool:
    if len(now) != len(before):
        return False
    if isinstance(now, dict):
        return all(map(operator.is_, now.values(), before.values()))
    return now == before if isinstance(now, set) else all(map(operator.is_, now, before))


@contextlib.contextmanager
def keeping_the_seed() -> Iterator[None]:
    """Looking at a step must not use up the user's random numbers."""
    state = torch.get_rng_state()
    try:
        yield
    finally:
        torch.set_rng_state(state)


@contextlib.contextmanager
def only_torch_draws() -> Iterator[None]:
    def states() -> tuple[object, ...]:
        _, keys, *rest = np.random.get_state()
        return random.getstate(), np.asarray(keys).tobytes(), *rest

    before = states()
    yield
    if states() != before:
        raise Unfusable("it draws random numbers from Python or NumPy", "draw them from torch")
