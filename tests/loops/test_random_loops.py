"""Seeded random loops on the CPU kernels."""

import os

import pytest
from random_loops import check_random_loop

COUNT = int(os.environ.get("RONDEL_PROGRAMS", 25))


@pytest.mark.parametrize("seed", range(3 * COUNT))
def test_random_loops(seed, monkeypatch):
    check_random_loop(seed, monkeypatch)
