"""Numeric features as a network reads them: standardised, with missing values marked."""

import decimal
import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from rondel.arrays import Floats, Floats32
from rondel.errors import FormatError, RondelError

LIMIT = 20.0  # standard deviations, past which a value says no more
_TWO_DIGITS = decimal.Context(2, decimal.ROUND_DOWN)


@dataclass
class Scaling:
    features: list[str]
    means: list[float]
    scales: list[float]
    gappy: list[int]  # features with missing values in training, which each get a marker channel
    optional: list[int]  # features that stand for one word of a column, and are not scaled

    def __post_init__(self) -> None:
        if not self.features:
            raise FormatError("it has no features")

    @classmethod
    def fit(cls, values: Floats, features: list[str], categorical: Sequence[str]) -> "Scaling":
        means, scales = feature_moments(values)
        prefixes = tuple(f"{column}=" for column in categorical)
        optional = [
            i for i, name in enumerate(features) if "=" in name and name.startswith(prefixes)
        ]
        means[optional], scales[optional] = 0, 1
        return cls(
            features,
            means.tolist(),
            scales.tolist(),
            np.flatnonzero(np.isnan(values).any(0)).tolist(),
            optional,
        )

    @property
    def width(self) -> int:
        return len(self.features) + len(self.gappy)

    def apply(self, values: Floats, features: Sequence[str] | None = None) -> Floats32:
        """Scales [..., features] to [..., width]. A missing value becomes the mean."""
        if features is not None and _folded(features) != _folded(self.features):
            raise RondelError(
                f"the model reads {listed(self.features)}, and the data has {listed(features)}"
            )
        present = np.isfinite(values)
        scaled = np.where(present, (values - self.means) / self.scales, 0).clip(-LIMIT, LIMIT)
        return np.concatenate([scaled, ~present[..., self.gappy]], -1, dtype=np.float32)

    def check(self) -> None:
        """Checks a stored scaling."""
        if not len(self.features) == len(self.means) == len(self.scales):
            raise FormatError("its features and scales differ in number")
        if not np.isfinite([self.means, self.scales]).all() or min(self.scales) <= 0:
            raise FormatError("its means and scales are out of range")
        if not {*self.gappy, *self.optional} <= {*range(len(self.features))}:
            raise FormatError("it marks features that it does not have")


def _folded(names: Sequence[str]) -> list[str]:
    return [name.casefold() for name in names]


def listed(features: Sequence[str]) -> str:
    return f"{len(features)} features ({', '.join(features[:8])})"


def moments(values: Floats | Floats32) -> tuple[Floats, Floats]:
    """Returns each column's mean and standard deviation. An empty or constant column has a scale of
    1."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        means, scales = np.nan_to_num(np.nanmean(values, 0)), np.nanstd(values, 0)
    # The mean of many equal values may miss them by more than the rounding of one.
    varies = np.fmax.reduce(values, initial=-np.inf) > np.fmin.reduce(values, initial=np.inf)
    return means, np.where(varies & (scales > 1e-14 * np.abs(means)), scales, 1.0)


def feature_moments(values: Floats) -> tuple[Floats, Floats]:
    """Returns `moments` that are fit to store. A column with one value, in one row or in all, would
    have that as its mean: it keeps two digits, and is measured by their size."""
    means, scales = moments(values)
    highest = np.fmax.reduce(values, initial=-np.inf)
    for column in np.flatnonzero(highest == np.fmin.reduce(values, initial=np.inf)):
        means[column] = float(_TWO_DIGITS.create_decimal(str(highest[column])))
        if means[column] != highest[column]:
            scales[column] = abs(means[column])
    return means, scales


def needs_float64(means: ArrayLike, scales: ArrayLike) -> bool:
    """Tells whether float32 would lose some column: by its range, or by rounding it by more than
    a thousandth of its standard deviation."""
    means, scales = np.abs(means, dtype=float), np.asarray(scales, float)
    if (np.maximum(means, scales) > 1e30).any() or (scales < 1e-30).any():
        return True
    rounding = np.where(scales == 1, abs(means - means.astype(np.float32)), means * 2.0**-24)
    return bool((rounding > 1e-3 * scales).any())  # a scale of 1 marks a constant column


def label_moments(
    mean: float | list[float], scale: float | list[float], count: int
) -> tuple[Floats, Floats]:
    """Returns the stored means and scales of `count` numeric labels, checked."""
    means, scales = np.atleast_1d(np.array(mean, float)), np.atleast_1d(np.array(scale, float))
    if not means.shape == scales.shape == (count,):
        raise FormatError("its labels and their scales differ in number")
    if not np.isfinite([means, scales]).all() or scales.min() <= 0:
        raise FormatError("its labels' means and scales are out of range")
    return means, scales
