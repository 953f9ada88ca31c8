"""Pieces of network that several tasks use."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rondel.engine import cross_entropy
from rondel.nn import GRU, LSTM, RNN, Stacked
from rondel.nn.stack import Stack
from rondel.tasks.own_cell import Absent

Layer = Stack | Stacked


def recurrent(options: Any, input_size: int, cut: int | None = None, **changes: Any) -> Layer:
    """The stack that the options describe. Its gradient is `cut` every so many steps."""
    settings = {
        "hidden_size": options.hidden,
        "num_layers": options.layers,
        "bidirectional": bool(options.bidirectional),
        "merge": options.merge or "concat",
        "skip": options.skip,
    } | changes
    settings["dropout"] = options.dropout if settings["num_layers"] > 1 else 0.0
    layer: Layer
    if options.own_cell:
        layer = Stacked(options.cell_class or Absent, input_size, **settings)
    else:
        layer = {"rnn": RNN, "lstm": LSTM, "gru": GRU}[options.cell](
            input_size,
            layer_norm=bool(options.layer_norm),
            recurrent_dropout=options.recurrent_dropout or 0.0,
            weight_dropout=options.weight_dropout or 0.0,
            **settings,
        )
    layer._cut = cut
    layer.register_forward_pre_hook(_lengths_to_host, with_kwargs=True)
    return layer


def _lengths_to_host(layer: Layer, given: Any, named: dict[str, Any]) -> Any:
    """On a GPU that costs a wait, and lets cuDNN run the batch."""
    if isinstance(lengths := named.get("lengths"), Tensor) and not lengths.is_cpu:
        return given, named | {"lengths": lengths.cpu()}
    return None


def last_state(layer: Layer, y: Tensor, lengths: Tensor | None = None) -> Tensor:
    """[N, output_size]: the output at each direction's last step."""
    ends = y[-1]
    if lengths is not None:
        ends = y.gather(0, (lengths - 1).clamp(min=0)[None, :, None].expand(1, -1, y.shape[-1]))[0]
    if not layer.bidirectional:
        return ends
    if layer.merge != "concat":
        return (ends + y[0]) / 2
    forwards = torch.arange(y.shape[-1], device=y.device) // layer.hidden_size % 2 == 0
    return ends.where(forwards, y[0])


def locked_dropout(x: Tensor, p: float, training: bool) -> Tensor:
    """Dropout on [T, N, D] with one mask for all steps, which is also T times cheaper to draw."""
    return x * F.dropout(x.new_ones(1, *x.shape[1:]), p) if training and p else x


class TokenHead(nn.Module):
    """From a state to a distribution over tokens. If `tied`, the embedding is its matrix."""

    def __init__(self, width: int, embedding: nn.Embedding, tied: bool, counts: list[int]) -> None:
        super().__init__()
        tokens, size = embedding.weight.shape
        self._embedding = [embedding]  # in a list, so that its weight is stored once
        self.narrow = nn.Linear(width, size, bias=False) if tied and width != size else None
        self.weight = None if tied else nn.Linear(width, tokens).weight
        # Starting at the tokens' frequencies saves the steps that would only learn those.
        frequencies = torch.tensor(counts, dtype=torch.float32) + 1
        self.bias = nn.Parameter((frequencies / frequencies.sum()).log())

    def forward(self, y: Tensor) -> Tensor:
        """The logits."""
        return F.linear(*self._operands(y), self.bias)

    def loss(self, y: Tensor, targets: Tensor, smoothing: float = 0.0) -> Tensor:
        """The summed cross-entropy of [M, width] states, never holding all their logits."""
        return cross_entropy(*self._operands(y), self.bias, targets, smoothing)

    def _operands(self, y: Tensor) -> tuple[Tensor, Tensor]:
        weight = self._embedding[0].weight if self.weight is None else self.weight
        return self.narrow(y) if self.narrow else y, weight
