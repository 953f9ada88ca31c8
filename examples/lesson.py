"""Four experiments on gradients through time. docs/lesson.md walks through their pictures."""

import argparse
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor, nn

import rondel
from rondel.diagnostics import Probe

SYMBOLS, HIDDEN, ROWS = 8, 48, 32
SKIPPED = -100  # a target that cross_entropy ignores

Batch = tuple[Tensor, Tensor]  # one-hot symbols [T, N, SYMBOLS], and targets [T, N]


def recall(steps: int) -> Batch:
    """At the last step, name the first symbol. All the others are noise."""
    symbols = torch.randint(SYMBOLS // 2, SYMBOLS, (steps, ROWS))
    symbols[0] -= SYMBOLS // 2
    targets = torch.full_like(symbols, SKIPPED)
    targets[-1] = symbols[0]
    return F.one_hot(symbols, SYMBOLS).float(), targets


def echo(steps: int, delay: int) -> Batch:
    """At every step, name the symbol of `delay` steps ago."""
    symbols = torch.randint(SYMBOLS, (steps, ROWS))
    return F.one_hot(symbols, SYMBOLS).float(), F.pad(
        symbols[:-delay], (0, 0, delay, 0), value=SKIPPED
    )


def recalls(steps: int, gap: int) -> Batch:
    """`recall`, over and over in one long sequence."""
    inputs, targets = zip(*(recall(gap) for _ in range(steps // gap)), strict=True)
    return torch.cat(inputs), torch.cat(targets)


class Network(nn.Module):
    def __init__(self, cell: str, **options: object) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.rnn = getattr(rondel, cell)(SYMBOLS, HIDDEN, **options)
        self.head = nn.Linear(HIDDEN, SYMBOLS)
        if cell != "RNN":  # the second gate, forget or update, starts open
            self.rnn.bias_hh_l0.data[HIDDEN : 2 * HIDDEN] = 5
        if cell == "LSTM":  # and the input gate nearly shut, so that noise does not flood the cell
            self.rnn.bias_hh_l0.data[:HIDDEN] = -2

    def loss(self, output: Tensor, targets: Tensor) -> Tensor:
        """Summed over the targets."""
        return F.cross_entropy(self.head(output).flatten(0, 1), targets.flatten(), reduction="sum")


def train(
    network: Network,
    batch: Callable[[], Batch],
    updates: int,
    optimizer: torch.optim.Optimizer | None = None,
    clip: float = 1.0,
    window: int = 10**9,
) -> tuple[list[float], list[float]]:
    """The loss and the gradient's norm at each update. The state crosses a window's end, and its
    gradient does not."""
    optimizer = optimizer or torch.optim.Adam(network.parameters(), 0.005)
    losses, norms = [], []
    for _ in range(updates):
        (inputs, targets), state, total = batch(), None, 0.0
        for x, wanted in zip(inputs.split(window), targets.split(window), strict=True):
            output, state = network.rnn(x, rondel.detach(state))
            loss = network.loss(output, wanted) / (targets != SKIPPED).sum()
            loss.backward()
            total += loss.item()
        losses.append(total)
        norms.append(nn.utils.clip_grad_norm_(network.parameters(), clip).item())
        optimizer.step()
        optimizer.zero_grad()
    return losses, norms


def flow(network: Network, batch: Batch) -> Tensor:
    """[layers, distance]: the norm of the last loss's gradient at each earlier state."""
    probe = Probe(network.rnn, batch[0], lambda output, state: network.loss(output, batch[1]))
    return torch.from_numpy(probe.gradient_flow().norms)


def long_dependency(left: Axes, right: Axes, updates: int) -> None:
    for cell in ("RNN", "LSTM", "GRU"):
        network = Network(cell)
        norms = flow(network, recall(60))[0]
        left.semilogy(norms / norms[0], label=cell)
        right.plot(train(network, lambda: recall(60), updates)[0], label=cell)
    left.set(title="Gradient before training", xlabel="steps back", ylim=(1e-12, 10))
    right.set(title="Loss: recall after 60 steps", xlabel="update")


def exploding(left: Axes, right: Axes, updates: int) -> None:
    for label, clip in (("no clipping", torch.inf), ("clipped at 0.5", 0.5)):
        network = Network("RNN", nonlinearity="relu")
        optimizer = torch.optim.SGD(network.parameters(), 1.0)
        losses, norms = train(network, lambda: echo(60, 5), updates, optimizer, clip)
        left.semilogy(norms, label=label)
        right.plot(losses, label=label)
    left.set(title="The gradient's norm, before clipping", xlabel="update")
    right.set(title="Loss: echo after 5 steps", xlabel="update")


def deep_stack(left: Axes, right: Axes, updates: int) -> None:
    for skip in (None, "add"):
        network = Network("LSTM", num_layers=12, skip=skip)
        left.semilogy(range(1, 13), flow(network, echo(20, 3))[:, 0], "o-", label=f"skip={skip!r}")
        right.plot(train(network, lambda: echo(20, 3), updates)[0], label=f"skip={skip!r}")
    left.set(title="Gradient before training", xlabel="layer")
    right.set(title="Loss: echo after 3 steps, 12 layers", xlabel="update")


def truncation(left: Axes, right: Axes, updates: int) -> None:
    for label, window in (("window 7", 7), ("window 70", 70), ("full: 300", 300)):
        network, saved = Network("GRU"), []
        with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
            network.rnn(recalls(300, 30)[0][:window])
        left.bar(label, sum(own.nbytes for own in saved) / 1e6)
        losses, _ = train(network, lambda: recalls(300, 30), updates, window=window)
        right.plot(losses, label=label)
    left.set(title="Megabytes kept for backward")
    right.set(title="Loss: recall after 30 steps", xlabel="update")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("lesson"), help="the pictures' folder")
    parser.add_argument("--updates", type=int, default=600)
    flags = parser.parse_args()
    flags.out.mkdir(parents=True, exist_ok=True)
    for experiment in (long_dependency, exploding, deep_stack, truncation):
        figure = Figure(figsize=(9, 3), layout="constrained")
        left, right = figure.subplots(1, 2)
        experiment(left, right, flags.updates)
        right.legend()
        figure.savefig(path := flags.out / f"{experiment.__name__}.png")
        print(f"Wrote {path}")


if __name__ == "__main__":
    main()
