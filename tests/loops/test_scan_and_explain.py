import re

import pytest
import torch
from loop_models import STEPS, Leaky, frames, fused_steps, fuses, leaky
from torch import nn

import rondel


def step(state, x):
    h = torch.tanh(state["h"] * x["a"] + x["b"][0]) + state["c"].sin()
    return {"h": h, "c": state["c"] * 0.5 + h.cos()}, (h, None, {"twice": 2 * h})


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("dim", [0, 1, -1])
def test_scan_of_trees(dim, reverse):
    a, b = (frames().movedim(0, dim).requires_grad_() for _ in "ab")
    state = first = {"h": torch.randn(3, 4), "c": torch.randn(3, 4)}
    hs = [None] * STEPS
    for t in range(STEPS)[:: -1 if reverse else 1]:
        state, (hs[t], *_) = step(state, {"a": a.select(dim, t), "b": [b.select(dim, t)]})
    y = torch.stack(hs, dim)
    found = rondel.scan(step, first, {"a": a, "b": [b]}, dim=dim, reverse=reverse, strict=True)
    torch.testing.assert_close(found, (state, (y, None, {"twice": 2 * y})), rtol=1e-4, atol=1e-4)
    gradients = (torch.autograd.grad(each.sum(), (a, b)) for each in (found[1][0], y))
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("steps", [1, 3, 6, 200])
@pytest.mark.parametrize("strict", [False, True])
def test_scan_of_any_length(steps, strict):
    x = frames(steps=steps)
    last, nothing = rondel.scan(lambda h, v: (h.maximum(v), None), x[0], x, strict=strict)
    assert nothing is None and last.equal(x.amax(0))
    nothing, y = rondel.scan(lambda _, v: (None, v.abs()), None, x, strict=strict)
    assert nothing is None and y.equal(x.abs())


def test_a_strict_scan_raises_where_another_goes_on():
    def reading(h, x):
        return h + x.sum().item(), h

    x = frames()
    with pytest.raises(rondel.RondelError, match=r"test_scan_and_explain.py, line \d+.*item"):
        rondel.scan(reading, torch.zeros(2), x, strict=True)
    torch.testing.assert_close(rondel.scan(reading, torch.zeros(2), x)[0], x.sum().expand(2))


@pytest.mark.parametrize(
    ("function", "xs", "error", "message"),
    [
        (step, [1, 2], TypeError, "xs: expected a tensor"),
        (step, (), TypeError, "xs: expected a tensor"),
        (step, torch.ones(0, 2), ValueError, "above 0"),
        (step, (torch.ones(2), torch.ones(3)), ValueError, r"\[2, 3\]"),
        (step, torch.ones(()), ValueError, "dim: "),
        (3, torch.ones(5), TypeError, "step: expected a function"),
        (torch.add, torch.ones(5, 2), TypeError, r"step: expected .*\(state, y\)"),
        (lambda h, x: (h, 1.0), torch.ones(5), TypeError, "step: expected .*tensors"),
    ],
)
def test_scan_names_a_bad_argument(function, xs, error, message):
    with pytest.raises(error, match=message):
        rondel.scan(function, torch.zeros(2), xs)


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.norm, self.leaky = nn.GRU(4, 4), nn.BatchNorm1d(3), Leaky()
        self.calls, self.seen = 0, []

    def forward(self, x):
        self.calls, self.last = self.calls + 1, x
        self.seen.append(len(x))
        x = self.leaky(self.norm(self.rnn(x + torch.rand(4))[0]))
        h = x[0]
        for frame in x:
            h = h.tanh() * frame.max().item()
        return h


def test_explain_lists_layers_and_loops():
    model = Mixed()
    text, first = rondel.explain(model, frames()), Mixed.forward.__code__.co_firstlineno
    assert re.search(rf"rnn \(GRU\) at test_scan_and_explain.py, line {first + 3}: \d+%", text)
    line = Leaky.forward.__code__.co_firstlineno + 2
    assert re.search(rf"loop_models.py, line {line}: \d+% of the time, 5\d of 60 steps fused", text)
    assert re.search(rf"line {first + 5}: .*\n  Python: .*item .*line {first + 6}\); choose", text)
    assert 0 < sum(map(int, re.findall(r"(\d+)% of", text))) <= 102
    assert "torch's own layer" in text
    assert "torch's own layer" not in rondel.explain(rondel.accelerate(model), frames())


def test_explain_leaves_the_model_as_it_was():
    model, x = Mixed(), frames()
    code, seed = Mixed.forward.__code__, torch.get_rng_state()
    rondel.explain(model, x)
    assert (model.calls, model.seen, model.norm.num_batches_tracked) == (0, [], 0)
    assert not hasattr(model, "last") and not model.norm.running_mean.any()
    assert Mixed.forward.__code__ is code and torch.get_rng_state().equal(seed)
    assert type(model.rnn) is nn.GRU and not model.rnn._forward_hooks and not fuses(model, x)


def test_explain_says_whether_the_loops_are_fused_without_it():
    def stepped(x):
        h = x[0]
        for frame in rondel.steps(x):
            h = h.tanh() + frame
        return h

    x, arguments = frames(steps=200), (nn.Linear(4, 4), frames()[0])
    for model, rest in ((Leaky(), ()), (leaky, arguments)):
        assert "not accelerated" in rondel.explain(model, x, *rest)
        text = rondel.explain(rondel.accelerate(model), x, *rest)
        assert "steps fused" in text and "not accelerated" not in text
    assert "not accelerated" not in (text := rondel.explain(stepped, x)) and "steps fused" in text


def test_explain_leaves_a_lazy_module_whole():
    model = nn.Sequential(nn.LazyLinear(4), Leaky())
    assert "steps fused" in rondel.explain(model, frames())
    assert (model[0].in_features, model(frames()).shape) == (4, (STEPS, 3, 4))


def test_explain_of_functions():
    x, model = frames(), Mixed()
    assert "steps fused" in rondel.explain(leaky, x, cell=nn.Linear(4, 4), h=x[0])
    assert "steps fused" in rondel.explain(rondel.accelerate(leaky), x, nn.Linear(4, 4), x[0])
    assert "no recurrent layer and no loop" in rondel.explain(torch.tanh, x)
    assert "(GRU)" in rondel.explain(lambda: model(x)) and model.calls == 0
    with fused_steps() as counts, pytest.raises(RuntimeError, match="shapes"):
        rondel.explain(leaky, x, nn.Linear(5, 5), x[0])
    assert not counts
