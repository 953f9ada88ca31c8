"""Running a loop's source plainly and through `rondel.steps`, and comparing all that it leaves."""

import collections
import dataclasses
import functools
import gc
import logging
import math
import random
import sys
import textwrap
import types
import warnings

import numpy as np
import torch
import torch.nn.functional as F
from compare import assert_close
from torch import Tensor, nn

import rondel
from rondel.loops.loop import observer
from rondel.torch_private import function_modes

Pair = collections.namedtuple("Pair", "h c")
_PROGRAM = """
def program(T, S, x, xs, w, b, h, m):
    try:
{}
    except (ArithmeticError, AssertionError, LookupError, RuntimeError, TypeError) as caught:
        error = repr(caught)
    return dict(locals())
"""


@dataclasses.dataclass
class Box:
    h: object
    n: int = 0


class Model(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.linear, self.gru = nn.Linear(width, width), nn.GRUCell(width, width)
        self.cell, self.lstm = nn.LSTMCell(width, width), nn.LSTM(width, width)
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(2))
        self.register_buffer("kept", None)


def leaves(value, path=""):
    """Yields the tensors and plain values in it, and each container's type, after their paths."""
    if isinstance(value, nn.Module):
        value = {k: x for k, x in vars(value).items() if k[0] != "_"} | value._buffers
    elif isinstance(value, Box | types.SimpleNamespace):
        value = vars(value)
    if isinstance(value, dict | list | tuple | collections.deque):
        yield path, type(value)
        for key, member in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(member, f"{path}/{'key' if isinstance(key, Tensor) else key}")
    elif isinstance(value, Tensor):
        yield path, value
    elif isinstance(value, random.Random):
        yield path, value.getstate()
    else:
        yield path, repr(value if isinstance(value, int | float | str | set) else type(value))


class Program:
    """Its source has T, the number of steps; S, a frame's shape; T + 3 frames as the tensor x and
    as the list xs; a matrix w; a vector b; a first state h; and m, a Model."""

    def __init__(self, source, strict=False):
        self.source = textwrap.dedent(source).strip("\n")
        code = compile(_PROGRAM.format(textwrap.indent(self.source, " " * 8)), "loop.py", "exec")
        names = {"torch": torch, "F": F, "nn": nn, "math": math, "random": random}
        names |= {"Box": Box, "Pair": Pair, "deque": collections.deque, "logging": logging}
        names |= {"Namespace": types.SimpleNamespace, "np": np, "dataclasses": dataclasses}
        self._plain = names | {"steps": lambda items: items}
        self._fused = names | {"steps": functools.partial(rondel.steps, strict=strict)}
        exec(code, self._plain)
        exec(code, self._fused)

    def check(self, steps, shape, trained="xwbhm", grad=True, device="cpu"):
        """Returns how many steps were fused, and the reports' texts."""
        expected, has_gradients = _outcome(self._plain, steps, shape, trained, grad, device, None)
        reports, before = [], (sys.gettrace(), gc.isenabled(), function_modes())
        token = observer.set(reports.append)
        try:
            found, _ = _outcome(self._fused, steps, shape, trained, grad, device, has_gradients)
        finally:
            observer.reset(token)
        assert (sys.gettrace(), gc.isenabled(), function_modes()) == before
        for ours, theirs in zip(found[0], expected[0], strict=False):
            assert ours == theirs, (ours, theirs)
        assert len(found[0]) == len(expected[0])
        assert_close(found[1], expected[1], 100 * steps * math.prod(shape))
        return sum(report.fused for report in reports), [report.text for report in reports]

    def run_fused(self, steps, shape, device):
        """Returns its variables."""
        return _run(self._fused, steps, shape, "xwbhm", True, device)[0]


def _run(names, steps, shape, trained, grad, device):
    """Returns the program's variables, and the tensors that it may have gradients for."""
    torch.manual_seed(steps)
    width = shape[-1]
    given = {"x": torch.randn(steps + 3, *shape), "w": torch.randn(width, width) / (2 * width)}
    given |= {"b": torch.rand(width) / 2, "h": torch.randn(shape)}
    given = {name: each.to(device) for name, each in given.items()}
    model = Model(width).to(device).requires_grad_("m" in trained)
    x, w, b, h = (each.requires_grad_(name in trained) for name, each in given.items())
    with torch.set_grad_enabled(grad), warnings.catch_warnings(action="ignore"):
        left = names["program"](steps, shape, x, [each * 1 for each in x], w, b, h, model)
    return left, [x for x in (*given.values(), *model.parameters()) if x.requires_grad]


def _outcome(names, steps, shape, trained, grad, device, differentiates):
    left, sources = _run(names, steps, shape, trained, grad, device)
    del left["xs"]
    found = [*leaves(dict(sorted(left.items()))), *leaves(names.get("G"), "G")]
    tensors = {path: x for path, x in found if isinstance(x, Tensor)}
    tensors = {path: x if grad else x.detach() for path, x in tensors.items()}
    facts = [(k, x) for k, x in found if k not in tensors]
    facts += [(k, x.shape, x.dtype, x.device, x.requires_grad) for k, x in tensors.items()]
    facts.append(hash(torch.get_rng_state().numpy().tobytes()))
    results = [x.flatten().to(device) for x in tensors.values() if x.requires_grad]
    if results and sources and differentiates is not False:
        flat = torch.cat(results)
        try:
            loss = flat @ torch.randn(flat.shape).to(flat)
            gradients = torch.autograd.grad(loss, sources, materialize_grads=True)
        except RuntimeError as error:  # the plain loop has no gradient either
            if differentiates or "inplace" not in str(error):
                raise
            return (facts, tensors), False
        tensors |= {f"gradient {k}": each for k, each in enumerate(gradients)}
    return (facts, tensors), True
