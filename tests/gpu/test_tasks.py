"""Every task on a GPU. Its model must answer alike on a CPU."""

import pytest
from triton_rig import DEVICE, MARKS, without_tf32

import rondel

samples = pytest.importorskip("samples")
pytestmark = [
    *MARKS,
    pytest.mark.filterwarnings("ignore::rondel.RondelWarning"),
    pytest.mark.filterwarnings("ignore:RNN module weights are not part"),
]


@pytest.mark.parametrize("name", samples.ALL)
@without_tf32()
def test_it_trains_resumes_and_loads_on_a_cpu(name, tmp_path):
    try:
        samples.train(name, out=tmp_path, device=DEVICE)
        model = samples.resume(name, tmp_path)
        there = model.evaluate(samples.data_of(name))
    except ModuleNotFoundError as error:  # `make test-gpu` fetches nothing
        if error.name.startswith("rondel"):
            raise
        pytest.skip(f"needs {error.name}")
    assert next(model.network.parameters()).device.type == DEVICE
    here = rondel.load(tmp_path, device="cpu").evaluate(samples.data_of(name))
    figures = {key: value for key, value in there.items() if isinstance(value, float)}
    assert figures and {key: here[key] for key in figures} == pytest.approx(figures, rel=0.02)
