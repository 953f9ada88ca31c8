"""Keeps fine-tuning from forgetting the base model's classes, or refuses data that would."""

import contextlib
import copy
import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager

import numpy as np
import torch
from torch import nn

from rondel.arrays import Flags, Floats, Integers
from rondel.data.readers.examples import Labelled
from rondel.errors import RondelError
from rondel.tasks.shared.labels import ClassCounts, Classes, Keeping, KeepingHead

_ENOUGH = 10  # examples of an old class, or half of those that the base model had
_MOST_SHIFT = 4
_SCARCE = 2 / 3  # of the examples that a class should have
_RARE = 0.02  # the share of the base model's examples that the missing classes may have had


def counts_in(data: Labelled, facts: ClassCounts) -> Integers:
    """Counts the data's examples of each of a model's classes."""
    counts, classes = np.zeros(len(facts.classes), np.int64), Classes(facts)
    for name, count in data.class_counts().items():
        if (number := classes.number(name)) >= 0:
            counts[number] += count
    return counts


def check_old_classes(base: ClassCounts, data: Labelled, outside: str | None = None) -> None:
    """Refuses data from which a softmax cannot keep the base model's classes.

    Nothing but examples of a class shows where it ends and the others begin. `outside` is the tag
    between spans, which is so common that it would make all others look rare.
    """
    counts, before = counts_in(data, base), np.array(base.counts)
    adds_class = counts.sum() < data.class_counts().total()
    needed = np.clip(before // 2, 1, _ENOUGH if adds_class else 1)
    missing = counts < needed
    if before[missing].sum() <= _RARE * before[np.array(base.classes) != outside].sum():
        return
    names = [base.classes[n] for n in np.argsort(-before, kind="stable") if missing[n]]
    raise RondelError(
        f"{data.reading.name} has {'too few examples' if counts[missing].any() else 'no example'} "
        f"of {some_classes(names)}, which the model of --from would forget; add at least "
        f"{_ENOUGH} of each, or better all of its training data"
    )


def some_classes(names: Sequence[str]) -> str:
    more = f" and {len(names) - 8:,} more" * (len(names) > 8)
    return ", ".join(repr(name[:30]) for name in names[:8]) + more


def prior_shifts(counts: Integers, before: Integers) -> Floats:
    """Returns the log of each class's count in the data over the count that it should have.

    A file that adds a class, or all but lacks one, is seldom a fair sample. So the old classes keep
    their proportions, and their average one counts as often as the new one. In other files their
    odds may change up to fourfold. A missing class gets -inf.
    """
    old = before > 0
    scale = (counts[old] / (before[old] + _ENOUGH)).max()
    if counts[~old].any():
        scale = max(scale, counts[~old].max() / before[old].mean())
    elif (counts >= np.minimum(_ENOUGH, scale * before / _MOST_SHIFT))[counts > 0].all():
        scale /= _MOST_SHIFT
    with np.errstate(divide="ignore"):
        return np.log(counts / np.maximum(counts, min(scale, 1) * before).clip(min=1))


def scarce_labels(counts: Integers, before: Integers, growth: float) -> Flags:
    """Marks the old ones of several labels that the data lacks, or that have become scarce, alone
    or together, in data that adds a label. It has `growth` times the old examples."""
    old, least = before > 0, _SCARCE * growth * before
    given = old & (counts > 0)
    scarce = (counts < least) | (counts[given].sum() < least[given].sum())
    return old & (~given | (scarce & counts[~old].any()))


def keeping_classes(
    network: nn.Module, facts: ClassCounts, data: Labelled, released: bool
) -> AbstractContextManager[None]:
    """Returns the context in which to fine-tune a network that still has the base model's weights.
    A resumed run of format 2, `released`, only leaves the missing classes out of its loss."""
    counts = counts_in(data, facts)
    before = np.array(facts.counts) - counts
    if examples := getattr(facts, "examples", 0):  # with several labels each
        shifts = np.zeros(len(counts))
        held = scarce_labels(counts, before, len(data) / max(examples - len(data), 1))
    else:
        shifts = np.where(released & (counts > 0), 0, prior_shifts(counts, before))
        held = shifts < math.log(_SCARCE)
    if not (shifts.any() or held.any()):
        return contextlib.nullcontext()
    tensors = map(torch.from_numpy, (shifts, before > 0, held & (not released)))
    return _distilling(network, Keeping(*tensors))


@contextlib.contextmanager
def _distilling(network: nn.Module, keeping: Keeping) -> Iterator[None]:
    """Runs a frozen copy of the network on each batch, and gives the heads its logits."""
    base = copy.deepcopy(network).eval()
    heads = {name: head for name, head in network.named_modules() if isinstance(head, KeepingHead)}
    for name, head in heads.items():
        head.keeping = keeping
        base.get_submodule(name).register_forward_hook(
            lambda _, __, logits, head=head: setattr(head, "base_logits", logits)
        )

    @torch.no_grad()
    def run_base(_: nn.Module, arguments: tuple[object, ...]) -> None:
        if keeping.held.any():
            base(*arguments)

    try:
        with network.register_forward_pre_hook(run_base):
            yield
    finally:
        for head in heads.values():
            head.keeping = head.base_logits = None
