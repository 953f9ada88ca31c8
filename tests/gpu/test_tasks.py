"""Every task on a GPU. Its model must answer alike on a CPU."""

import pytest
import samples
import torch
from triton_rig import without_tf32

import rondel

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.filterwarnings("ignore::rondel.RondelWarning"),
    pytest.mark.filterwarnings("ignore:RNN module weights are not part"),
]


@pytest.mark.parametrize("name", samples.ALL)
@without_tf32()
def test_it_trains_resumes_and_loads_on_a_cpu(name, tmp_path):
    samples.train(name, out=tmp_path, device="cuda")
    model = samples.resume(name, tmp_path)
    assert next(model.network.parameters()).is_cuda
    there = model.evaluate(samples.data_of(name))
    here = rondel.load(tmp_path, device="cpu").evaluate(samples.data_of(name))
    figures = {key: value for key, value in there.items() if isinstance(value, float)}
    assert figures and {key: here[key] for key in figures} == pytest.approx(figures, rel=0.02)
