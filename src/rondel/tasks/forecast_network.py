"""The forecasting network, and the windows that it reads.

It reads one target at a time, in segments, and corrects a simple forecast, its anchor. Each
window is centred and scaled by its own values, so shifting or scaling a series does the same
to its forecast.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from rondel.data.folder import Card
from rondel.data.scaling import moments
from rondel.tasks.parts import last_state, recurrent
from rondel.training.job import Loss


def _mean(x: Tensor, known: Tensor, dim: int) -> Tensor:
    """Of the known values, which are the only ones in `x` that are not 0."""
    return x.sum(dim, keepdim=True) / known.sum(dim, keepdim=True).clamp(min=1)


class Network(nn.Module):
    widths: Tensor

    def __init__(self, card: Card) -> None:
        super().__init__()
        options: Any = card.options
        self.horizon, self.dropout = options.horizon, options.dropout
        self.segment, self.period = int(card.facts["segment"]), int(card.facts["period"])
        targets, inputs = len(options.target), 1 + len(options.features or [])
        self.embedding = nn.Linear(self.segment * (1 + inputs), options.embedding)
        self.identity = nn.Embedding(targets, options.embedding)
        self.rnn = recurrent(options, options.embedding, cut=options.bptt)
        self.head = nn.Linear(self.rnn.output_size, self.horizon)
        for parameter in (self.identity.weight, *self.head.parameters()):
            nn.init.zeros_(parameter)
        # Half the width of the 80% interval, in units of the window's scale.
        self.register_buffer("widths", torch.ones(targets, self.horizon))

    def outputs(self, past: Tensor, column: Tensor) -> tuple[Tensor, Tensor]:
        """The forecast [N, horizon] and the scale [N, 1]. `past` is [N, steps, inputs], with the
        target first and NaN for missing; `column` [N] says which target it is."""
        past = F.pad(past, (0, 0, -past.shape[1] % self.segment, 0), value=torch.nan)
        known = ~past.isnan()
        mean = _mean(past.where(known, 0), known, 1)
        x = (past - mean).where(known, 0)
        scale = _mean(x.square(), known, 1).sqrt()
        x = x / scale.clamp(min=1e-12)
        level, anchor = self._anchor(x[..., 0], known[..., 0])
        own = (x[..., :1] - level[..., None]).where(known[..., :1], 0)
        steps = torch.cat([own, x[..., 1:], (~known[..., :1]).float()], -1)
        segments = steps.unflatten(1, (-1, self.segment)).flatten(2).transpose(0, 1)
        y, _ = self.rnn((self.embedding(segments) + self.identity(column)).relu())
        change = self.head(F.dropout(last_state(self.rnn, y), self.dropout, self.training))
        return mean[..., 0] + scale[..., 0] * (level + anchor + change), scale[..., 0]

    def _anchor(self, x: Tensor, known: Tensor) -> tuple[Tensor, Tensor]:
        """The level of the last period that has values, and the mean shape of a period."""
        padding = (-x.shape[1] % self.period, 0)
        x, known = (
            F.pad(own, padding).unflatten(1, (-1, self.period)) for own in (x, known.float())
        )
        levels = _mean(x, known, 2)
        # A period that is mostly missing has a level that says more about its season.
        places = torch.arange(1, x.shape[1] + 1, device=x.device)
        ranks = known.amax(2) * places + (known.mean(2) > 0.7) * x.shape[1]
        level = levels[..., 0].gather(1, ranks.argmax(1, keepdim=True))
        shape = _mean((x - levels) * known, known, 1)[:, 0]
        return level, shape[:, torch.arange(self.horizon, device=x.device) % self.period]

    def forward(self, batch: tuple[Tensor, Tensor, Tensor], state: None) -> Loss:
        """The absolute error, over the truths that are known."""
        past, column, future = batch
        if self.training:  # some windows get gaps to learn from
            gaps = (torch.rand(len(past), 1, 1) < 0.1) & (torch.rand(*past.shape[:2], 1) < 0.15)
            gaps[:, -1] &= past.shape[1] > 8
            past = past.masked_fill(gaps.to(past.device), torch.nan)
        forecast, known = self.outputs(past, column)[0], ~future.isnan()
        errors = (forecast - future.nan_to_num()).abs() * known
        return Loss(errors.sum(), int(known.sum()), past.shape[0] * past.shape[1])


class Cut(NamedTuple):
    """Windows in the data's units."""

    past: NDArray[np.float64]  # [N, lookback, inputs]
    future: NDArray[np.float64]  # [N, horizon]
    column: NDArray[np.int64]
    unit: NDArray[np.float64]  # [N, 1], in which errors are weighed

    def centre(self) -> NDArray[np.float64]:
        """A known value of each window and input. It is taken off in float64, as float32 cannot
        hold the changes of a series near 1e12."""
        return np.nan_to_num(np.fmax.reduce(self.past, 1, keepdims=True))

    def batch(self) -> tuple[Tensor, Tensor, Tensor]:
        centre = self.centre()
        past = self.past - centre
        spreads = np.nan_to_num(-np.fmin.reduce(past[..., 1:], 1, keepdims=True))
        past /= np.concatenate([self.unit[..., None], np.where(spreads > 0, spreads, 1)], -1)
        future = (self.future - centre[..., 0]) / self.unit
        return (
            torch.from_numpy(past).float(),
            torch.from_numpy(self.column),
            torch.from_numpy(future).float(),
        )


class Windows:
    """Every origin of some series, for each target. No window's past reaches its origin."""

    def __init__(
        self,
        series: list[NDArray[np.float64]],
        origins: list[range],
        options: Any,
        ahead: bool = False,
    ) -> None:
        """A window needs a known past and, unless it looks `ahead`, a known future."""
        self._past, self._ahead, self._targets = (
            options.lookback,
            options.horizon,
            len(options.target),
        )
        gap = np.full((max(self._past, self._ahead), series[0].shape[1]), np.nan)
        self._values = np.concatenate([gap, *(part for own in series for part in (own, gap))])
        self._starts = np.cumsum([len(gap), *(len(own) + len(gap) for own in series[:-1])])
        self._units = np.array([moments(own)[1] for own in series])
        places = np.concatenate(
            [
                start + np.array(own, np.int64)
                for start, own in zip(self._starts, origins, strict=True)
            ]
        )
        seen = np.pad((~np.isnan(self._values[:, : self._targets])).cumsum(0), [(1, 0), (0, 0)])
        usable = (seen[places] > seen[places - self._past]) & (
            ahead or seen[places + self._ahead] > seen[places]
        )
        rows, self.columns = usable.nonzero()
        self.places = places[rows]

    def __len__(self) -> int:
        return len(self.places)

    def series_of(self, chosen: Any) -> NDArray[np.int64]:
        return self._starts.searchsorted(self.places[chosen], "right") - 1

    def cut(self, chosen: NDArray[np.int64]) -> Cut:
        places, column = self.places[chosen, None], self.columns[chosen]
        steps = places + np.arange(-self._past, 0)
        past = np.concatenate(
            [self._values[steps, column[:, None], None], self._values[:, self._targets :][steps]],
            -1,
        )
        future = self._values[places + np.arange(self._ahead), column[:, None]]
        return Cut(past, future, column, self._units[self.series_of(chosen), column, None])
