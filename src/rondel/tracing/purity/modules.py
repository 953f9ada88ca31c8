"""What rules out fusing a cell before any of it has run."""

from torch import nn

from rondel.torch_private import BatchNorm, children_of, has_global_hooks, has_hooks
from rondel.tracing.refusal import MixesSequences, Unfusable


def check_modules(cell: nn.Module) -> None:
    """Raises Unfusable for hooks, and for batch norm in training."""
    if has_global_hooks():
        raise Unfusable("all modules have a hook", "remove it, as it must run at every step")
    modules = [cell]
    for module in modules:
        if isinstance(module, BatchNorm) and module.training:
            raise MixesSequences(
                "batch norm mixes sequences in training", "use layer norm, or eval mode"
            )
        if has_hooks(module):
            name = next(name for name, each in cell.named_modules() if each is module)
            raise Unfusable(
                f"{name or 'it'} has a hook",
                "remove it, or compute a weight with torch.nn.utils.parametrize",
            )
        for child in children_of(module).values():
            if child is not None and child not in modules:
                modules.append(child)
