"""Forward and backward, captured in a CUDA graph and replayed on other values."""

import pytest
import torch
from loop_models import Leaky
from triton_rig import needs_gpu, rig

import rondel

pytestmark = needs_gpu
__all__ = ["rig"]  # a fixture, as a GPU runs this folder without conftest.py

MODELS = {
    "one block": lambda: rondel.LSTM(4, 32),
    "a grid barrier": lambda: rondel.GRU(4, 256, bidirectional=True),
    "layer norm": lambda: rondel.LSTM(4, 32, 2, layer_norm=True),
    "a custom cell": lambda: rondel.Recurrent(rondel.cells.MGU(4, 200)),
    "a matrix as the state": lambda: rondel.Recurrent(rondel.cells.DeltaNet(4, 32)),
    "a fused loop": lambda: rondel.accelerate(Leaky()),
}


@pytest.mark.parametrize("backend", ["auto", "cuda"])
@pytest.mark.parametrize("name", MODELS)
def test_a_replay_equals_a_call(name, backend):
    model, x = MODELS[name]().cuda(), torch.randn(60, 20, 4, device="cuda", requires_grad=True)

    def step():
        with rondel.backend(backend):
            y = model(x)
        y = y if torch.is_tensor(y) else y[0]
        return [y.detach(), *torch.autograd.grad(y.square().mean(), [x, *model.parameters()])]

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):  # which trace and compile
            step()
    with torch.cuda.graph(graph, stream=stream):
        replayed = step()
    for _ in range(2):  # the barriers' counters must start from zero each time
        with torch.no_grad():
            x.normal_()
            for parameter in model.parameters():
                parameter.mul_(0.9)
        graph.replay()
        torch.testing.assert_close(replayed, step())
