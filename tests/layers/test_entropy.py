import pytest
import torch
import torch.nn.functional as F
from compare import assert_close

import rondel
from rondel.backends import entropy
from rondel.backends.entropy import cross_entropy


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize(
    ("rows", "tokens", "width", "smoothing"),
    [(0, 5, 3, 0), (1, 1, 1, 0), (150, 37, 7, 0.1), (301, 16411, 19, 0), (70, 640, 130, 0.1)],
)
def test_the_chunked_loss_is_cross_entropy(
    rows, tokens, width, smoothing, backend, isa, threads, monkeypatch
):
    monkeypatch.setattr(entropy, "_LOGITS_AT_ONCE", 1)
    inputs = [torch.randn(shape) for shape in ([rows, width], [tokens, width], [tokens])]
    targets = torch.randint(tokens, [rows])

    def results(loss, inputs):
        total = loss(*(tensor.requires_grad_() for tensor in inputs))
        return dict(enumerate([total, *torch.autograd.grad(total / 3, inputs)]))

    def plain(*inputs):
        return F.cross_entropy(
            F.linear(*inputs), targets, reduction="sum", label_smoothing=smoothing
        )

    expected = results(plain, [tensor.double() for tensor in inputs])
    with rondel.backend(backend):
        got = results(lambda *inputs: cross_entropy(*inputs, targets, smoothing), inputs)
        with torch.no_grad():
            assert cross_entropy(*inputs, targets, smoothing) == got[0]
    assert_close(got, expected, rows + tokens + width)
