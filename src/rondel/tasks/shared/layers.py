"""Pieces of network that several tasks use."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rondel.backends.entropy import cross_entropy
from rondel.nn import GRU, LSTM, RNN, Stacked
from rondel.nn.depth import run_truncated
from rondel.nn.stack import Stack
from rondel.options import ResolvedOptions
from rondel.tasks.shared.custom_cell import Absent
from rondel.tracing.structure import Tree
from rondel.training.job import Tensors, on_device

Layer = Stack | Stacked
_BUILT_IN: dict[str, type[RNN | LSTM | GRU]] = {"rnn": RNN, "lstm": LSTM, "gru": GRU}


class TaskNetwork(nn.Module):
    """A network whose forward takes a batch and a state, and gives a `Loss`."""

    rnn: Layer  # the stack that the report looks into

    def placed(self, batch: Tensors) -> Tensors:
        """Returns the batch on this network's device."""
        return on_device(batch, next(self.parameters()).device)


class Committee(TaskNetwork):
    """Several networks whose answers are averaged. The report looks into the first."""

    members: nn.ModuleList

    @property
    def rnn(self) -> Layer:  # type: ignore[override]
        return self.get_submodule("members.0.rnn")  # type: ignore[return-value]


def recurrent(options: ResolvedOptions, input_size: int) -> Layer:
    """Returns the stack that the options describe."""
    sizes = input_size, options.hidden, options.layers
    dropout = options.dropout if options.layers > 1 else 0.0
    bidirectional, merge = bool(options.bidirectional), options.merge or "concat"
    if options.custom_cell:
        cell = options.cell_class or Absent
        return Stacked(
            cell,
            *sizes,
            dropout=dropout,
            bidirectional=bidirectional,
            merge=merge,
            skip=options.skip,
        )
    return _BUILT_IN[options.cell](
        *sizes,
        dropout=dropout,
        bidirectional=bidirectional,
        merge=merge,
        skip=options.skip,
        layer_norm=bool(options.layer_norm),
        recurrent_dropout=options.recurrent_dropout or 0.0,
        weight_dropout=options.weight_dropout or 0.0,
    )


def run_layer(
    layer: Layer,
    x: Tensor,
    state: Tree = None,
    lengths: Tensor | None = None,
    bptt: int | None = None,
) -> tuple[Tensor, Tree]:
    """Runs the stack. In training, the gradient is cut every `bptt` steps."""
    if lengths is not None:
        lengths = lengths.cpu()  # on a GPU that costs a wait, and lets cuDNN run the batch
    if bptt and layer.training:
        return run_truncated(layer, x, state, lengths, bptt)
    return layer(x, state, lengths=lengths)


def last_state(layer: Layer, y: Tensor, lengths: Tensor | None = None) -> Tensor:
    """Returns [N, output_size]: the output at each direction's last step."""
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
    """Applies dropout on [T, N, D] with one mask for all steps, which is also T times cheaper to
    draw."""
    return x * F.dropout(x.new_ones(1, *x.shape[1:]), p) if training and p else x


class Head(nn.Linear):
    """The last layer of a network, which knows its loss."""

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Returns the loss, summed over the batch."""
        raise NotImplementedError


class TokenHead(nn.Module):
    """Maps a state to a distribution over tokens. If `tied`, the embedding is its matrix."""

    def __init__(self, width: int, embedding: nn.Embedding, tied: bool, counts: list[int]) -> None:
        super().__init__()
        tokens, size = embedding.weight.shape
        self._embedding = [embedding]  # in a list, so that its weight is stored once
        self.narrow = nn.Linear(width, size, bias=False) if tied and width != size else None
        self.weight = None if tied else nn.Linear(width, tokens).weight
        # Starting at the tokens' frequencies saves the steps that would only learn those.
        frequencies = torch.tensor(counts, dtype=torch.float32, device="cpu") + 1
        self.bias = nn.Parameter((frequencies / frequencies.sum()).log())

    def forward(self, y: Tensor) -> Tensor:
        """Returns the logits."""
        return F.linear(*self._operands(y), self.bias)

    def loss(self, y: Tensor, targets: Tensor, smoothing: float = 0.0) -> Tensor:
        """Returns the summed cross-entropy of [M, width] states, never holding all their logits."""
        return cross_entropy(*self._operands(y), self.bias, targets, smoothing)

    def _operands(self, y: Tensor) -> tuple[Tensor, Tensor]:
        weight = self._embedding[0].weight if self.weight is None else self.weight
        return self.narrow(y) if self.narrow else y, weight
