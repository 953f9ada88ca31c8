"""The kernels compile for a T4, an A100 and an H100, and fit their shared memory. Needs no GPU."""

import os
from types import SimpleNamespace

import pytest
import torch
from triton_rig import EveryOperation, slow

import rondel
from rondel.backends.triton import tiling
from rondel.nn.custom_cells import recurrent

pytestmark = pytest.mark.skipif(not os.environ.get("RONDEL_COMPILE"), reason="`make test-triton`")

CARDS = {
    75: tiling.Device(40, 64 << 10),
    80: tiling.Device(108, 163 << 10),
    90: tiling.Device(132, 227 << 10),
}
BUILT_IN = [
    ("RNN", 20, torch.float32, {"nonlinearity": "relu", "layer_norm": True}),
    ("RNN", 200, torch.float32, {}),
    ("LSTM", 64, torch.bfloat16, {}),
    ("LSTM", 30, torch.float16, {"proj_size": 8, "layer_norm": True}),
    ("LSTM", 512, torch.bfloat16, {"recurrent_dropout": 0.5}),
    ("GRU", 64, torch.float16, {"reset_after": False}),
    ("GRU", 256, torch.float16, {"layer_norm": True}),
    ("GRU", 256, torch.float16, {}),
]


class Card:
    """Stands in for the driver. A launch compiles, and fails as Triton's does if too big."""

    def __init__(self, number, monkeypatch):
        from triton.backends.compiler import GPUTarget
        from triton.runtime import driver, jit

        self.launched, self.too_big, self.device = [], [], CARDS[number]
        stand_in = SimpleNamespace(
            get_current_device=lambda: f"sm_{number}",
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", number, 32),
        )
        monkeypatch.setattr(driver, "_active", stand_in)
        monkeypatch.setattr(
            jit.JITFunction,
            "__getitem__",
            lambda kernel, grid: lambda *given, **named: self.launch(kernel, grid, given, named),
        )
        for module in (tiling, recurrent):
            monkeypatch.setattr(module, "device_of", lambda x: self.device)

    def launch(self, kernel, grid, given, named):
        from triton.runtime.errors import OutOfResources

        compiled = kernel.warmup(*given, grid=grid, **named)
        assert compiled.asm["cubin"]
        if (shared := compiled.metadata.shared) > self.device.shared_bytes:
            self.too_big.append(grid[0])
            raise OutOfResources(shared, self.device.shared_bytes, "shared memory")
        if named["launch_cooperative_grid"]:
            assert grid[0] * grid[1] * grid[2] <= self.device.processors
        self.launched.append(grid[0])

    def train(self, layer, *arguments, dtype=torch.float32, **named):
        """Returns the blocks of forward and of backward."""
        with rondel.backend("cuda"), torch.autocast("cpu", dtype, dtype != torch.float32):
            y = layer(*arguments, **named)[0]
        y.sum().backward()
        assert len(self.launched) == 2
        return self.launched


def in_turn(cases):
    """Each case for the A100 or the H100. The other card is slow."""
    return [
        pytest.param(case, card, marks=[slow] * ((k + card // 10) % 2), id=f"{case}-{card}")
        for k, case in enumerate(cases)
        for card in (80, 90)
    ]


@pytest.mark.parametrize("case, card", in_turn(BUILT_IN))
def test_the_built_in_cells(case, card, monkeypatch):
    cell, hidden, dtype, options = case
    layer = getattr(rondel, cell)(2, hidden, **options)
    resets = torch.zeros(1, 1, dtype=torch.bool) if options else None
    Card(card, monkeypatch).train(layer, torch.zeros(1, 1, 2), dtype=dtype, resets=resets)


@pytest.mark.parametrize("name, card", in_turn(rondel.cells.__all__))
@pytest.mark.parametrize(
    "hidden, dtype", [(256, torch.bfloat16), pytest.param(48, torch.float32, marks=slow)]
)
def test_the_catalogue(name, hidden, dtype, card, monkeypatch):
    layer = rondel.Recurrent(getattr(rondel.cells, name)(2, hidden))
    x, resets = torch.zeros(1, 1, 2), torch.zeros(1, 1, dtype=torch.bool)
    Card(card, monkeypatch).train(layer, x, dtype=dtype, resets=resets)


@pytest.mark.parametrize("one_block, card", in_turn([True, False]))
def test_every_operation(one_block, card, monkeypatch):
    if not one_block:
        monkeypatch.setattr(tiling, "_ONE_BLOCK", -1)
    layer = rondel.Recurrent(EveryOperation())
    blocks = Card(card, monkeypatch).train(layer, torch.zeros(1, 1, 18))
    assert (blocks == [1, 1]) == one_block


@pytest.mark.parametrize(
    "cell, hidden, dtype",
    [
        ("LSTM", 64, torch.float32),
        pytest.param("RNN", 128, torch.float32, marks=slow),
        pytest.param("GRU", 256, torch.float16, marks=slow),
    ],
)
def test_weights_that_fill_a_small_card_go_to_several_blocks(cell, hidden, dtype, monkeypatch):
    layer = getattr(rondel, cell)(2, hidden)
    assert min(Card(75, monkeypatch).train(layer, torch.zeros(1, 1, 2), dtype=dtype)) > 1


def test_the_compiler_has_the_last_word_on_what_fits(monkeypatch):
    """Whatever the estimate, a kernel that is too big gives way to the next, or to a refusal."""
    card, layer, x = Card(75, monkeypatch), rondel.RNN(2, 64), torch.zeros(1, 1, 2)
    monkeypatch.setattr(tiling._Sized, "shared_bytes", lambda *_: 0)
    card.device = tiling.Device(40, 15 << 10)
    assert card.train(layer, x) == [4, 4] and card.too_big == [1, 1]
    card.device = tiling.Device(40, 1 << 10)
    with pytest.raises(RuntimeError, match="64 units do not fit"):
        card.train(layer, x)
