"""The Triton kernels against the float64 reference: on a GPU, or else in Triton's interpreter."""

import copy
import random

import pytest
import torch
from compare import assert_close, doubled, random_state, results
from torch.nn.utils.rnn import pack_padded_sequence
from triton_rig import DEVICE, GPU, MARKS, needs_gpu, rig, sanitized, several_blocks, slow

import rondel

DTYPES = [torch.float32, torch.float16, torch.bfloat16] if GPU else [torch.float32]
CELLS = [
    ("RNN", {}),
    ("RNN", {"nonlinearity": "relu"}),
    ("LSTM", {}),
    ("GRU", {}),
    ("GRU", {"reset_after": False}),
    ("LSTM", {"proj_size": 3}),
    ("LSTM", {"proj_size": 3, "layer_norm": True}),
    ("LSTM", {"layer_norm": True}),
    ("GRU", {"layer_norm": True}),
    ("RNN", {"layer_norm": True}),
]
pytestmark = MARKS
__all__ = ["rig", "several_blocks"]  # fixtures, as a GPU runs this folder without conftest.py


def compare(layer, steps, rows, form, dtype=torch.float32):
    layer = layer.to(DEVICE, dtype)
    x = torch.randn(steps, rows, layer.input_size).to(DEVICE, dtype)
    state = [part.to(DEVICE, dtype) for part in random_state(layer, rows)]
    lengths = torch.randint(int(form == "packed"), steps + 1, [rows])
    resets = (torch.rand(steps, rows) < 0.2).to(DEVICE)
    if form == "ragged":
        x[torch.arange(steps)[:, None] >= lengths] = torch.nan

    def call(layer, x, hx):
        torch.manual_seed(1)
        if form == "packed":
            return layer(pack_padded_sequence(x, lengths, enforce_sorted=False), hx)
        return layer(
            x, hx, **{"lengths": lengths.to(DEVICE), "resets": resets} if form == "ragged" else {}
        )

    with rondel.backend("reference"):
        # Dropout masks repeat only within one dtype.
        exact = copy.deepcopy(layer).float() if layer.recurrent_dropout else doubled(layer)
        expected = results(exact, x, state, call)
    with rondel.backend("cuda"):
        got, again = (results(layer, x, state, call) if GPU or not i else None for i in range(2))
    terms = (
        steps * rows * (layer.hidden_size + layer.input_size) if dtype == torch.float32 else steps
    )
    assert_close(got, expected, terms, dtype)
    assert again is None or all(torch.equal(got[name], again[name]) for name in got)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("form", ["whole", "ragged", "packed"])
@pytest.mark.parametrize("cell, options", CELLS, ids=str)
def test_one_block(cell, options, form, dtype):
    draw = random.Random(f"{cell}{options}{form}").choice
    options = options | {"bidirectional": form != "whole", "bias": draw([True, True, False])}
    options |= {"recurrent_dropout": draw([0, 0.3]), "recompute": draw([False, True])}
    compare(
        getattr(rondel, cell)(5, draw([7, 16, 19]), **options), 4, draw([1, 3, 17]), form, dtype
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "cell, options",
    [pytest.param(*case, marks=[slow] * (k not in (2, 4, 6))) for k, case in enumerate(CELLS)],
    ids=str,
)
def test_blocks_that_share_the_units(cell, options, dtype, several_blocks):
    layer = getattr(rondel, cell)(5, 37, bidirectional=True, recurrent_dropout=0.3, **options)
    with rondel.backend("cuda"):
        assert "3 block" in layer.to(DEVICE).explain(torch.zeros(1, 5, device=DEVICE))
    compare(layer, 3, 18 if not options else 3, "ragged", dtype)


@sanitized
def test_a_stack_with_skips_and_merges():
    compare(rondel.GRU(3, 6, 2, bidirectional=True, merge="sum", skip="concat"), 3, 2, "ragged")


@slow
@sanitized
def test_a_tile_that_is_not_full_in_several_blocks(several_blocks):
    compare(rondel.LSTM(5, 37, bidirectional=True), 3, 18, "ragged", DTYPES[-1])


@pytest.mark.parametrize("steps, rows", [(0, 2), (2, 0)])
def test_no_steps_or_no_rows(steps, rows):
    compare(rondel.LSTM(3, 4), steps, rows, "whole")


def test_what_does_not_fit_is_refused_with_the_reason():
    with rondel.backend("cuda"), pytest.raises(RuntimeError, match="4096 units do not fit"):
        rondel.GRU(1, 4096, device=DEVICE)(torch.zeros(1, 1, device=DEVICE))


@needs_gpu
@pytest.mark.parametrize("hidden", [64, 200, 512])
@pytest.mark.parametrize("cell", ["LSTM", "GRU"])
def test_wide_layers(cell, hidden):
    compare(getattr(rondel, cell)(hidden, hidden), 20, 70, "ragged", torch.bfloat16)


@needs_gpu
@pytest.mark.parametrize("steps, rows, hidden", [(70_000, 2, 16), (2100, 1024, 256)])
def test_long_sequences_and_offsets_past_32_bits(steps, rows, hidden):
    """After a reset, the last steps are a sequence of their own."""
    layer = rondel.LSTM(4, hidden, device="cuda")
    x = torch.randn(steps, rows, 4, device="cuda", requires_grad=True)
    resets = (torch.arange(steps, device="cuda") == steps - 9)[:, None].expand(-1, rows)
    with rondel.backend("cuda"):
        y = layer(x, resets=resets)[0][-9:]
    with rondel.backend("reference"):
        expected = layer(x[-9:])[0]
    found = [{"y": own, "dx": torch.autograd.grad(own.sum(), x)[0]} for own in (y, expected)]
    assert_close(*found, 9 * hidden)


@needs_gpu
def test_auto_keeps_backward_in_eval_mode_and_takes_lengths():
    layer, x = rondel.LSTM(3, 5, 2, dropout=0.5, device="cuda").eval(), torch.randn(4, 3, 3).cuda()

    def call(layer, x, hx):
        return layer(x, hx, lengths=[4, 0, 2])

    with rondel.backend("reference"):
        expected = results(doubled(layer), x, call=call)
    assert_close(results(layer, x, call=call), expected, 100)
