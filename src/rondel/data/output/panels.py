"""What a plot of forecasts or signals shows, in plain arrays."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from rondel.arrays import Floats
from rondel.data.time.calendar import Moments


class Forecast(NamedTuple):
    """The forecast from one origin."""

    times: Moments
    middle: Floats
    bounds: Mapping[float, tuple[Floats, Floats]]  # by level, in percent
    actual: Floats  # NaN where it is not known


class SeriesPanel(NamedTuple):
    title: str
    times: Moments
    values: Floats
    forecasts: Sequence[Forecast]
    among: int  # the series and targets that could have had a panel
    quantity: str  # the name of the values
    backtest: bool = False  # whether the values go on beside the forecasts


class ErrorPanel(NamedTuple):
    title: str
    errors: Floats  # [horizon]
    quantity: str


class TracePanel(NamedTuple):
    """One label of one recording."""

    title: str
    axis: str  # the name of the times
    times: Moments | Floats
    actual: Floats  # NaN where it is not known
    predicted: Floats
    among: int  # the recordings and labels that could have had a panel
    quantity: str = "value"


Panel = SeriesPanel | ErrorPanel | TracePanel
