"""The network that gives numbers for each frame, and how much each frame weighs in its loss."""

import numpy as np
import torch

from rondel.arrays import Floats32, Integers
from rondel.nn.stack import Stack
from rondel.store.scaling import Scaling
from rondel.tasks.shared.quantities import NumberHead
from rondel.tasks.shared.recordings import FrameNetwork, FrameOptions, Window
from rondel.tasks.signals.linear_filter import LinearFilter
from rondel.tracing.structure import Tree
from rondel.training.job import Loss

_SETTLING_SHARE, _MOST_SETTLING = 0.1, 256  # of a recording, and in frames
_LEAST_WEIGHT = 0.05


class SignalNetwork(FrameNetwork):
    head: NumberHead

    def __init__(self, options: FrameOptions, scaling: Scaling, labels: int) -> None:
        super().__init__(options, scaling)
        self.head = NumberHead(self.rnn.output_size, labels)
        self.baseline = LinearFilter(scaling.width, labels)

    def forward(self, window: Window, state: Tree) -> Loss:
        """A frame's targets are its labels, and then its weight."""
        outputs, state = self.of_window(window, state)
        targets, weights = window.targets[..., :-1], window.targets[..., -1:].nan_to_num()
        if self.rnn.bidirectional:  # whose states start anew at both ends of each window
            rising = torch.from_numpy(settling_weights(np.array([len(outputs)]))).to(weights)
            weights = weights * rising.minimum(rising.flip(0))[:, None, None]
        roots, terms = weights.sqrt(), int((~targets.isnan()).any(-1).sum())
        return Loss(self.head.loss(outputs * roots, targets * roots), terms, weights.numel(), state)

    def spread_memories(self, longest: int) -> None:
        """Starts gated units with memories of 1 to `longest` frames, evenly on a log scale."""
        if not isinstance(self.rnn, Stack) or self.rnn.cell.startswith("rnn"):
            return
        units = self.rnn.hidden_size
        keeping = torch.linspace(0, float(np.log(longest)), units)
        for name, bias in self.rnn.named_parameters():
            if name.startswith("bias_hh"):
                gates = bias.data.view(-1, units)
                gates[1] = keeping  # the forget gate, or a GRU's update gate
                if self.rnn.cell == "lstm":
                    gates[0] = -keeping


def settling_weights(lengths: Integers) -> Floats32:
    """Returns a weight for each frame of these recordings. The first weigh little: they rest on a
    past that the network has not seen, and their errors can be many times those of all the
    others."""
    ages = np.arange(lengths.sum()) - np.repeat(lengths.cumsum() - lengths, lengths)
    settling = np.repeat(np.minimum(_SETTLING_SHARE * lengths, _MOST_SETTLING), lengths)
    return (((ages + 1) / settling) ** 2).clip(_LEAST_WEIGHT, 1).astype(np.float32)
