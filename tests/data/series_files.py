"""What the tests of series share: files to read, and readings as a model makes them."""

from pathlib import Path

import numpy as np

from rondel.data.readers import read
from rondel.data.readers.series import read_future
from rondel.data.reading import Known
from rondel.options import Options

INPUTS = Path(__file__).parents[1] / "inputs"


def series(source, **options):
    return read("forecast", source, Options.checked("forecast", options))


def values(data):
    (own,) = data.series.values()
    return own.values[:, 0]


def notes(data):
    return "\n".join(data.reading.notes)


def _model_of(data):
    options = Options.checked("forecast", data.reading.choices).but(of_model=True)
    return options, Known(calendar=data.calendar, categories=data.categories)


def for_model(source, data):
    """As a model that was trained on `data` reads it."""
    options, known = _model_of(data)
    return read("forecast", source, options, False, known)


def future(source, data):
    return read_future(source, *_model_of(data))


def following(data, count=2):
    """The times of the first series' next steps, as `predict` writes them."""
    first = next(iter(data.series.values()))
    times = data.dated(first.last(len(data.targets)) + np.arange(count))
    return [str(time).removesuffix(" 00:00:00") for time in times]
