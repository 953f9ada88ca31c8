"""What rules out fusing a cell before any of it has run."""

import operator

from torch import nn
from torch.nn.modules import module as torch_module
from torch.nn.modules.batchnorm import _BatchNorm

from rondel.tracing.refusal import MixesRows, Unfusable

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_hooks_of = operator.attrgetter(*_HOOKS)
_global_hooks = operator.attrgetter(*(f"_global{name}" for name in _HOOKS))


def check_modules(cell: nn.Module) -> None:
    """Raises Unfusable for hooks, and for batch norm in training."""
    if any(_global_hooks(torch_module)):
        raise Unfusable("all modules have a hook", "remove it, as it must run at every step")
    modules = [cell]
    for module in modules:
        if isinstance(module, _BatchNorm) and module.training:
            raise MixesRows("batch norm mixes rows in training", "use layer norm, or eval mode")
        if any(_hooks_of(module)):
            name = next(name for name, each in cell.named_modules() if each is module)
            raise Unfusable(
                f"{name or 'it'} has a hook",
                "remove it, or compute a weight with torch.nn.utils.parametrize",
            )
        for child in module._modules.values():
            if child is not None and child not in modules:
                modules.append(child)
