"""One module a task: its examples, network, loss, figures and predictions."""

import importlib

from rondel.tasks.task import Task

__all__ = ["Task", "task_class"]

_CLASSES = {
    "lm": "lm.LanguageModel",
    "classify": "classify.Classify",
    "regress": "classify.Regress",
    "forecast": "forecast.Forecast",
    "translate": "translate.Translate",
    "caption": "caption.Caption",
    "tag words": "tag_words.TagWords",
    "tag frames": "tag_frames.TagFrames",
}


def task_class(name: str, kind: str | None) -> type[Task]:
    """`kind` is that of the data, where a task has a class for each."""
    module, attribute = (_CLASSES.get(name) or _CLASSES[f"{name} {kind}"]).split(".")
    return getattr(importlib.import_module(f"rondel.tasks.{module}"), attribute)
