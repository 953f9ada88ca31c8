"""float64, complex numbers, bfloat16 and integers in the loop, and numbers that change."""

import math

import pytest
import torch
import torch.nn.functional as F
from custom_cells import Step, assert_equals_the_loop, ragged
from torch import nn

import rondel
from rondel.tracing import tracer


def test_float64():
    def step(cell, x, h):
        return (
            F.softplus(20 * cell.gru(x, h)).log1p() * 0.1 + F.layer_norm(h, [7]) * (h > 0).float()
        )

    arguments = torch.randn(4, 5, 3), torch.randn(5, 7)
    cell = Step(step, gru=nn.GRUCell(3, 7))
    assert_equals_the_loop(cell, *arguments, dtype=torch.float64, **ragged())


def complexes(*shape):
    return torch.randn(shape, dtype=torch.complex64)


def lru(c, x, h):
    h = torch.exp(-c.bias.exp() + 1j * c.bias) * h + x.to(h.dtype) @ c.w
    return torch.einsum("ij,bj->bi", c.w, h).real + x, h


def unitary(c, x, h):
    z = torch.fft.fft(h * c.v)[:, [3, 1, 0, 2, 6, 5, 4]]
    z = torch.fft.ifft(z - (z @ c.v.conj())[:, None] * c.v) + x
    return F.relu(z.abs() + c.bias) * z / (z.abs() + 1e-6)


def polar(c, x, h):
    z = torch.addcmul(x + 0j, h.conj(), c.v, value=0.5)
    z = torch.polar(z.abs().tanh(), z.angle() + c.bias) + z.sgn() / (2 + z * z.conj())
    return torch.view_as_complex(torch.view_as_real(z).tanh()).masked_fill(x > 1, 0)


def functions(c, x, h):
    z = F.normalize(F.linear(h, c.w, c.v) + x, dim=1)
    return z.tanh().lerp((2 * z).sigmoid(), 0.3) + (z + 2).log() * (z - 2j).sqrt() * z**3


def moves(c, x, h):
    z = torch.cat([F.pad(h[:, 3:], (0, 1)), x[:, :2]], 1).cumsum(1) * 0.3
    return z - z.mean(1, keepdim=True) * z.gather(1, z.real.argmax(1, keepdim=True)).sgn()


@pytest.mark.parametrize("step", [lru, unitary, polar, functions, moves])
def test_complex_states(step, jit):
    weights = {"w": nn.Parameter(complexes(7, 7) / 3), "v": nn.Parameter(complexes(7) / 3)}
    cell, dtype = Step(step, bias=(7,), **weights), torch.float64 if jit == "1" else torch.float32
    arguments = torch.randn(4, 5, 7), complexes(5, 7).conj()
    assert_equals_the_loop(cell, *arguments, dtype=dtype, **ragged())


def test_complex_numbers_between_real_states(jit):
    def step(cell, x, h):
        return torch.view_as_real(torch.view_as_complex(h) * torch.complex(cell.a, cell.b) + x)

    cell = Step(step, a=(7,), b=(7,))
    assert_equals_the_loop(cell, complexes(4, 5, 7), torch.randn(5, 7, 2), **ragged())


def test_bfloat16_frames_with_a_float32_state(jit):
    def step(cell, x, h):
        h = torch.tanh(x[:, :7].sigmoid() * h + torch.cat([x[:, 7:], h], 1) @ cell.w)
        return h.to(x.dtype), h

    layer, h = rondel.Recurrent(Step(step, w=(10, 7))), torch.randn(5, 7, requires_grad=True)
    x = torch.randn(4, 5, 10, dtype=torch.bfloat16, requires_grad=True)

    def run(backend):
        with rondel.backend(backend):
            y, final = layer(x, h, **ragged())
        return y, final, torch.autograd.grad(y.sum() + final.sum(), [x, h, layer.cell.w])

    torch.testing.assert_close(run("cpu"), run("reference"))


def written(x, index, number):
    x = x.clone()
    x[index] = number
    return x


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.bool], ids=str)
@pytest.mark.parametrize(
    "fill",
    [
        lambda n, h: n.masked_fill(h > 0, 2.7),
        lambda n, h: n.masked_fill(h > 0, torch.tensor(-2.7)),
        lambda n, h: n.index_fill(-1, torch.tensor([1, -2, 1]), 2.7),
        lambda n, h: written(n, h > 0, -2.7),
        lambda n, h: written(n, (slice(None), [1, 4]), 2.7),
    ],
)
def test_a_number_takes_the_type_of_what_it_fills(fill, dtype, jit):
    def step(cell, x, state):
        n = fill(state[1].roll(1, 1), state[0])
        return n, (torch.tanh(state[0] @ cell.w + x + 0.1 * n), n)

    state = torch.randn(5, 7), torch.randint(2, (5, 7)).to(dtype)
    assert_equals_the_loop(Step(step, w=(7, 7)), torch.randn(4, 5, 7), state, **ragged())


def test_a_scattered_number_becomes_a_truth(jit):
    def step(cell, x, h):
        chosen = (h > 1).scatter(1, h.argmin(1, keepdim=True), 2.7)
        return torch.tanh(h @ cell.w + x + chosen)

    assert_equals_the_loop(Step(step, w=(7, 7)), torch.randn(4, 5, 7), torch.randn(5, 7))


def with_writes(n, fired):
    n = n + 1
    n[fired] = 0
    n[:, [1, 4]] = 40
    return n


@pytest.mark.parametrize(
    ("update", "dtype"),
    [
        (lambda n, fired: torch.where(fired, 3, (n - 1).clamp_min(0)), torch.int32),
        (lambda n, fired: (n * n - 7 + fired) % 5 + (n - 4) // 3, torch.int64),
        (with_writes, torch.int64),
        (lambda n, fired: n ^ fired, torch.bool),
    ],
)
def test_integer_states(update, dtype, jit):
    def step(cell, x, state):
        n = update(state[1], state[0] > 0)
        return n, (torch.tanh(state[0] @ cell.w + x + 0.1 * n), n)

    state = torch.randn(5, 7), torch.randint(3, (5, 7)).to(dtype)
    assert_equals_the_loop(Step(step, w=(7, 7)), torch.randn(4, 5, 7), state, **ragged())


def test_a_count_that_outgrows_a_float_is_left_to_the_loop(jit):
    layer = rondel.Recurrent(Step(lambda cell, x, n: n * 101))
    x, ones = torch.zeros(5, 2, 1), torch.ones(2, dtype=torch.int64)
    assert layer(x[:3], ones)[1].tolist() == [101**3] * 2
    with pytest.warns(rondel.RondelWarning, match="out of range"):
        assert layer(x, ones)[1].tolist() == [101**5] * 2


CHANGING = {
    "temperature": lambda x, h, t: (h / t).softmax(1) + h.sigmoid() ** (1 / t) + x.clone().div_(t),
    "step size": lambda x, h, t: (1 - t) * h + math.exp(-t) * h.lerp(x, t).tanh(),
    "keywords": lambda x, h, t: h.add(x, alpha=t).addcmul(x, h.tanh(), value=t),
    "threshold": lambda x, h, t: torch.where(h > t, t, h).masked_fill(x > 1, t) - t * (x > 0),
    "tensors": lambda x, h, t: h @ h.new_tensor([[1, t], [0, 1]]) + x * torch.full_like(h, t),
}


@pytest.mark.parametrize("name", CHANGING)
def test_a_number_that_changes_is_traced_twice(name, monkeypatch):
    def step(cell, x, h, scale):
        return CHANGING[name](x, h * scale, cell.number)

    traces, lower = [], tracer.lower_step
    monkeypatch.setattr(tracer, "lower_step", lambda *own: traces.append(1) or lower(*own))
    layer = rondel.Recurrent(cell := Step(step), strict=True)
    for number in (0.9, 0.7, 1.0, 0.5):
        cell.number, arguments = number, (torch.randn(4, 5, 2), torch.randn(5, 2), number - 0.5)
        assert_equals_the_loop(cell, *arguments, layer=layer, **ragged())
    assert len(traces) == 4  # with gradients and without


def test_a_number_that_changes_scales_bfloat16_as_in_the_loop():
    layer = rondel.Recurrent(Step(lambda cell, x, h, dt: h + dt * x), strict=True)
    x = torch.randn(1, 5, 7, dtype=torch.bfloat16)
    for dt in (0.1, 0.123, 0.777):
        assert layer(x, torch.zeros(5, 7), dt)[0].equal((dt * x).float())
