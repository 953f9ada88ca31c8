"""How good forecasts are, and how wide their interval must be."""

from typing import NamedTuple

import numpy as np

from rondel.arrays import Floats, Integers
from rondel.tasks.forecast.design import ForecastFacts


class Scores(NamedTuple):
    mae: float
    mse: float
    scaled_mse: float
    mase: float | None  # None if no target ever changed in training


class Errors:
    """Sums over batches of one method's errors, for each target."""

    def __init__(self, targets: int) -> None:
        self._absolute, self._squared, self._counts = np.zeros((3, targets))

    def add(self, errors: Floats, column: Integers) -> None:
        """Absolute errors [N, horizon], NaN where the truth is missing, and each row's target."""
        np.add.at(self._absolute, column, np.nansum(errors, 1))
        np.add.at(self._squared, column, np.nansum(errors**2, 1))
        np.add.at(self._counts, column, (~np.isnan(errors)).sum(1))

    @property
    def count(self) -> float:
        return float(self._counts.sum())

    def scores(self, facts: ForecastFacts) -> Scores:
        naive = np.array(facts.naive_errors)
        varied = (naive > 0) & (self._counts > 0)  # a constant column has no error to scale by
        mase = None
        if varied.any():
            mase = float(
                (self._absolute[varied] / naive[varied]).sum() / self._counts[varied].sum()
            )
        return Scores(
            mae=float(self._absolute.sum()) / self.count,
            mse=float(self._squared.sum()) / self.count,
            scaled_mse=float((self._squared / np.square(facts.scales)).sum()) / self.count,
            mase=mase,
        )


class Backtest(NamedTuple):
    network: Scores
    naive: Scores
    season: int  # that the naive forecast repeats
    coverage: float  # the share of truths inside the interval
    origins: int

    def verdict(self, where: str) -> str:
        ours, naive = self.network.mae, self.naive.mae
        outcome = "loses to" if ours > naive else "beats" if ours < naive else "ties with"
        advice = " Repeating the last season forecasts better." if ours > naive else ""
        return (
            f"On {where} the network {outcome} seasonal naive (season {self.season}): "
            f"MAE {ours:.4g} against {naive:.4g}.{advice}"
        )


def interval_widths(errors: Floats) -> Floats:
    """For each step ahead, a bound on 80% of these errors [origins, horizon].

    A few origins say little about one step, so the bound's growth is fitted as a + b √step and its
    size is set over all steps together.
    """
    known = ~np.isnan(errors)
    if not known.any():
        return np.ones(errors.shape[1])
    roots = np.sqrt(np.arange(1, errors.shape[1] + 1))
    at, values = np.broadcast_to(roots, errors.shape)[known], errors[known]
    slope = max(np.mean((at - at.mean()) * values) / max(at.var(), 1e-9), 0)
    shape = np.maximum(values.mean() + slope * (roots - at.mean()), 0.2 * values.mean() + 1e-12)
    return shape * np.quantile((errors / shape)[known], min(0.8 * (1 + 1 / len(errors)), 0.95))
