"""torch's pointwise operators in a program's operations. Each takes what the operator takes.

At a kink, each has the gradient that torch gives it there: a state of zeros stands on many.
"""

import functools
import math
from collections.abc import Callable

from rondel.program.values import POINTWISE, Operand, Value, detach, number, pointwise, where

Formula = Callable[..., Value | None]  # None where these arguments have no formula


def _function(name: str) -> Callable[..., Value]:
    return functools.partial(pointwise, name)


exp, expm1, log, log1p, sqrt = map(_function, ["exp", "expm1", "log", "log1p", "sqrt"])
sigmoid, tanh, softplus, floor = map(_function, ["sigmoid", "tanh", "softplus", "floor"])
equal, magnitude = _function("equal"), _function("abs")


def _truth(x: Value) -> Value:
    return 1.0 - equal(x, 0.0)


def _sign(x: Value) -> Value:
    return (x > 0.0) - (x < 0.0)


def _trunc(x: Value) -> Value:
    return _sign(x) * floor(magnitude(x))


def _clamp(x: Value, low: Operand | None = None, high: Operand | None = None) -> Value:
    x = x if low is None else where(x < low, low, x)
    return x if high is None else where(x > high, high, x)


def _hardtanh(x: Value, low: float = -1, high: float = 1) -> Value:
    return where(x <= low, low, where(x >= high, high, x))


def _hardsigmoid(x: Value) -> Value:
    return _hardtanh(x, -3, 3) / 6.0 + 0.5


def power(x: Operand, exponent: Operand) -> Value:
    if not isinstance(x, Value) and isinstance(exponent, Value) and x > 0:
        return exp(exponent * math.log(x))
    if isinstance(exponent, Value) or not isinstance(x, Value):
        return pointwise("pow", x, exponent)
    if exponent < 0:
        return (
            1.0 / power(x, -exponent)
            if exponent in (-0.5, -1, -2)
            else pointwise("pow", x, exponent)
        )
    if exponent in range(1, 9):
        half = power(x, exponent // 2)
        return half * half * x if exponent % 2 else half * half
    if exponent == 0:
        return number(1, x.width)
    return sqrt(x) if exponent == 0.5 else pointwise("pow", x, exponent)


def _remainder(a: Operand, b: Operand) -> Value:
    """It has the sign of b, where fmod has that of a."""
    rest = pointwise("fmod", a, b)
    return where(_sign(rest) * b < 0.0, rest + b, rest)


def _floor_divide(a: Value, b: Operand) -> Value:
    return pointwise("round", (a - _remainder(a, b)) / b)


def _divide(a: Value, b: Operand, rounding_mode: str | None = None) -> Value:
    if rounding_mode == "floor":
        return _floor_divide(a, b)
    return _trunc(a / b) if rounding_mode else a / b


def _elu(x: Value, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Value:
    below = expm1(where(x > 0.0, 0.0, x) * input_scale) * alpha
    return where(x > 0.0, x, below) * scale


def _gelu(x: Value, approximate: str = "none") -> Value:
    if approximate == "tanh":
        return x * sigmoid((x * x * 0.044715 + 1.0) * x * math.sqrt(8 / math.pi))
    return x * (pointwise("erf", x * math.sqrt(0.5)) * 0.5 + 0.5)


def _softplus(x: Value, beta: float = 1, threshold: float = 20) -> Value:
    smooth = softplus(x * beta) / beta
    return smooth if threshold >= 20 else where(x * beta > threshold, x, smooth)


def _asinh(x: Value) -> Value:
    size = where(x < 0.0, -x, x)
    result = log1p(size + size * size / (sqrt(size * size + 1.0) + 1.0))
    return where(x < 0.0, -result, result)


def _logaddexp(a: Value, b: Value) -> Value:
    top = detach(pointwise("maximum", a, b))
    top = where(magnitude(top) < math.inf, top, 0.0)
    return log(exp(a - top) + exp(b - top)) + top


def _atan2(y: Value, x: Value) -> Value:
    steep = magnitude(y) > magnitude(x)
    below = where(steep, y, x)
    angle = pointwise("atan", where(steep, x, y) / where(below, below, 1.0))
    turn = where(y < 0.0, -math.pi, math.pi)
    return where(steep, turn * 0.5 - angle, angle + where(x < 0.0, turn, 0.0))


def _nan_to_num(
    x: Value, nan: float | None = None, posinf: float | None = None, neginf: float | None = None
) -> Value:
    largest = (2 - 2**-23) * 2.0**127
    x = where(equal(x, math.inf), largest if posinf is None else posinf, x)
    x = where(equal(x, -math.inf), -largest if neginf is None else neginf, x)
    return where(equal(x, x), x, nan or 0.0)


FORMULAS: dict[str, Formula] = {name: _function(name) for name in POINTWISE} | {
    "add": lambda a, b, alpha=1: a + b * alpha,
    "sub": lambda a, b, alpha=1: a - b * alpha,
    "rsub": lambda a, b, alpha=1: b - a * alpha,
    "div": _divide,
    "floor_divide": _floor_divide,
    "remainder": _remainder,
    "neg": lambda x: -x,
    "reciprocal": lambda x: 1.0 / x,
    "rsqrt": lambda x: 1.0 / sqrt(x),
    "pow": power,
    "addcmul": lambda x, a, b, value=1: x + a * b * value,
    "addcdiv": lambda x, a, b, value=1: x + a / b * value,
    "lerp": lambda start, end, weight: start + (end - start) * weight,
    "hypot": lambda a, b: sqrt(a * a + b * b),
    "exp2": lambda x: power(2.0, x),
    "log2": lambda x: log(x) / math.log(2),
    "log10": lambda x: log(x) / math.log(10),
    "logaddexp": _logaddexp,
    "logit": lambda x, eps=None: None if eps is not None else log(x / (1.0 - x)),
    "tan": lambda x: pointwise("sin", x) / pointwise("cos", x),
    "atan2": _atan2,
    "sinh": lambda x: (expm1(x) - expm1(-x)) * 0.5,
    "cosh": lambda x: (exp(x) + exp(-x)) * 0.5,
    "asinh": _asinh,
    "atanh": lambda x: (log1p(x) - log1p(-x)) * 0.5,
    "erfc": lambda x: 1.0 - pointwise("erf", x),
    "sign": _sign,
    "sgn": _sign,
    "ceil": lambda x: -floor(-x),
    "trunc": _trunc,
    "frac": lambda x: x - _trunc(x),
    "round": lambda x, decimals=0: None if decimals else pointwise("round", x),
    "nan_to_num": _nan_to_num,
    # Activations.
    "leaky_relu": lambda x, slope=0.01: where(x > 0.0, x, x * slope),
    "_prelu_kernel": lambda x, slope: where(x > 0.0, x, x * slope),
    "elu": _elu,
    "celu": lambda x, alpha=1: _elu(x, alpha, 1, 1 / alpha),
    "gelu": _gelu,
    "silu": lambda x: x * sigmoid(x),
    "mish": lambda x: x * tanh(softplus(x)),
    "softplus": _softplus,
    "log_sigmoid_forward": lambda x: -softplus(-x),
    "hardtanh": _hardtanh,
    "hardsigmoid": _hardsigmoid,
    "hardswish": lambda x: x * _hardsigmoid(x),
    "hardshrink": lambda x, width=0.5: where(magnitude(x) <= width, 0.0, x),
    "softshrink": lambda x, width=0.5: where(magnitude(x) <= width, 0.0, x - _sign(x) * width),
    "threshold": lambda x, threshold, value: where(x <= threshold, value, x),
    # Choices, and truths as 1 and 0.
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda x, high: _clamp(x, None, high),
    "masked_fill": lambda x, mask, value: where(mask, value, x),
    "heaviside": lambda x, at_zero: where(equal(x, 0.0), at_zero, x > 0.0),
    "lt": lambda a, b: a < b,
    "le": lambda a, b: a <= b,
    "gt": lambda a, b: a > b,
    "ge": lambda a, b: a >= b,
    "eq": equal,
    "ne": lambda a, b: 1.0 - equal(a, b),
    "isnan": lambda x: 1.0 - equal(x, x),
    "isinf": lambda x: equal(magnitude(x), math.inf),
    "logical_not": lambda x: equal(x, 0.0),
    "logical_and": lambda a, b: _truth(a) * _truth(b),
    "logical_or": lambda a, b: pointwise("maximum", _truth(a), _truth(b)),
    "logical_xor": lambda a, b: 1.0 - equal(_truth(a), _truth(b)),
    "bitwise_not": lambda x: 1.0 - x,
    "bitwise_and": lambda a, b: a * b,
    "bitwise_or": _function("maximum"),
    "bitwise_xor": lambda a, b: 1.0 - equal(a, b),
    "to_bool": _truth,
}
del FORMULAS["equal"]  # torch's compares whole tensors
