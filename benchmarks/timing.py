"""Timing on a noisy machine: contenders take turns, and ratios are taken within a turn."""

import statistics
import time
from collections.abc import Callable, Mapping


def race(contenders: Mapping[str, Callable[[], object]], seconds: float) -> dict[str, list[float]]:
    """Each contender's milliseconds a call, for each of at least five turns."""
    repeats = {}
    for name, run in contenders.items():
        run()
        repeats[name] = max(1, int(0.01 / _time(run, 1)))
    times: dict[str, list[float]] = {name: [] for name in contenders}
    end, turns = time.perf_counter() + seconds, 0
    while turns < 5 or time.perf_counter() < end:
        for name, run in contenders.items():
            times[name].append(1000 * _time(run, repeats[name]))
        turns += 1
    return times


def ratio(slow: list[float], fast: list[float]) -> float:
    return statistics.median(a / b for a, b in zip(slow, fast, strict=True))


def _time(run: Callable[[], object], repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        run()
    return (time.perf_counter() - start) / repeats
