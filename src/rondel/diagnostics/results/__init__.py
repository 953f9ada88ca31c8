"""How good a model is on some data, and where it errs."""

import warnings
from collections.abc import Callable
from typing import cast

from rondel.data.readers import Data
from rondel.diagnostics.results import examples, over_time, words, writing
from rondel.diagnostics.results.parts import Results
from rondel.errors import RondelError, RondelWarning
from rondel.tasks import AnyTask
from rondel.tasks.classify.classes import Classify
from rondel.tasks.classify.label_sets import ClassifySets
from rondel.tasks.classify.numbers import Regress
from rondel.tasks.forecast.task import Forecast
from rondel.tasks.lm.task import LanguageModel
from rondel.tasks.seq2seq.base import Seq2Seq
from rondel.tasks.signals.task import RegressFrames
from rondel.tasks.tag.frames import TagFrames
from rondel.tasks.tag.words import TagWords

_BY_TASK: dict[type, Callable[..., Results]] = {
    LanguageModel: writing.language_results,
    Seq2Seq: writing.output_results,
    Classify: examples.class_results,
    ClassifySets: examples.set_results,
    Regress: examples.number_results,
    TagWords: words.word_results,
    TagFrames: over_time.frame_results,
    RegressFrames: over_time.signal_results,
    Forecast: over_time.forecast_results,
}


def results_of(task: AnyTask, data: Data) -> tuple[Results, list[str]]:
    """Returns the results, and what scoring warned of. Data that cannot be scored can still be
    looked into."""
    make = next(
        (function for kind, function in _BY_TASK.items() if isinstance(task, kind)), _metrics_only
    )
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", RondelWarning)
        try:
            results = make(task, data)
        except RondelError as error:
            results = Results(str(error))
    first: dict[str, Warning] = {}
    for message in (cast(Warning, record.message) for record in caught):
        # Later passes over a few examples repeat a warning, with a smaller count at its end.
        if str(message) != results.metrics.get("verdict"):
            first.setdefault(str(message).rstrip("0123456789,"), message)
    for message in first.values():
        warnings.warn(message, stacklevel=2)
    return results, [
        str(warning) for warning in first.values() if isinstance(warning, RondelWarning)
    ]


def _metrics_only(task: AnyTask, data: Data) -> Results:
    return Results("all of it", task.evaluate(data))
