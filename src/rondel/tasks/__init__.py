"""Each task's examples, network, loss, figures and predictions. rondel.task_list lists them."""

import pkgutil

from rondel.task_list import TASKS
from rondel.tasks.base import AnyTask

__all__ = ["AnyTask", "task_class"]


def task_class(name: str, kind: str) -> type[AnyTask]:
    """`kind` is that of the data, as a task may have a class for each."""
    entry = TASKS[name]
    return pkgutil.resolve_name(f"rondel.tasks.{entry.by_kind.get(kind, entry.home)}")
