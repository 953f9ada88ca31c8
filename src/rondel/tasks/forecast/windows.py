"""The windows that the network reads: a past before each origin, and a future from it on."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rondel.arrays import Floats, Integers
from rondel.store.scaling import moments
from rondel.tasks.forecast.design import ForecastOptions


class WindowBatch(NamedTuple):
    """In the data's units."""

    past: Floats  # [N, lookback, inputs], with the target first
    future: Floats  # [N, horizon]
    column: Integers  # which target it is
    unit: Floats  # [N, 1], in which errors are weighed

    def centre(self) -> Floats:
        """A known value of each window and input. It is taken off in float64, as float32 cannot
        hold the changes of a series near 1e12."""
        return np.nan_to_num(np.fmax.reduce(self.past, 1, keepdims=True))

    def tensors(self) -> tuple[Tensor, Tensor, Tensor]:
        """The past, the column and the future, as the network takes them."""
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
    """Every origin of some series, for each target. No window's past reaches its origin.

    Attributes:
        places: Each window's origin, among the steps of all series.
        columns: Each window's target.
    """

    def __init__(
        self,
        series: list[Floats],
        origins: list[range],
        options: ForecastOptions,
        ahead: bool = False,
    ) -> None:
        """A window needs a known past and, unless it looks `ahead`, a known future."""
        self._lookback, self._horizon = options.lookback, options.horizon
        self._targets = len(options.target)
        # The series lie end to end, with gaps that no window crosses.
        gap = np.full((max(self._lookback, self._horizon), series[0].shape[1]), np.nan)
        self._values = np.concatenate([gap, *(part for values in series for part in (values, gap))])
        self._starts = np.cumsum([len(gap), *(len(values) + len(gap) for values in series[:-1])])
        self._units = np.array([moments(values)[1] for values in series])

        pairs = zip(self._starts, origins, strict=True)
        places = np.concatenate([start + np.array(steps, np.int64) for start, steps in pairs])
        known = ~np.isnan(self._values[:, : self._targets])
        known_before = np.pad(known.cumsum(0), [(1, 0), (0, 0)])
        usable = known_before[places] > known_before[places - self._lookback]
        if not ahead:
            usable &= known_before[places + self._horizon] > known_before[places]
        rows, self.columns = usable.nonzero()
        self.places = places[rows]

    def __len__(self) -> int:
        return len(self.places)

    def series_of(self, chosen: Integers) -> Integers:
        return self._starts.searchsorted(self.places[chosen], "right") - 1

    def take(self, chosen: Integers) -> WindowBatch:
        places, column = self.places[chosen, None], self.columns[chosen]
        steps = places + np.arange(-self._lookback, 0)
        target = self._values[steps, column[:, None], None]
        features = self._values[:, self._targets :][steps]
        future = self._values[places + np.arange(self._horizon), column[:, None]]
        unit = self._units[self.series_of(chosen), column, None]
        return WindowBatch(np.concatenate([target, features], -1), future, column, unit)
