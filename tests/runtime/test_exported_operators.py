"""Each operator of a cell in an ONNX file and in a C header, against torch by relative error."""

import functools

import numpy as np
import onnxruntime
import pytest
import torch
from custom_cells import Step
from headers import STRICT, command
from operator_cases import BINARY, TERNARY, UNARY, WIDTH, assert_as_torch, points_of

import rondel
from rondel.ir.network import Interface, Network
from rondel.nn.custom_cells.program_cell import as_program, storable_copy
from rondel.runtime.files import write_file

GROUPS = {"unary": UNARY, "binary": BINARY, "ternary": TERNARY}
MAIN = """\
#include <stdio.h>
#include "model.h"
int main(void) {
  static model_state state;
  static float x[1], y[MODEL_OUTPUTS];
  if (!fread(&state, 1, sizeof state, fopen("points", "rb"))) return 1;
  model_step(&state, x, y);
  return !fwrite(y, sizeof y, 1, fopen("answer", "wb"));
}
"""


def points_for(group):
    return torch.stack(points_of(next(iter(GROUPS[group])))).flatten(1).numpy()


@functools.cache
def network_of(group):
    """Its answer has each case's result for the points in its state."""
    cases, points = GROUPS[group], points_for(group)
    cell = Step(
        lambda s, x, state: (torch.cat([case(*state) for case in cases.values()], 1), state),
        initial_state=lambda rows: tuple(torch.zeros(rows, len(x)) for x in points),
    )
    stored = as_program(storable_copy(cell), 1)
    return Network(
        stored.stored.program,
        [weight.detach().numpy().ravel() for weight in stored.weights],
        list(np.zeros_like(points)),
        {"state": list(range(len(points)))},
        Interface(("time", "batch", 1), ("time", "batch", stored.output_size)),
    )


def assert_all_as_torch(group, answer):
    results = torch.tensor(answer).view(len(GROUPS[group]), 1, -1, WIDTH)
    for name, got in zip(GROUPS[group], results, strict=True):
        assert_as_torch(name, got)


@pytest.mark.parametrize("group", GROUPS)
def test_onnx(tmp_path, group):
    write_file(tmp_path / "file", network_of(group), "float32")
    rondel.to_onnx(tmp_path / "file", tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    given = [np.zeros((1, 1, 1), np.float32), *points_for(group)[:, None, None]]
    names = [own.name for own in session.get_inputs()]
    (y,) = session.run(["output"], dict(zip(names, given, strict=True)))
    assert_all_as_torch(group, y)


@pytest.mark.parametrize("group", GROUPS)
@pytest.mark.parametrize("flag", ["-march=native", "-DMODEL_LANES=1"])
def test_c(tmp_path, group, flag):
    write_file(tmp_path / "file", network_of(group), "float32")
    rondel.to_c(tmp_path / "file", tmp_path / "model.h")
    points_for(group).tofile(tmp_path / "points")
    (tmp_path / "main.c").write_text(MAIN)
    command(tmp_path, "cc", "-std=c99", *STRICT, "-O0", flag, "main.c", "-o", "main", "-lm")
    command(tmp_path, "./main")
    assert_all_as_torch(group, np.fromfile(tmp_path / "answer", "<f4"))
