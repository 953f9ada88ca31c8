"""An accelerated model under torch's and rondel's other tools."""

import sys

import pytest
import torch
from compare import assert_close
from loop_models import Leaky, assert_same, frames, fused_steps, fuses, leaky, pair, results
from torch import distributed, nn
from torch.utils.checkpoint import checkpoint
from torchscript import needs_torchscript

import rondel


class Around(nn.Module):
    def __init__(self, call):
        super().__init__()
        self.inner, self.call = Leaky(), call

    def forward(self, x):
        return self.call(self.inner, x.sin()).cos()


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("part", ["model", "submodule", "closure", "function"])
def test_checkpointing_from_the_first_call(part, reentrant):
    def kept(function, *args):
        return checkpoint(function, *args, use_reentrant=reentrant)

    calls = {
        "model": lambda m, x: m(x),
        "submodule": kept,
        "closure": lambda m, x: kept(lambda y: m(y), x),
        "function": lambda m, x: kept(leaky, x, m.cell, x[0]),
    }
    fast, plain = pair(Around(calls[part]))
    call = (lambda x: kept(fast, x)) if part == "model" else None
    for steps in (60, 60, 14, 70):
        x = frames(5 + reentrant, steps)
        assert_close(results(fast, x, call=call), results(plain, x), 10_000)
    assert_same(fast, plain, x, call=call, fused=part != "function")


def test_a_plain_call_between_a_checkpoint_and_its_backward():
    (fast, plain), x = pair(Leaky()), frames(7)

    def call(x):
        y = checkpoint(fast, x, use_reentrant=False)
        fast(x)
        return y

    assert_same(fast, plain, x, call=call)


def test_ddp(tmp_path, monkeypatch):
    fast, plain = pair(Leaky())
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    distributed.init_process_group("gloo", (tmp_path / "store").as_uri(), rank=0, world_size=1)
    try:
        parallel = nn.parallel.DistributedDataParallel(fast)
        for _ in range(2):
            assert_same(fast, plain, frames(), call=parallel)
    finally:
        distributed.destroy_process_group()


TOOLS = {
    "script": lambda model, x: torch.jit.script(model),
    "trace": lambda model, x: torch.jit.trace(model, x),
    "export": lambda model, x: torch.export.export(model, (x,)).module(),
    "strict export": lambda model, x: torch.export.export(model, (x,), strict=True).module(),
    "compile": lambda model, x: torch.compile(model, backend="aot_eager", fullgraph=True),
}


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:`torch.jit")
@pytest.mark.parametrize(
    "tool",
    [
        pytest.param(
            name, marks=needs_torchscript if name in ("script", "trace") else pytest.mark.slow
        )
        for name in TOOLS
    ],
)
def test_tracers_see_the_plain_loop(tool):
    (fast, plain), x = pair(Leaky()), frames(steps=14)
    traced = TOOLS[tool](fast, x)
    owner = fast if tool == "compile" else traced
    assert_same(owner, plain, torch.randn_like(x), call=traced, fused=False)


class Breaking(Leaky):
    def forward(self, x):
        h = x[0]
        for t in range(len(x)):
            h = torch.tanh(self.cell(h) + x[t])
            if h.sum() > 100:
                break
        return h


@pytest.mark.slow
def test_compile_with_a_graph_break_in_the_loop():
    (fast, plain), x = pair(Breaking()), frames()
    found = results(fast, x, call=torch.compile(fast, backend="aot_eager"))
    assert_close(found, results(plain, x), 10_000)


@pytest.mark.slow
def test_compile_of_an_accelerated_function():
    x, cell = frames(steps=14), nn.Linear(4, 4)
    compiled = torch.compile(rondel.accelerate(leaky), backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(x, cell, x[0]), leaky(x, cell, x[0]))


class Fixed(Leaky):
    def forward(self, x):
        h = x[0]
        for t in range(60):
            h = torch.tanh(self.cell(h) + x[t])
        return h


def test_fx():
    fast, plain = pair(Fixed())
    assert_same(torch.fx.symbolic_trace(fast), plain, frames(), fused=False)
    assert fuses(fast, frames())


def autocast(model, x):
    with torch.autocast("cpu"):
        return model(x)


def second_derivative(model, x):
    (first,) = torch.autograd.grad(model(x.requires_grad_()).square().sum(), x, create_graph=True)
    return torch.autograd.grad(first.square().sum(), [x, *model.parameters()])


def forward_mode(model, x):
    with torch.autograd.forward_ad.dual_level():
        y = model(torch.autograd.forward_ad.make_dual(x, x.cos()))
        return tuple(torch.autograd.forward_ad.unpack_dual(y))


def other_weights(model, x):
    return torch.func.functional_call(model, {k: p / 2 for k, p in model.named_parameters()}, x)


@pytest.mark.parametrize(
    "use",
    [
        lambda model, x: torch.func.grad(lambda y: model(y).sum())(x),
        lambda model, x: torch.vmap(model, 1)(x),
        lambda model, x: torch.func.jvp(model, (x,), (x.cos(),)),
        lambda model, x: torch.inference_mode()(model)(x),
        lambda model, x: model.double()(x.double()),
        lambda model, x: model.to("meta")(x.to("meta")).shape,
        *(autocast, second_derivative, forward_mode, other_weights),
    ],
)
def test_transforms_and_modes(use):
    (fast, plain), x = pair(Leaky()), frames()
    torch.testing.assert_close(use(fast, x), use(plain, x), rtol=1e-4, atol=1e-4)


def test_on_another_device_it_is_the_plain_loop_without_a_warning():
    (fast, plain), x = pair(Leaky().to("meta")), frames(steps=100).to("meta")
    for _ in range(100):
        assert fast(x).shape == plain(x).shape
    assert "Python: it runs on meta; move it to the CPU" in str(rondel.explain(fast, x))

    fast.to_empty(device="cpu").load_state_dict(Leaky().state_dict())
    outputs = [fast(frames(steps=100)) for _ in range(22)]  # past the first rest
    assert nodes_behind(outputs[-1]) < nodes_behind(outputs[0]) / 4


def nodes_behind(y):
    nodes, todo = set(), [y.grad_fn]
    while todo:
        if (node := todo.pop()) and node not in nodes:
            nodes.add(node)
            todo += [before for before, _ in node.next_functions]
    return len(nodes)


def test_a_frozen_copy_fuses():
    (fast, plain), x = pair(nn.Sequential(Leaky(), nn.GRU(4, 4))), frames(steps=100)
    with fused_steps() as counts:
        torch.testing.assert_close(rondel.freeze(fast)(x), plain(x))
    assert counts


class Solver(nn.Module):
    hidden_size = 4

    def __init__(self):
        super().__init__()
        self.cell = nn.Linear(4, 4)

    def forward(self, x, h):
        for _ in range(16):
            h = h + 0.1 * torch.tanh(self.cell(h) + x)
        return h, h


def test_a_loop_inside_a_cell_is_part_of_its_kernel():
    (fast, plain), x = pair(rondel.Recurrent(Solver())), frames(steps=5)
    h = torch.randn(3, 4)
    assert "fused" in fast.explain(x, h).splitlines()[0]
    torch.testing.assert_close(fast(x, h), plain(x, h))


def test_saving_a_cell_with_a_loop(tmp_path):
    (fast, plain), x = pair(rondel.Recurrent(Solver())), frames(1, 5)
    rondel.save(fast, tmp_path / "a.rondel", example=x)
    rondel.save(plain, tmp_path / "b.rondel", example=x)
    assert (tmp_path / "a.rondel").read_bytes() == (tmp_path / "b.rondel").read_bytes()


class Refined(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.solver = nn.GRU(4, 4), Solver()

    def forward(self, x):
        return self.solver(x, self.rnn(x)[0])[0]


@pytest.mark.slow
def test_onnx(tmp_path):
    import onnxruntime

    (fast, plain), x = pair(Refined()), frames(steps=9)
    rondel.to_onnx(fast, tmp_path / "a.onnx", example=frames())
    state = torch.zeros(1, 3, 4).numpy()
    session = onnxruntime.InferenceSession(tmp_path / "a.onnx")
    y = session.run(None, {"input": x.numpy(), "state0": state})[0]
    torch.testing.assert_close(torch.from_numpy(y), plain(x))
