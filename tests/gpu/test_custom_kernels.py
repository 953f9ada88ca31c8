"""Custom cells on the Triton kernels, against their loops in float64 on the CPU."""

import copy
import math
import pickle
import re

import pytest
import torch
import torch.nn.functional as F
from compare import assert_close
from custom_cells import Step, assert_equals_the_loop, results
from operator_cases import CASES, assert_as_torch, points_of, value_and_gradients
from torch import nn
from torch.utils._pytree import tree_map
from triton_rig import (
    DEVICE,
    GPU,
    MARKS,
    EveryOperation,
    needs_gpu,
    on_meta,
    rig,
    sanitized,
    several_blocks,
    slow,
)

import rondel
from rondel.backends.triton.pieces import Division
from rondel.ir.ops import POINTWISE, Axis, Indices, Op
from rondel.ir.values import Program, make, source
from rondel.nn.custom_cells.cell_arguments import read_sequences
from rondel.nn.custom_cells.program_cell import as_program, storable_copy

pytestmark = MARKS
# These are fixtures, as a GPU runs this folder without conftest.py.
__all__ = ["on_meta", "rig", "several_blocks"]


def moved(tree, device):
    return tree_map(lambda x: x.to(device) if torch.is_tensor(x) else x, tree)


def on_the_kernels(layer):
    """As a function of the CPU's tensors, with gradients for the layer's own parameters."""

    def run(*arguments, **timing):
        weights = moved(dict(layer.named_parameters()) | dict(layer.named_buffers()), DEVICE)
        with rondel.backend("cuda"):
            found = torch.func.functional_call(layer, weights, *moved((arguments, timing), DEVICE))
        return moved(found, "cpu")

    return run


def check(cell, *arguments, reverse=False, **timing):
    layer = on_the_kernels(rondel.Recurrent(cell, reverse=reverse))
    assert_equals_the_loop(cell, *arguments, reverse=reverse, layer=layer, **timing)


def first_state(cell, rows):
    if hasattr(cell, "initial_state"):
        return cell.initial_state(rows)
    return torch.randn(rows, cell.hidden_size)


def ragged(steps, rows, width):
    """Frames with NaN for padding, and their timing."""
    x, lengths = 2 * torch.randn(steps, rows, width), torch.randint(0, steps + 1, [rows])
    lengths[:2] = torch.tensor([steps, 0])
    x[1:][torch.arange(1, steps)[:, None] >= lengths] = math.nan
    return x, {"lengths": lengths, "resets": torch.rand(steps, rows) < 0.25}


def explained(cell, x):
    with rondel.backend("cuda"):
        return rondel.Recurrent(copy.deepcopy(cell).to(DEVICE)).explain(x.to(DEVICE))


@pytest.mark.parametrize("name", rondel.cells.__all__)
def test_the_catalogue_in_one_block(name):
    cell, (x, timing) = getattr(rondel.cells, name)(5, 19), ragged(4, 5, 5)
    check(cell, x, first_state(cell, 5), reverse=len(name) % 2 == 0, **timing)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[slow] * (name not in ("MGU", "IndRNN", "MultiplicativeLSTM")))
        for name in rondel.cells.__all__
    ],
)
def test_the_catalogue_in_several_blocks(name, several_blocks):
    cell, (x, timing) = getattr(rondel.cells, name)(5, 37), ragged(3, 4, 5)
    assert int(re.search(r"(\d+) block", explained(cell, x))[1]) >= 3  # more for a matrix state
    check(cell, x, first_state(cell, 4), reverse=len(name) % 2 == 1, **timing)


@needs_gpu
@pytest.mark.parametrize("name", ["PeepholeLSTM", "MGU", "MinGRU"])
def test_wide_cells_and_many_rows(name):
    cell, (x, timing) = getattr(rondel.cells, name)(8, 300), ragged(12, 150, 8)
    check(cell, x, first_state(cell, 150), **timing)


@sanitized
def test_every_operation():
    check(EveryOperation(), torch.randn(2, 3, 18), torch.randn(3, 18), lengths=[2, 1, 2])


@slow
@sanitized
def test_every_operation_in_several_blocks(several_blocks):
    assert "2 block" in explained(EveryOperation(), torch.zeros(1, 1, 18))
    check(EveryOperation(), torch.randn(3, 3, 18), torch.randn(3, 18), lengths=[3, 1, 2])


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[slow] * (name not in POINTWISE)) for name in CASES]
)
def test_operators_at_kinks_and_far_out(name):
    layer = rondel.Recurrent(Step(lambda s, x, state: (CASES[name](*state), *state[1:])))

    def run(*state):
        return on_the_kernels(layer)(torch.zeros(1, len(state[0]), 1), state)[0][0]

    assert_as_torch(name, value_and_gradients(run, points_of(name)))


class Learned(Step):
    def initial_state(self, rows):
        return self.first.expand(rows, -1), self.first.tanh().expand(rows, -1)


def test_constants_several_inputs_and_a_learned_first_state():
    def step(s, frame, state, keys, gain):
        (x, token), (h, last) = frame, state
        looked = (keys @ h[:, :, None]).softmax(1).mT @ keys
        new = (looked[:, 0] * gain + x.sort(1)[0] + s.table(token) + last @ s.w).tanh()
        return (new.cumsum(1) @ s.out, x), (new, h)

    cell = Learned(step, w=(4, 4), out=(4, 2), first=(1, 4), table=nn.Embedding(3, 4))
    frames = torch.randn(3, 5, 4), torch.randint(3, [3, 5])
    state, constants = (torch.randn(5, 4), torch.randn(5, 4)), (torch.randn(5, 3, 4), torch.rand(4))
    check(cell, frames, state, *constants, reverse=True, **ragged(3, 5, 1)[1])


def test_a_state_whose_parts_move():
    cell = Step(lambda s, x, h: torch.cat([(h @ s.w + x).tanh(), h[:, :7]], 1), w=(10, 3))
    check(cell, torch.randn(3, 17, 3), torch.randn(17, 10))


def test_noise_is_what_the_loop_draws_on_the_cpu():
    cell = Step(
        lambda s, x, h: (F.dropout(h, 0.5) @ s.w + x + torch.randn_like(h)).tanh(), w=(6, 6)
    )
    layer, arguments = rondel.Recurrent(cell), (torch.randn(3, 2, 6), torch.randn(2, 6))
    torch.manual_seed(1)
    got = results(on_the_kernels(layer), cell, arguments)
    torch.manual_seed(1)
    with rondel.backend("reference"):
        assert_close(got, results(layer, cell, arguments), 20)


def test_a_stack_in_both_directions():
    stack = rondel.Stacked(rondel.cells.CfC, 3, 4, 2, bidirectional=True, skip="add")
    exact, frames = copy.deepcopy(stack).double(), (torch.randn(3, 2, 3), torch.rand(3, 2))
    got = results(lambda x: on_the_kernels(stack)(x, lengths=[2, 3]), stack, [frames])
    assert_close(
        got, results(lambda x: exact(x, lengths=[2, 3]), exact, [frames], torch.float64), 50
    )


def test_a_whole_layer_of_torch_in_a_cell():
    cell = Step(lambda s, x, h: s.layer(x[None], h[None])[1][0], layer=nn.GRU(2, 3))
    x, h = torch.randn(2, 2, 2), torch.randn(2, 3)
    expected = cell.layer(x, h[None])[0]
    with rondel.backend("cuda"):
        got = rondel.Recurrent(cell.to(DEVICE))(x.to(DEVICE), h.to(DEVICE))[0]
    torch.testing.assert_close(got.cpu(), expected)


def test_a_stored_program():
    cell = as_program(storable_copy(rondel.cells.LIF(3, 5)), 3)
    check(cell, 3 * torch.randn(3, 2, 3), cell.initial_state(2))


def test_second_derivatives_and_an_unused_output():
    cell = Step(lambda s, x, h: ((h, x @ s.unused), (x + h @ s.w).tanh()), w=(3, 3), unused=(3, 3))
    x, h, found = torch.randn(3, 2, 3), torch.randn(2, 3), []
    for layer in (on_the_kernels(rondel.Recurrent(cell)), rondel.Recurrent(cell)):
        y = layer(x, h)[0][0].mul_(2)
        slope, none = torch.autograd.grad(
            y.sum(), [cell.w, cell.unused], create_graph=True, allow_unused=True
        )
        found.append({"curvature": torch.autograd.grad(slope.square().sum(), cell.w)[0]})
        assert none is None
    assert_close(*found, 50)


def test_changes_are_seen_also_in_values_that_the_cell_reads():
    cell = Step(lambda s, x, h: (x + h[:, s.order] * s.gain.item()).tanh(), gain=(1,))
    cell.register_buffer("order", torch.tensor([2, 0, 1]))
    layer = on_the_kernels(rondel.Recurrent(cell))
    for _ in range(2):
        x, h = torch.randn(2, 2, 3), torch.randn(2, 3)
        torch.testing.assert_close(layer(x, h), rondel.Recurrent(cell)(x, h))
        cell.gain.data += 1
        cell.order.copy_(cell.order.roll(1))


def test_a_layer_that_has_run_can_be_pickled():
    layer, x = rondel.Recurrent(rondel.cells.MGU(2, 3)), torch.randn(2, 1, 2)
    y = on_the_kernels(layer)(x)[0]
    assert on_the_kernels(pickle.loads(pickle.dumps(layer)))(x)[0].equal(y)


@pytest.mark.parametrize("dtype", [torch.float16, *[torch.bfloat16] * GPU])
def test_autocast_rounds_the_operands_in_the_loop(dtype):
    cell, x = rondel.cells.MGU(4, 20), torch.randn(3, 2, 4)
    layer = on_the_kernels(rondel.Recurrent(cell))
    exact = results(layer, cell, [x])
    got = results(torch.autocast(DEVICE, dtype)(layer), cell, [x])
    assert_close(got, exact, 3, dtype)
    assert got["result 0"].dtype == torch.float32 and not got["result 0"].equal(exact["result 0"])


def test_all_around_the_kernels_stays_on_the_device(on_meta):
    def step(s, x, h, scale):
        ramp = torch.arange(4, device=x.device) + torch.tensor([1.0, 0, 2, 3], device=x.device)
        new = (F.dropout(h) @ s.w.tril() + x.sort(1)[0][:, [3, 0, 0, 1]] * ramp * scale.exp()).sin()
        return new.sort(1)[0] + 1, new

    layer = rondel.Recurrent(Step(step, w=(4, 4)))
    tensors = torch.zeros(3, 2, 4), torch.zeros(2, 4), torch.zeros(2, 4)
    call = layer._call(read_sequences(tensors[0], None, None, False), tensors[1], tensors[2:])
    match = layer._find(call)
    fused, leaves = match.fused, match.leaves
    x, h, scale, *leaves = (x.detach().to("meta").requires_grad_() for x in (*tensors, *leaves))
    timing = call.timing._replace(resets=torch.zeros(3, 2, dtype=torch.bool, device="meta"))
    (y,), _ = fused.for_gpu(torch.float32)(leaves, [x], [h], [scale], [], timing, None)
    assert all(g.is_meta for g in torch.autograd.grad(y.sum(), [x, h, scale, *leaves]))


def test_explain_says_what_runs(several_blocks):
    assert explained(rondel.cells.MGU(3, 20), torch.zeros(1, 1, 3)).splitlines() == [
        "cuda: fused into Triton kernels of 2 block(s) a tile, with 2 grid barrier(s) a step",
        "  before the loop, in torch: matmul",
        "  in the loop: matmul 20×20, matmul 20×20, 4 other operations",
    ]


def _many_operations(s, x, h):
    for _ in range(1001):
        h = (h + x).tanh()
    return h


@pytest.mark.parametrize(
    "cell, dtype, reason",
    [
        (
            lambda: Step(lambda s, x, h: (x + h).sort(1)[0], hidden_size=2),
            torch.float32,
            "needs sort",
        ),
        (lambda: rondel.cells.MGU(2, 2), torch.float64, "take float32 on a GPU, not torch.float64"),
        (lambda: rondel.cells.MGU(2, 3000), torch.float32, "3000 units do not fit"),
        pytest.param(
            lambda: Step(_many_operations, hidden_size=2), torch.float32, "2,000 op", marks=slow
        ),
    ],
)
def test_what_the_kernels_cannot_serve_is_refused(cell, dtype, reason):
    layer = rondel.Recurrent(cell()).to(DEVICE, dtype)
    with rondel.backend("cuda"), pytest.raises((RuntimeError, rondel.RondelError), match=reason):
        layer(torch.zeros(1, 1, 2, dtype=dtype, device=DEVICE))


@pytest.mark.parametrize("op, attrs", [(Op.COPY, ()), (Op.REPEAT, Axis(1, "1; print()", 1))])
def test_only_known_names_and_whole_numbers_reach_the_source(op, attrs):
    value = make(op, 1, [source(Op.STATE, 0, 1)], attrs)
    with pytest.raises(RuntimeError, match="cuda backend cannot serve"):
        Division(Program((1,), (), (), (), (value,)))


def test_an_index_that_repeats_without_measure_is_refused():
    value = make(Op.SCATTER, 5000, [source(Op.STATE, 0, 5000)], Indices((0,) * 5000))
    with pytest.raises(RuntimeError, match="more than 16,777,216 places"):
        Division(Program((1,), (), (), (), (value,)))
