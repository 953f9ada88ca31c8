"""The baseline: each label as a weighted sum of the inputs so far, by ridge regression."""

import itertools

import numpy as np
import torch
from torch import Tensor, nn

from rondel.arrays import Floats, Integers
from rondel.tasks.shared.batches import Ragged
from rondel.tasks.splitting.frame_split import MANY

_TERMS = 600  # for the single frames of all inputs
_MOST_FRAMES, _REACH = 512, 8192
_FITTED = 30_000  # frames
_RIDGES = (1e-7, 1e-4, 1e-2, 1.0)
_DECAYS = 4.0 ** np.arange(1, 7)  # time constants, in frames
_CHUNK = 2048


class LinearFilter(nn.Module):
    """A linear baseline. Its taps are the latest frames one by one, then means over stretches that
    double in length. Before a recording's start each input is at its mean. What many recordings
    share at their start, such as warming up from cold, is a sum of decays."""

    weight: Tensor  # [decays + taps × inputs, labels]
    bias: Tensor

    def __init__(self, inputs: int, labels: int) -> None:
        super().__init__()
        self._inputs, self._edges = inputs, _edges(inputs)
        terms = len(_DECAYS) + (len(self._edges) - 1) * inputs
        self.register_buffer("weight", torch.zeros(terms, labels))
        self.register_buffer("bias", torch.zeros(labels))

    def fit(self, frames: Ragged, targets: Floats) -> None:
        """Fits the filter. `targets` are [frames, labels], with NaN for missing."""
        history, present = _History(frames, self._edges), ~np.isnan(targets)
        alike: dict[bytes, list[int]] = {}  # labels that are missing in the same frames
        for label, known in enumerate(present.T):
            alike.setdefault(known.tobytes(), []).append(label)
        for labels in alike.values():
            steps = np.flatnonzero(present[:, labels[0]])
            steps = np.sort(np.random.default_rng(0).permutation(steps)[:_FITTED])
            x, y = history.terms(steps), targets[steps][:, labels]
            x[:, : len(_DECAYS)] *= len(frames) >= MANY
            x_mean, y_mean = x.mean(0), y.mean(0)
            weight = _best_weights(x - x_mean, y - y_mean, self._inputs)
            self.weight[:, labels] = torch.from_numpy(weight).float()
            self.bias[labels] = torch.from_numpy(y_mean - x_mean @ weight).float()

    def forward(self, frames: Ragged, steps: Integers) -> Tensor:
        """Returns [steps, labels], at these places among all the frames."""
        weight, bias = self.weight.cpu().double(), self.bias.cpu().double()
        used = np.flatnonzero(weight[len(_DECAYS) :].any(1).numpy())
        taps = int(used.max(initial=0)) // self._inputs + 1
        history = _History(frames, self._edges[: taps + 1])
        weight = weight[: len(_DECAYS) + taps * self._inputs]
        chunks = np.array_split(steps, len(steps) // _CHUNK + 1)
        return torch.cat(
            [torch.from_numpy(history.terms(chunk)) @ weight + bias for chunk in chunks]
        )


def _edges(inputs: int) -> Integers:
    """Returns the taps' edges. A tap is the mean over the lags from one edge up to the next. Stored
    weights rest on them."""
    edges = list(range(min(max(_TERMS // inputs, 1), _MOST_FRAMES) + 1))
    while edges[-1] < _REACH and len(edges) * inputs <= 2 * _TERMS:
        edges.append(2 * edges[-1])
    return np.array(edges)


class _History:
    def __init__(self, frames: Ragged, edges: Integers) -> None:
        self._edges, self._starts = edges, np.repeat(frames.starts, frames.lengths)
        self._sums = np.zeros(frames.values.shape)  # of all frames before each
        np.cumsum(frames.values[:-1], 0, np.float64, self._sums[1:])

    def terms(self, steps: Integers) -> Floats:
        """Returns [steps, decays + taps × inputs]."""
        sums = self._sums[np.maximum(steps[:, None] + 1 - self._edges, self._starts[steps, None])]
        means = (sums[:, :-1] - sums[:, 1:]) / np.diff(self._edges)[:, None]
        decays = np.exp((self._starts[steps] - steps)[:, None] / _DECAYS)
        return np.concatenate([decays, means.reshape(len(steps), -1)], 1)


def _best_weights(x: Floats, y: Floats, inputs: int) -> Floats:
    """Fits with the length and the ridge that do best on the last fifth, when fitted to the
    rest."""
    cut, terms = len(x) * 4 // 5, x.shape[1]
    early, late = (
        (x[part].T @ x[part], x[part].T @ y[part]) for part in (slice(cut), slice(cut, None))
    )

    def solved(gram: Floats, moments: Floats, size: int, ridge: float) -> Floats:
        solution = np.zeros_like(moments)
        damped = gram[:size, :size] + ridge * len(x) * np.eye(size)
        solution[:size] = np.linalg.solve(damped, moments[:size])
        return solution

    def late_error(choice: tuple[int, float]) -> float:
        weight = solved(*early, *choice)
        return float((weight * (late[0] @ weight - 2 * late[1])).sum())

    sizes = sorted({min(len(_DECAYS) + inputs * 2**k, terms) for k in range(11)})
    size, ridge = min(itertools.product(sizes, _RIDGES), key=late_error)
    return solved(early[0] + late[0], early[1] + late[1], size, ridge)
