"""One module a task: its examples, network, loss, figures and predictions."""

import importlib

from rondel.tasks.task import Task

__all__ = ["Task", "task_class"]

_CLASSES = {"lm": "lm.LanguageModel"}


def task_class(name: str) -> type[Task]:
    module, attribute = _CLASSES[name].split(".")
    return getattr(importlib.import_module(f"rondel.tasks.{module}"), attribute)
