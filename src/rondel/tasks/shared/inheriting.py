"""Puts a base model's weights into a new network, whose new tokens and classes come last."""

from typing import Self

import torch
from torch import Tensor, nn

from rondel.tasks.shared.layers import TokenHead


class Growing(nn.Module):
    """A module that places its base model's weights itself."""

    def take_over(self, old: Self) -> None:
        raise NotImplementedError


@torch.no_grad()
def inherit_weights(new: nn.Module, old: nn.Module) -> None:
    """Copies the old network's weights. The new one then answers as its base model does, as far as
    its new tokens and classes allow."""
    if isinstance(new, Growing) and isinstance(old, type(new)):
        new.take_over(old)
        return
    if isinstance(new, TokenHead) and isinstance(old, TokenHead):
        # It starts at the tokens' frequencies, so a new one is as likely as its count says.
        new.bias.add_((old.bias - new.bias[: len(old.bias)]).mean())
    if isinstance(new, nn.Embedding | TokenHead) and new.weight is not None:
        new.weight[:] = old.get_parameter("weight").mean(0)
    for name, tensor in [*new.named_parameters(recurse=False), *new.named_buffers(recurse=False)]:
        before = getattr(old, name)
        tensor[tuple(map(slice, before.shape))] = before
    for name, part in new.named_children():
        inherit_weights(part, old.get_submodule(name))


def for_more_classes(rows: Tensor, outputs: int) -> Tensor:
    """Weights [old outputs, ...] of a softmax. A new class gets the mean, and so is never the
    answer at first. Of two classes, the first has no output: its logit is 0."""
    if len(rows) == outputs:
        return rows
    rows = torch.cat([torch.zeros_like(rows), rows]) if len(rows) == 1 else rows
    return torch.cat([rows, rows.mean(0).expand(outputs - len(rows), *rows.shape[1:])])
