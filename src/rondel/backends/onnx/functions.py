"""The functions that ONNX lacks, or that its runtimes get right only to an absolute error."""

import functools
from collections.abc import Callable

from rondel.ir.values import Value, pointwise, where

_exp, _log, _abs, _equal = (
    functools.partial(pointwise, name) for name in ("exp", "log", "abs", "equal")
)
_ERFC_FIT = (
    *(-0.82215223, 1.48851587, -1.13520398, 0.27886807, -0.18628806),
    *(0.09678418, 0.37409196, 1.00002368, -1.26551223),
)


def _expm1(x: Value) -> Value:
    """Near 0 by tanh, which does not cancel."""
    half = pointwise("tanh", x * 0.5)
    return where(_abs(x) < 0.5, (half + half) / (1.0 - half), _exp(x) - 1.0)


def _log1p(x: Value) -> Value:
    """The second term is what rounding 1 + x lost."""
    whole = x + 1.0
    return _log(whole) + where(_abs(x) < 1.0, (x - (whole - 1.0)) / whole, 0.0)


def _erfc(x: Value) -> Value:
    """As in csrc/simd/functions.h."""
    size = pointwise("minimum", _abs(x), 11.0)
    t, high = 2.0 / (size + 2.0), pointwise("floor", size * 256.0) / 256.0
    fit = functools.reduce(
        lambda total, term: total * t + term, _ERFC_FIT[1:], t * 0.17087277 + _ERFC_FIT[0]
    )
    tail = t * _exp(fit - (size - high) * (size + high)) * _exp(-high * high)
    return where(x >= 0.6, tail, 1.0 - pointwise("erf", x))


def _lerp(start: Value, end: Value, weight: Value) -> Value:
    """From the nearer end, which it therefore reaches exactly."""
    far = _abs(weight) >= 0.5
    return (weight - far) * (end - start) + where(far, end, start)


SPELT_OUT: dict[str, Callable[..., Value]] = {
    "expm1": _expm1,
    "log1p": _log1p,
    "softplus": lambda x: pointwise("relu", x) + _log1p(_exp(-_abs(x))),
    # Not as 1 / x, which ONNX Runtime fuses wrongly with a Mul inside a Scan.
    "sigmoid": lambda x: pointwise("reciprocal", _exp(-x) + 1.0),
    "erfc": _erfc,
    "lerp": _lerp,
}
