"""One layer over time, forward and backward, on whichever backend suits the call."""

from rondel.engine.autograd import exporting, run, traced, transformed
from rondel.engine.backends import backend, describe, torch_serves
from rondel.engine.call import Call
from rondel.engine.entropy import cross_entropy

__all__ = [
    "Call",
    "backend",
    "cross_entropy",
    "describe",
    "exporting",
    "run",
    "torch_serves",
    "traced",
    "transformed",
]
