"""A forecast for ONNX, from raw values to bounds in the data's units."""

import torch
import torch.nn.functional as F
from torch import Tensor

from rondel.tasks.forecast import dates
from rondel.tasks.forecast.design import ForecastFacts, ForecastOptions
from rondel.tasks.forecast.forecasts import FLAT_SPREAD
from rondel.tasks.forecast.network import Forecaster
from rondel.tasks.forecast.windows import MOST_SIZE, Inputs
from rondel.tasks.shared.graph import ROWS, STEPS, Graph


def forecast_graph(network: Forecaster, options: ForecastOptions, facts: ForecastFacts) -> Graph:
    features, known = len(options.features or []), len(options.known or [])
    channels = dates.channels(facts.cycles, options.holidays)
    whole = options.lookback + options.horizon
    inputs = {
        "past": (torch.zeros(ROWS, STEPS, 1 + features), "batch time _"),
        "target": (torch.zeros(ROWS, dtype=torch.int64), "batch"),
    }
    if known:
        inputs["known"] = torch.zeros(ROWS, STEPS + 1, known), "batch known_time _"
    if channels:
        inputs["calendar"] = torch.zeros(ROWS + 1, STEPS + 2, channels), "calendars dates _"

    def compute(*tensors: Tensor) -> list[Tensor]:
        given = dict(zip(inputs, tensors, strict=True))
        past, target = _latest(given["past"], options.lookback, torch.nan), given["target"]
        ahead = calendar = past.new_zeros(past.shape[0], whole, 0)
        if known:
            ahead = _standardised(_latest(given["known"], whole, torch.nan), facts, features)
        if channels:  # of which one may serve all rows
            rows = torch.arange(past.shape[0])
            rows = rows.where(rows < given["calendar"].shape[0], 0)
            calendar = _latest(given["calendar"], whole, 0)[rows]
        # Centred first, as in `WindowBatch`, so that a high level costs no digits.
        values, present = past[..., 0], ~past[..., 0].isnan()
        highest = values.where(present, -torch.inf).amax(1, keepdim=True)
        lowest = values.where(present, torch.inf).amin(1, keepdim=True)
        unit = (highest - lowest).where(highest > lowest, 1)
        size = highest.abs() / 2 if options.group else torch.tensor(facts.scales)[target, None]
        size = (size / unit).clamp(max=float(MOST_SIZE)).where(highest > lowest, 0)
        past = torch.cat(
            [((values - highest) / unit)[..., None], _standardised(past[..., 1:], facts, 0)], -1
        )
        middle, below, above = (
            unit * own for own in network.outputs(Inputs(past, ahead, calendar, target, size))
        )
        middle = middle + highest.where(highest > -torch.inf, 0)
        flat = (
            FLAT_SPREAD * middle.abs()
            if facts.members
            else 0.1 * torch.tensor(facts.scales)[target, None]
        )
        # No narrower than a step between two float32 numbers at that level.
        below, above = (
            (network.widths[target] * own.where(highest > lowest, flat)).maximum(
                middle.abs() * 2.0**-23
            )
            for own in (below, above)
        )
        floored = torch.tensor(facts.floored)[target, None] & (lowest >= 0)
        floor = torch.where(floored, -torch.inf if options.negative else 0.0, -torch.inf)
        middle = middle.maximum(floor)
        return [middle, (middle - below).maximum(floor), middle + above]

    names = [*(options.features or []), *(options.known or [])]
    levels = {
        name: own.levels for name, own in zip(names, facts.inputs, strict=False) if own.levels
    }
    about = {"features": options.features, "targets": options.target, "known": options.known}
    defaults = {"calendar": torch.zeros(1, 1, channels)} if channels else {}
    return Graph(
        compute, inputs, ["prediction", "lower", "upper"], about | {"levels": levels}, defaults
    )


def _latest(x: Tensor, steps: int, missing: float) -> Tensor:
    return F.pad(x, (0, 0, steps, 0), value=missing)[:, -steps:]


def _standardised(x: Tensor, facts: ForecastFacts, first: int) -> Tensor:
    """`ForecastFacts.standardised`, for the columns from `first` on."""
    if not (columns := facts.inputs[first : first + x.shape[2]]):
        return x
    return (x - torch.tensor([own.mean for own in columns])) / torch.tensor(
        [own.scale for own in columns]
    )
