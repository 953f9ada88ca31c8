"""A header's step, with one input and a dense output, beside `Stream.run` of the bare layer; and a
whole model's step from Python beside ONNX Runtime."""

import argparse
import ctypes
import functools
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from timing import race, ratio
from torch import Tensor, nn

import rondel
from rondel.runtime import Stream

STEPS = 20_000
LOOP = """
#include "net.h"
void run(const float *x, float *y, int steps) {
  static net_state state;
  net_reset(&state);
  for (int t = 0; t < steps; ++t) net_step(&state, x + t, y + t);
}
"""
# In a process of its own, so that it may be another version's. A line asks for one run.
PEER = f"""
import sys, numpy, rondel.runtime
stream = rondel.runtime.Stream.load(sys.argv[1])
x = numpy.random.default_rng(0).normal(size=({STEPS}, 1)).astype("f")
for _ in sys.stdin:
    print(len(stream.run(x)), flush=True)
"""


class Model(nn.Module):
    def __init__(self, into: nn.Module, rnn: nn.RNNBase, outputs: int) -> None:
        super().__init__()
        self.into, self.rnn, self.out = into, rnn, nn.Linear(rnn.hidden_size, outputs)

    def forward(self, x: Tensor) -> Tensor:
        return self.out(self.rnn(self.into(x))[0])


def header(cell: str, units: int, flags: argparse.Namespace, folder: Path) -> str:
    model, x = Model(nn.Identity(), getattr(nn, cell)(1, units), 1), torch.randn(STEPS, 1, 1)
    rondel.to_c(model, folder / "net.h", example=x[:9])
    (folder / "loop.c").write_text(LOOP)
    library, y = folder / f"{cell}{units}.so", torch.empty_like(x)
    compiler = [*flags.compiler.split(), "-shared", "-fPIC", "loop.c", "-o", library]
    subprocess.run(compiler, cwd=folder, check=True)
    addresses = (ctypes.c_void_p(array.data_ptr()) for array in (x, y))
    ours = functools.partial(ctypes.CDLL(str(library)).run, *addresses, STEPS)
    ours()
    torch.testing.assert_close(y, model(x), atol=1e-5, rtol=0)

    writer = f"import rondel, torch; rondel.save(torch.nn.{cell}(1, {units}), 'layer')"
    subprocess.run([flags.python, "-c", writer], cwd=folder, check=True)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen([flags.python, "-c", PEER, "layer"], cwd=folder, **pipes) as peer:

        def theirs() -> bytes:
            peer.stdin.write(b"\n")
            return peer.stdout.readline()

        times = race({"header": ours, "stream": theirs}, flags.seconds)
    ns = (f"{1e6 * statistics.median(own) / STEPS:.0f}" for own in times.values())
    return (
        f"| {cell} | {units} | {' | '.join(ns)} | {ratio(times['stream'], times['header']):.2f} |"
    )


def from_python(folder: Path, seconds: float) -> str:
    model, x = Model(nn.Linear(8, 64), nn.GRU(64, 64), 4), np.random.randn(8).astype(np.float32)
    rondel.save(model, folder / "model", example=torch.randn(5, 2, 8))
    rondel.to_onnx(folder / "model", folder / "model.onnx")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    stream = Stream.load(folder / "model")
    session = onnxruntime.InferenceSession(folder / "model.onnx", options)
    feed = {"input": x[None, None], "state0": np.zeros((1, 1, 64), np.float32)}

    def theirs() -> np.ndarray:
        y, feed["state0"] = session.run(None, feed)
        return y

    for _ in range(10):
        np.testing.assert_allclose(stream.step(x), theirs()[0, 0], atol=1e-5)
    times = race({"rondel": lambda: stream.step(x), "peer": theirs}, seconds)
    ours, peer = (1e3 * statistics.median(own) for own in times.values())
    gain = ratio(times["peer"], times["rondel"])
    return f"Linear, GRU, Linear: {ours:.1f} µs a step; ONNX Runtime {peer:.1f}: {gain:.1f}×"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--compiler", default="cc -std=c99 -O3 -march=native")
    parser.add_argument("--python", default=sys.executable, help="whose rondel runs the streams")
    parser.add_argument("--units", type=int, nargs="*", default=[8, 16, 32, 64])
    parser.add_argument("--seconds", type=float, default=1.5, help="for each figure")
    flags = parser.parse_args()
    if hasattr(os, "sched_setaffinity"):  # so that both processes get the same core
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    print("| Cell | Units | Header, ns | Stream.run | Ratio |\n" + "| --- " * 5 + "|")
    with tempfile.TemporaryDirectory() as folder:
        for cell in ("GRU", "LSTM"):
            for units in flags.units:
                print(header(cell, units, flags, Path(folder)), flush=True)
        print(from_python(Path(folder), flags.seconds))


if __name__ == "__main__":
    main()
