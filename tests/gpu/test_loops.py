"""Fused loops and `scan` on the Triton kernels, against the plain loop on the same device."""

import pytest
import torch
from for_loops import Program
from loop_models import Leaky, frames, fused_steps, pair, results
from random_loops import check_random_loop
from triton_rig import DEVICE, EVERYTHING, GPU, MARKS, needs_gpu, on_meta, rig, sanitized

import rondel
from rondel.loops.kernel import batch, body, dataflow
from rondel.loops.loop import observer

pytestmark = MARKS
__all__ = ["on_meta", "rig"]  # fixtures, as a GPU runs this folder without conftest.py

# What comes before the loop, and its step. `;;` starts a line.
LOOPS = {
    "a matmul": "|h = y = (x[t] + h @ w).tanh()",
    "torch's cell": "s = None|s = m.cell(x[t], s);;y = s[0]",
    "numbers that change": "|h = y = x[t] * math.sin(t * 0.1) + h * b",
    "a mask": "n = torch.tensor([[3], [T], [7]]).to(x.device)|h = y = h / 2 + x[t] * (t < n)",
    "new tensors": "|h = y = x[t] + h * torch.arange(5.0, device=x.device) / 9 + h.new_ones(5)",
    "a scalar and indices on the CPU": "a, k = torch.tensor(0.5), torch.tensor([4, 0, 1, 2, 3])"
    "|h = y = x[t] + a * h[:, k]",
    "a written tensor": "s = x.new_zeros(T + 1, *S)|s[t + 1] = y = x[t] + s[t] / 2",
    "a loss and its sum": "s = 0|h = x[t] + h * b;;y = (h - t).square().mean();;s = s + y",
    "no state": "|y = m.linear(x[t]).tanh() * t",
}
STEPS = 12


def program(text, strict=True):
    before, step = (part.replace(";;", "\n").splitlines() for part in text.split("|"))
    lines = [*before, "ys = []", "for t in steps(range(T)):"]
    return Program("\n".join([*lines, *(" " + line for line in [*step, "ys.append(y)"])]), strict)


def on_the_kernels(text, strict=True, steps=STEPS, **settings):
    with rondel.backend("cuda"):
        return program(text, strict).check(steps, (3, 5), device=DEVICE, **settings)


@pytest.mark.parametrize("name", LOOPS)
def test_it_equals_the_plain_loop(name):
    fused, (text,) = on_the_kernels(LOOPS[name])
    assert fused >= 4 and text.startswith("fused" if name == "no state" else "cuda: fused")


@sanitized
def test_inference():
    assert on_the_kernels(LOOPS["a matmul"], grad=False)[0] >= 4


@pytest.mark.skipif(GPU, reason="a GPU's loop draws from another generator")
def test_noise_is_what_the_loop_draws_on_the_cpu():
    assert on_the_kernels("|h = y = F.dropout(x[t] + h * b, 0.25)")[0] >= 4


@pytest.mark.skipif(GPU, reason="they make their tensors on the CPU")
@pytest.mark.parametrize("seed", range(300 if EVERYTHING else 12))
def test_random_loops(seed, monkeypatch):
    with rondel.backend("cuda"):
        check_random_loop(seed, monkeypatch)


@pytest.mark.parametrize(
    "text, reason",
    [
        ("s = h.double()|s = y = x[t] + s * b", "no float64 on a GPU"),
        ("|h = y = (x[t] + h * b).sort(1)[0]", "sort"),
    ],
)
def test_what_the_kernels_cannot_serve_stays_in_python(text, reason):
    fused, (said,) = on_the_kernels(text, strict=False, steps=200)
    assert not fused and said.startswith("Python") and reason in said


def test_weights_that_do_not_fit_the_chip_are_refused():
    w, xs = torch.zeros(4000, 4000, device=DEVICE), torch.zeros(STEPS, 1, 4000, device=DEVICE)
    with rondel.backend("cuda"), pytest.raises(rondel.RondelError, match=r"do not fit.*outside"):
        rondel.scan(lambda h, x: ((h @ w + x).sin(), None), xs[0], xs, strict=True)


def test_scan_follows_the_backend_of_each_call():
    def step(h, x):
        return (h := (x + h @ w).tanh()), 2 * h

    w, xs, reports = torch.randn(5, 5) / 4, torch.randn(3, STEPS, 5), []
    observer.set(reports.append)
    try:
        expected = rondel.scan(step, xs[:, 0], xs, dim=1, reverse=True, strict=True)
        w, xs = w.to(DEVICE), xs.to(DEVICE)
        with rondel.backend("cuda"):
            got = rondel.scan(step, xs[:, 0], xs, dim=1, reverse=True, strict=True)
    finally:
        observer.set(None)
    torch.testing.assert_close(got, expected, check_device=False)
    assert [report.text.partition(":")[0] for report in reports] == ["cpu", "cuda"]


def test_accelerate_sees_weights_that_change():
    (fast, plain), x = pair(Leaky().to(DEVICE)), frames(steps=40).to(DEVICE)
    for _ in range(2):
        with rondel.backend("cuda"), fused_steps() as counts:
            got = results(fast, x)
        assert counts
        torch.testing.assert_close(got, results(plain, x))
        for model in (fast, plain):
            model.cell.weight.data *= -1


@needs_gpu
def test_by_default_it_is_the_plain_loop_bit_for_bit():
    (fast, plain), x = pair(Leaky().cuda()), frames(steps=100).cuda()
    for _ in range(2):
        torch.testing.assert_close(results(fast, x), results(plain, x), rtol=0, atol=0)
    assert 'run it inside rondel.backend("cuda")' in str(rondel.explain(fast, x))


@pytest.mark.parametrize(
    "name, default",
    [*((name, "cpu") for name in LOOPS if name != "a written tensor"), ("torch's cell", "meta")],
)
def test_all_around_the_kernels_stays_on_the_device(name, default, on_meta, monkeypatch):
    def with_values(x):
        if not x.is_meta:
            return x.clone()
        return torch.ones_like(x, device="cpu").requires_grad_(x.requires_grad)

    for module in (batch, body, dataflow):
        monkeypatch.setattr(module, "cpu_copy", with_values)
    with rondel.backend("cuda"), torch.device(default), fused_steps() as counts:
        left = program(LOOPS[name]).run_fused(STEPS, (3, 5), "meta")
    assert counts and all(y.is_meta for y in left["ys"])
    assert torch.autograd.grad(torch.stack(left["ys"]).sum(), left["x"])[0].is_meta
