"""Timing on a noisy machine: contenders take turns, and ratios are taken within a turn."""

import os
import statistics
import time
from collections.abc import Callable, Mapping

import torch


def use_cores(count: int) -> None:
    if hasattr(os, "sched_setaffinity"):  # JAX takes every core that it may use
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:count])
    torch.set_num_threads(count)


def race(
    contenders: Mapping[str, Callable[[], object]], seconds: float, pools: bool = False
) -> dict[str, list[float]]:
    """Each contender's milliseconds a call, for each of at least five turns.

    If they have thread `pools` of their own, each waits until the idle workers of the one before
    have stopped spinning, and then wakes its own with untimed calls.
    """
    repeats = {}
    for name, run in contenders.items():
        run()
        repeats[name] = max(1, int(0.01 / _time(run, 1)))
    times: dict[str, list[float]] = {name: [] for name in contenders}
    end, turns = time.perf_counter() + seconds, 0
    while turns < 5 or time.perf_counter() < end:
        for name, run in contenders.items():
            if pools:
                _settle()
                _time(run, repeats[name])
            times[name].append(1000 * _time(run, repeats[name]))
        turns += 1
    return times


def ratio(slow: list[float], fast: list[float]) -> float:
    return statistics.median(a / b for a, b in zip(slow, fast, strict=True))


def _settle() -> None:
    for _ in range(100):
        start = time.process_time()
        time.sleep(0.005)
        if time.process_time() - start < 0.001:
            return


def _time(run: Callable[[], object], repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        run()
    return (time.perf_counter() - start) / repeats
