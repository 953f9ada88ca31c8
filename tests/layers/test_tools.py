"""Tools that know torch's layers by their class either work, or say `restore`."""

import opacus
import pytest
import torch
from torch import nn
from torch.nn.utils._per_sample_grad import call_for_per_sample_grads
from torchscript import needs_torchscript

import rondel

X = torch.randn(2, 4, 3, generator=torch.Generator().manual_seed(0))
RESTORE = r"rondel\.restore\(model\)"


class Tagger(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.rnn, self.cell = rondel.LSTM(3, 5, batch_first=True, **options), rondel.GRUCell(5, 2)

    def forward(self, x):
        return self.cell(self.rnn(x)[0][:, -1])


@pytest.mark.filterwarnings("ignore:.*(deprecated|quantized tensor)")
def test_dynamic_quantisation():
    model = Tagger()
    with pytest.warns(rondel.RondelWarning, match=RESTORE):
        torch.ao.quantization.quantize_dynamic(model)
    assert "Quantized" in repr(torch.ao.quantization.quantize_dynamic(rondel.restore(model)).rnn)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:This API is being deprecated")
def test_thop():
    thop = pytest.importorskip("thop", reason="it needs distutils")
    model = Tagger()
    with pytest.warns(rondel.RondelWarning, match=RESTORE):
        thop.profile(model, (X,), verbose=False)
    assert thop.profile(rondel.restore(Tagger()), (X,), verbose=False)[0] > 0


def test_fx_takes_a_layer_as_one_node():
    class Ragged(Tagger):
        def forward(self, x, lengths):
            return self.own(self.rnn(x, lengths=lengths)[0])[0], super().forward(x)

    model, lengths = Ragged(layer_norm=True), torch.tensor([4, 2])
    model.own = rondel.Recurrent(rondel.cells.MGU(5, 5))
    torch.testing.assert_close(torch.fx.symbolic_trace(model)(X, lengths), model(X, lengths))


def test_gradients_for_each_example():
    with pytest.raises(rondel.RondelError, match=RESTORE):
        call_for_per_sample_grads(Tagger())(X)
    with pytest.raises(rondel.RondelError, match=RESTORE):
        opacus.GradSampleModule(Tagger())


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning:rondel")
@needs_torchscript
def test_a_trace_in_eval_mode_leaves_dropout_out():
    model = Tagger(recurrent_dropout=0.5, weight_dropout=0.5).eval()
    torch.testing.assert_close(torch.jit.trace(model, X)(X[:1, :3]), model(X[:1, :3]))
