"""What the tests of the Triton kernels share. They run on a GPU, or in Triton's interpreter."""

import contextlib
import functools
import inspect
import os
import threading
import time

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from rondel.backends.programs import gpu
from rondel.backends.triton import passes, tiling

GPU = torch.cuda.is_available()
DEVICE = "cuda" if GPU else "cpu"
EVERYTHING = GPU or bool(os.environ.get("RONDEL_TRITON_ALL"))
MARKS = [
    pytest.mark.skipif(
        not GPU and os.environ.get("TRITON_INTERPRET") != "1", reason="see `make test-triton`"
    ),
    # The interpreter's NumPy also computes the lanes that hold no unit.
    pytest.mark.filterwarnings("ignore:.* encountered in:RuntimeWarning"),
]
needs_gpu = pytest.mark.skipif(not GPU, reason="needs a GPU")
slow = pytest.mark.skipif(not EVERYTHING, reason="set RONDEL_TRITON_ALL=1")

sanitized = pytest.mark.sanitized


@contextlib.contextmanager
def without_tf32():
    """`monkeypatch` cannot put these settings back in older versions of torch."""
    rnn, conv = torch.backends.cudnn.rnn, torch.backends.cudnn.conv
    before = rnn.fp32_precision, conv.fp32_precision
    rnn.fp32_precision = conv.fp32_precision = "ieee"
    try:
        yield
    finally:
        rnn.fp32_precision, conv.fp32_precision = before


@pytest.fixture(autouse=True)
def rig(monkeypatch):
    """Exact products, and a seed."""
    torch.manual_seed(0)
    if not GPU:
        give_each_block_a_thread(monkeypatch)
    with without_tf32():
        yield


def give_each_block_a_thread(monkeypatch):
    """The interpreter runs blocks one after another, so those that meet would wait for ever."""
    from triton.runtime import interpreter

    own, start = threading.local(), interpreter.GridExecutor.__init__
    place = property(lambda _: own.place, lambda _, value: setattr(own, "place", value))
    monkeypatch.setattr(interpreter.InterpreterBuilder, "grid_idx", place, raising=False)
    barrier = interpreter.InterpreterBuilder.create_atomic_rmw

    def yielding(*arguments):
        time.sleep(0.002)  # or a waiting block would keep Python's lock from the others
        return barrier(*arguments)

    def threaded(self, fn, *rest, **named):
        start(self, fn, *rest, **named)
        if self.grid[0] == 1:
            return
        waiting = []

        def block(place, arguments):
            own.place = place
            fn(**arguments)

        @functools.wraps(fn)
        def gather(**arguments):
            waiting.append(threading.Thread(target=block, args=(own.place, arguments), daemon=True))
            if own.place == tuple(size - 1 for size in self.grid):
                for thread in waiting:
                    thread.start()
                for thread in waiting:
                    thread.join(60)
                    assert not thread.is_alive(), "a block waits for ever"

        monkeypatch.setitem(globals(), "tl", fn.__globals__["tl"])  # which the interpreter patches
        self.fn, gather.__signature__ = gather, inspect.signature(fn)

    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_atomic_rmw", yielding)
    monkeypatch.setattr(interpreter.GridExecutor, "__init__", threaded)


@pytest.fixture
def several_blocks(monkeypatch):
    """For any step of more than 16 units."""
    monkeypatch.setattr(tiling, "_ONE_BLOCK", -1)


@pytest.fixture
def on_meta(monkeypatch):
    """Lets meta tensors take a GPU's path. torch mixes them with the CPU's no more than a GPU's,
    and raises where the host would wait for their values."""

    def stand_in(program, operands, config):
        assert all(x.is_meta for kind in (*operands, [config.lengths]) for x in kind)
        frames = operands.inputs[0]
        ys = [frames.new_zeros(*frames.shape[:3], y.width) for y in program.outputs]
        return ys, [part.clone() for part in operands.state]

    for module in (passes, gpu):
        monkeypatch.setattr(module, "run_pass", stand_in)
    monkeypatch.setattr(passes, "mixed", lambda *_: contextlib.nullcontext())  # meta has none
    monkeypatch.setenv("TRITON_INTERPRET", "1")


class EveryOperation(nn.Module):
    """Its next state needs each kind of operation that a program has, and each function that
    Triton lacks."""

    hidden_size = 18

    def __init__(self):
        super().__init__()
        self.narrow, self.wide = nn.Linear(18, 1), nn.Linear(9, 18)

    def forward(self, x, h):
        square = (x + h).view(-1, 3, 6)
        mixed = (square @ square.mT).flatten(1).softmax(1)
        moved = h[:, [4, 4, 0, *range(17, 2, -1)]] * self.narrow(h)
        summed = square.amax(1).repeat_interleave(3, 1) + square.sum(2).repeat_interleave(6, 1)
        a = (self.wide(mixed) + moved + summed / 4).tanh()
        b = a.atan() + a.expm1() + F.softplus(a) + (2 + a) ** h.sin() + a.erf() * a.cos()
        b = b.lerp(a.erfc(), h.sigmoid())
        return (b / 8).minimum(a + 1) + (h.abs() + 7).sqrt().fmod(2) / 8 + (a / 4).round().relu()
