"""`explain`: the recurrent layers and the loops of one call, their time, and what is fused."""

import contextlib
import inspect
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin

from rondel._bytecode import unwatched
from rondel.loops.loop import Report, observer
from rondel.loops.marking import Function
from rondel.loops.reach import reached
from rondel.nn.custom_cells.recurrent import Recurrent
from rondel.nn.custom_cells.stacked import Stacked
from rondel.nn.stack import Stack
from rondel.torch_private import function_mode_enabled, module_name
from rondel.tracing.refusal import current_line

_LAYERS = (nn.RNNBase, Recurrent, Stacked)
_NOTHING = (
    "It has no recurrent layer and no loop over time that rondel finds. Write a `while` loop or a "
    "comprehension as a `for` statement, and put rondel.steps around one that has no source."
)
_NOT_YET = "It is not accelerated yet: this is how it would run after rondel.accelerate."
_LEAST_SHARE = 0.01  # of a loop in Python that is listed


class _Entry(NamedTuple):
    seconds: float
    text: str
    is_fused: bool


class _Entries:
    """Collects the entries. Its methods are the layers' hooks, which a loop's guard must not
    see."""

    def __init__(self) -> None:
        self.by_title: dict[str, _Entry] = {}
        self.names: dict[nn.Module, str] = {}
        self.explains = True  # whether the layers say what they run on, which takes time
        self.owners: set[int] = set()  # of the fused loops
        self._start = 0.0

    def add(self, title: str, seconds: float, text: str, is_fused: bool = True) -> None:
        old = self.by_title.get(title, _Entry(0, text, is_fused))
        self.by_title[title] = _Entry(old.seconds + seconds, text or old.text, is_fused)

    def add_loop(self, report: Report) -> None:
        steps = (
            f"{report.fused} of {report.steps} steps fused"
            if report.fused
            else f"{report.steps} steps"
        )
        if report.fused:
            self.owners.add(report.owner)
        self.add(
            f"loop at {report.site}", report.seconds, f"{steps}\n{report.text}", report.fused > 0
        )

    @unwatched
    def before(self, layer: nn.Module, args: Any) -> None:
        self._start = time.perf_counter()

    @unwatched
    def after(self, layer: nn.Module, args: Any, kwargs: Any, result: object) -> None:
        if function_mode_enabled():
            return
        seconds, text = time.perf_counter() - self._start, ""
        if self.explains and isinstance(layer, Stack | Recurrent | Stacked):
            known = inspect.signature(layer.explain).parameters
            text = "\n" + layer.explain(
                *args, **{key: x for key, x in kwargs.items() if key in known}
            )
        elif self.explains:
            text = "\ntorch's own layer; rondel.accelerate(model) swaps it"
        self.add(f"{self.names[layer]} ({module_name(layer)}) at {current_line()}", seconds, text)


def explain(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> str:
    """Lists each recurrent layer and each loop of a call, with its line and its share of the time.

    It says what `accelerate` fuses of a loop, or why it cannot and what would help, also before
    you have called `accelerate`. The model is called twice; the modules' attributes and buffers and
    torch's seed are put back.

    Args:
        model: A module or a function.
        *args: The positional arguments of the call.
        **kwargs: Its keyword arguments.

    Example:
        ```python
        print(rondel.explain(rondel.GRU(8, 32), torch.randn(100, 4, 8)))
        ```
    """
    modules = reached([model, *args, *kwargs.values()]).modules
    entries, call = _Entries(), Function(lambda *_: model(*args, **kwargs))
    with contextlib.ExitStack() as stack:
        stack.callback(observer.reset, observer.set(entries.add_loop))
        children = {id(child) for module in modules for child in module.children()}
        roots = [module for module in modules if id(module) not in children]
        names = {layer: name for root in roots for name, layer in _layers(root, "")}
        for layer, name in names.items():
            entries.names[layer] = name or "the layer"
            stack.enter_context(layer.register_forward_pre_hook(entries.before))
            stack.enter_context(layer.register_forward_hook(entries.after, with_kwargs=True))
        for entries.explains in (True, False):  # the first call compiles
            entries.by_title = {
                title: entry._replace(seconds=0) for title, entry in entries.by_title.items()
            }
            with torch.random.fork_rng([]), _putting_back(modules):
                start = time.perf_counter()
                call(model, *args, *kwargs.values())
                seconds = time.perf_counter() - start
    lines = [f"The call takes {1000 * seconds:.3g} ms."]
    for title, entry in entries.by_title.items():
        if entry.is_fused or entry.seconds >= _LEAST_SHARE * seconds:
            steps, _, text = entry.text.partition("\n")
            lines += [
                ", ".join(
                    filter(None, [f"{title}: {entry.seconds / seconds:.0%} of the time", steps])
                )
            ]
            lines += [f"  {line}" for line in text.splitlines()]
    if id(call) in entries.owners:
        lines.append(_NOT_YET)
    return "\n".join(lines if lines[1:] else [*lines, _NOTHING])


def _layers(module: nn.Module, name: str) -> Iterator[tuple[str, nn.Module]]:
    if isinstance(module, _LAYERS):
        yield name, module
        return
    for key, child in module.named_children():
        yield from _layers(child, f"{name}.{key}".removeprefix("."))


@contextlib.contextmanager
def _putting_back(modules: list[nn.Module]) -> Iterator[None]:
    """A lazy module stays as its first call makes it."""
    modules = [m for m in modules if not isinstance(m, LazyModuleMixin)]
    holders: list[Any] = [x for m in modules for x in (vars(m), *vars(m).values())]
    copies = [(x, x.copy()) for x in holders if type(x) in (dict, OrderedDict, list)]
    buffers = [(x, x.clone()) for m in modules for x in m.buffers(False) if not x.is_meta]
    try:
        yield
    finally:
        for holder, copy in copies:
            holder.clear()
            (holder.extend if type(holder) is list else holder.update)(copy)
        with torch.no_grad():
            for x, old in buffers:
                if not x.equal(old):
                    x.copy_(old)
