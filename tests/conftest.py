import pytest
import torch

from rondel import _core
from rondel.isa import current_isa


@pytest.fixture(autouse=True)
def poisoned_buffers():
    """Fresh tensors and scratch memory hold NaN, so whatever a kernel fails to write shows."""
    _core.poison_scratch(True)
    torch.use_deterministic_algorithms(True)
    torch.manual_seed(0)
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.fixture(params=_core.supported_isas())
def isa(request, monkeypatch):
    monkeypatch.setenv("RONDEL_ISA", request.param)
    current_isa.cache_clear()
    yield request.param
    current_isa.cache_clear()


@pytest.fixture(params=[1, 2, 3])
def threads(request):
    torch.set_num_threads(request.param)
    return request.param
