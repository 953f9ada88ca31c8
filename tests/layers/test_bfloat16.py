"""Products in bfloat16: on AVX512-BF16 where the processor has it, and else emulated on AVX2."""

import random

import pytest
import samples
import torch
from compare import doubled, draw, results

import rondel
from rondel import _core
from rondel.backends.cpu import isa

_USABLE = [name for name in _core.supported_isas() if name == "avx2" or _core.has_bfloat16(name)]


@pytest.fixture
def bfloat16(monkeypatch):
    if not _USABLE:
        pytest.skip("needs AVX2")
    monkeypatch.setenv("RONDEL_ISA", _USABLE[0])
    monkeypatch.setattr(isa, "has_bfloat16", lambda: True)
    monkeypatch.setattr(isa, "bfloat16_is_faster", lambda: True)
    isa.current_isa.cache_clear()
    yield
    isa.current_isa.cache_clear()


def under_autocast(layer, x, hx, **given):
    with torch.autocast("cpu"):
        return layer(x, hx, **given)


@pytest.mark.parametrize("seed", range(16))
def test_every_option_is_near_float64(bfloat16, seed):
    rng = random.Random(seed)
    layer, x, state, given = draw(rng, 5, rng.choice([11, 61]), [17, 33, 135])
    torch.set_num_threads(rng.randint(1, 3))
    if getattr(layer.eval(), "nonlinearity", None) == "relu":  # whose gradient jumps
        layer.mode = "RNN_TANH"
    got = results(layer, x, state, lambda *call: under_autocast(*call, **given))
    exact = results(doubled(layer), x, state, lambda own, *call: own(*call, **given))
    errors = [(got[name] - value).norm() / value.norm() for name, value in exact.items()]
    assert all(value.dtype == torch.float32 for value in got.values())
    assert 1e-4 < max(errors) < 2e-2


@pytest.mark.parametrize(("width", "hidden", "rows"), [(1, 3, 49), (601, 530, 53)])
def test_small_whole_numbers_are_exact(bfloat16, threads, width, hidden, rows):
    layer = rondel.RNN(width, hidden, nonlinearity="relu")
    for weight in layer.parameters():
        weight.data = torch.randint(-2, 3, weight.shape).float()
    x, h = (torch.randint(-2, 3, (1, rows, n)).float().requires_grad_() for n in (width, hidden))
    found = []
    for y, _ in (under_autocast(layer, x, h), layer(x, h)):
        found.append([y, *torch.autograd.grad(y.sum(), [x, h, *layer.parameters()])])
    torch.testing.assert_close(*found, rtol=0, atol=0)


def trained(**options):
    text = samples.data_of("lm")
    model = rondel.train("lm", text, epochs=1, hidden=192, quiet=True, device="cpu", **options)
    return model.history[-1]["valid_loss"]


def test_train_takes_it_where_it_is_faster(bfloat16):
    default, plain = trained(), trained(precision="float32")
    assert default == trained(precision="bfloat16") != plain
    assert default == pytest.approx(plain, abs=0.01)


@pytest.mark.parametrize("isa", ["baseline"], indirect=True)
def test_without_the_instructions_autocast_changes_nothing(isa):
    layer, x = rondel.GRU(8, 200), torch.randn(8, 8, 8)
    assert under_autocast(layer, x, None)[0].equal(layer(x)[0])
    with pytest.raises(rondel.RondelError, match="AVX512-BF16"):
        trained(precision="bfloat16")
