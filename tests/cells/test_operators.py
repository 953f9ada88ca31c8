"""Each pointwise operator inside the loop, against torch: at its kinks, and far out."""

import math

import pytest
import torch
import torch.nn.functional as F
from own_cells import Step

import rondel

KINKS = [0, 0.5, -0.5, 1, -1, 2, -2, 3, -3, 6, 1.5, 2.5]
ORDINARY = torch.cat([torch.tensor(KINKS), torch.linspace(-9, 9, 301), torch.tensor([1e-4, -1e-6])])
EXTREME = torch.tensor(
    [0, 30, -30, 88.5, 100, -100, 1e4, -1e5, 1e18, math.inf, -math.inf, math.nan]
)

PRIMITIVES = """abs floor round sqrt exp expm1 log log1p sin cos atan erf relu sigmoid tanh neg
    reciprocal rsqrt square ceil exp2 log2 log10 nan_to_num"""
UNARY = {name: getattr(torch, name) for name in PRIMITIVES.split()} | {"softplus": F.softplus}
ACTIVATIONS = """elu selu celu gelu silu mish logsigmoid leaky_relu relu6 hardtanh hardsigmoid
    hardswish hardshrink softshrink softsign tanhshrink"""
OTHERS = (
    {name: getattr(F, name) for name in ACTIVATIONS.split()}
    | {
        name: getattr(torch, name)
        for name in ["sinh", "cosh", "asinh", "erfc", "sign", "trunc", "frac"]
    }
    | {
        "tanh gelu": lambda x: F.gelu(x, approximate="tanh"),
        "sharp softplus": lambda x: F.softplus(x, 3, 4),
        "threshold": lambda x: F.threshold(x, 1, 7),
        "prelu": lambda x: F.prelu(x, x.new_tensor([0.2])),
        "clamp": lambda x: x.clamp(-1, 2) + x.clamp_min(0) + x.clamp(max=3),
        "powers": lambda x: x**3 + x**0 + (x * x + 1) ** -1.5 + (x * x + 1) ** -0.5 + 1.5**x,
        "tan": lambda x: (x / 7).tan() + (x / 10).atanh() + (x / 20 + 0.5).logit(),
        "remainder": lambda x: x % 2 + x.fmod(2) + (x // 2).detach(),
        "truths": lambda x: x * ((x > 0) & ~(x >= 2) | (x == -1) ^ (x <= -3)) + (x != 1) * x,
    }
)
BINARY = {
    "maximum": torch.maximum,
    "minimum": torch.minimum,
    "logaddexp": torch.logaddexp,
    "pow": lambda a, b: (a.abs() + 0.1) ** (b / 3),
    "atan2": lambda a, b: torch.atan2(a + 0.01, b),
    "hypot": lambda a, b: torch.hypot(a, b + 0.01),
    "addcmul": lambda a, b: torch.addcmul(a, a, b, value=2) + torch.addcdiv(b, a, b * b + 1),
    "alpha": lambda a, b: torch.add(a, b, alpha=3) * torch.sub(a, b, alpha=2) + (2 - a),
    "clamp": lambda a, b: a.clamp(min=b + 0.1) + a.clamp(b - 1.1, b + 2.1),
    "amax of equals": lambda a, b: torch.stack([a, b], -1).amax(-1),
    "max of equals": lambda a, b: (
        torch.stack([a, b], -1).max(-1)[0] + torch.stack([a, b], 1).min(1)[0]
    ),
    "norm at zero": lambda a, b: torch.stack([a, b], -1).norm(dim=-1),
}


def in_the_loop(function, *operands):
    cell = Step(lambda s, x, state: (function(*state), *state[1:]))
    state = tuple(own[None] for own in operands)
    return rondel.Recurrent(cell, strict=True)(torch.zeros(1, 1), state)[0][0, 0]


def check(function, *operands):
    found = []
    for dtype in (torch.float32, torch.float64):
        own = [x.to(dtype, copy=True).requires_grad_() for x in operands]
        y = in_the_loop(function, *own) if dtype == torch.float32 else function(*own)
        grads = torch.autograd.grad(y.sum(), own)
        found.append([y.double(), *(grad.double().where(y.isfinite(), 0) for grad in grads)])
    torch.testing.assert_close(*found, rtol=2e-6, atol=1e-6, equal_nan=True)


@pytest.mark.parametrize("name", UNARY)
def test_the_kernels_own_functions(name, isa):
    check(UNARY[name], ORDINARY)
    got = in_the_loop(UNARY[name], EXTREME)
    torch.testing.assert_close(got, UNARY[name](EXTREME), rtol=1e-5, atol=1e-30, equal_nan=True)


@pytest.mark.parametrize("name", OTHERS)
def test_functions_made_of_them(name):
    check(OTHERS[name], ORDINARY)


@pytest.mark.parametrize("name", BINARY)
def test_two_operands(name):
    check(BINARY[name], *torch.cartesian_prod(*[torch.tensor(KINKS)] * 2).T.contiguous())
