"""Runs a trained model one step at a time, with NumPy and without torch."""

from rondel.runtime.stream import Stream

__all__ = ["Stream"]
