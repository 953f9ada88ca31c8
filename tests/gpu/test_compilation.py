"""Every kernel compiles for an A100 and an H100, and fits their shared memory. Needs no GPU."""

import os

import pytest
import torch

import rondel
from rondel.engine.cuda import tiling

pytestmark = pytest.mark.skipif(not os.environ.get("RONDEL_COMPILE"), reason="`make test-triton`")

CARDS = {80: tiling.Device(108, 163 << 10), 90: tiling.Device(132, 227 << 10)}
POINTERS = {
    "float32": "fp32",
    "float16": "fp16",
    "bfloat16": "bf16",
    "int64": "i64",
    "int32": "i32",
    "bool": "u1",
}


class Compiler:
    """Stands in for a kernel, and compiles it for the arguments that it is launched with."""

    def __init__(self, kernel, card, compiled):
        self.kernel, self.card, self.compiled = kernel, card, compiled

    def __getitem__(self, grid):
        return self.compile

    def compile(self, *arguments, **named):
        import triton
        from triton.backends.compiler import GPUTarget

        constants = {name: named.pop(name) for name in list(named) if name.isupper()}
        kinds = dict.fromkeys(self.kernel.arg_names, "constexpr")
        for name, value in zip(kinds, arguments, strict=False):
            if value is None:
                constants[name] = None
            elif isinstance(value, int):
                kinds[name] = "i32"
            else:
                kinds[name] = "*" + POINTERS[str(value.dtype).removeprefix("torch.")]
        source = triton.compiler.ASTSource(self.kernel, kinds, constants)
        self.compiled.append(triton.compile(source, GPUTarget("cuda", self.card, 32), named))


@pytest.mark.parametrize("card", CARDS)
@pytest.mark.parametrize(
    "cell, hidden, dtype, options",
    [
        ("RNN", 20, torch.float32, {"nonlinearity": "relu", "layer_norm": True}),
        ("RNN", 200, torch.float32, {}),
        ("LSTM", 64, torch.bfloat16, {}),
        ("LSTM", 30, torch.float16, {"proj_size": 8, "layer_norm": True}),
        ("LSTM", 512, torch.bfloat16, {"recurrent_dropout": 0.5}),
        ("GRU", 64, torch.float16, {"reset_after": False}),
        ("GRU", 16, torch.float32, {"layer_norm": True}),
        ("GRU", 256, torch.float16, {}),
    ],
)
def test_the_kernels_compile(cell, hidden, dtype, options, card, monkeypatch):
    from rondel.engine.cuda import kernels

    compiled = []
    for name in ("forward", "backward"):
        monkeypatch.setattr(kernels, name, Compiler(getattr(kernels, name), card, compiled))
    monkeypatch.setattr(tiling, "device_of", lambda x: CARDS[card])
    layer = getattr(rondel, cell)(2, hidden, dtype=dtype, **options)
    resets = torch.zeros(1, 1, dtype=torch.bool) if options else None
    with rondel.backend("cuda"):
        layer(torch.zeros(1, 1, 2, dtype=dtype), resets=resets)[0].sum().backward()
    assert len(compiled) == 2
    for kernel in compiled:
        assert kernel.asm["cubin"] and kernel.metadata.shared <= CARDS[card].shared_bytes
