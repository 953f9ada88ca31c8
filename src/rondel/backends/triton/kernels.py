"""The Triton functions that generated kernels call. Values are blocks of float32.

They use nothing of libdevice, which Triton's interpreter lacks: what is tested is what runs.
"""

import triton
import triton.language as tl


@triton.jit
def grid_barrier(counter: tl.tensor, arrivals: tl.tensor) -> None:
    """Waits for the other blocks of the tile, which a cooperative launch has all started."""
    tl.debug_barrier()
    arrived = tl.atomic_add(counter, 1, sem="acq_rel") + 1
    while arrived < arrivals:
        arrived = tl.atomic_add(counter, 0, sem="acquire")
    tl.debug_barrier()


@triton.jit
def read(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Loads past the cache of this processor, as another may have written it."""
    return tl.load(pointers, mask, other=0, cache_modifier=".cg").to(tl.float32)


@triton.jit
def sum_along(x: tl.tensor, mask: tl.tensor, TIMES: tl.constexpr, STEP: tl.constexpr) -> tl.tensor:
    total = read(x, mask)
    for k in range(1, TIMES):
        total += read(x + k * STEP, mask)
    return total


@triton.jit
def max_along(x: tl.tensor, mask: tl.tensor, TIMES: tl.constexpr, STEP: tl.constexpr) -> tl.tensor:
    largest = read(x, mask)
    for k in range(1, TIMES):
        largest = maximum(largest, read(x + k * STEP, mask))
    return largest


@triton.jit
def bmm(
    a: tl.tensor, b: tl.tensor, mask: tl.tensor,
    TIMES: tl.constexpr, A_STEP: tl.constexpr, B_STEP: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    total = read(a, mask) * read(b, mask)
    for k in range(1, TIMES):
        total += read(a + k * A_STEP, mask) * read(b + k * B_STEP, mask)
    return total


@triton.jit
def sum_at(
    x: tl.tensor, table: tl.tensor, live: tl.tensor, inside: tl.tensor,
    TIMES: tl.constexpr, STEP: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Sums x at the places in a column of the table, where -1 is none."""
    place = tl.load(table, inside, other=-1)
    total = read(x + place, live & (place >= 0))
    for k in range(1, TIMES):
        place = tl.load(table + k * STEP, inside, other=-1)
        total += read(x + place, live & (place >= 0))
    return total


@triton.jit
def row_sum(x: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(inside, x, 0.0), 1, keep_dims=True)


@triton.jit
def row_max(x: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """Returns NaN if the row has one, which tl.max would pass over."""
    largest = tl.max(tl.where(inside, x, -float("inf")), 1, keep_dims=True)
    return largest + row_sum(x, inside & (x != x))


@triton.jit
def maximum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.where((a > b) | (a != a), a, b)


@triton.jit
def minimum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.where((a < b) | (a != a), a, b)


@triton.jit
def nearest(x: tl.tensor) -> tl.tensor:
    """Halves go to the even neighbour."""
    below = tl.floor(x)
    odd = below != 2 * tl.floor(below * 0.5)
    return tl.where((x - below > 0.5) | ((x - below == 0.5) & odd), below + 1, below)


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return 1 / (1 + tl.exp(-x))


@triton.jit
def expm1(x: tl.tensor) -> tl.tensor:
    series = 1 + x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120 + x * (1 / 720)))))
    return tl.where(tl.abs(x) < 0.25, x * series, tl.exp(x) - 1)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    less = expm1(-2 * tl.abs(x))
    return tl.where(x < 0, less, -less) / (2 + less)


@triton.jit
def log1p(x: tl.tensor) -> tl.tensor:
    """Returns the logarithm of the rounded sum, corrected by what rounding took."""
    whole = 1 + x
    corrected = tl.log(whole) * tl.where(whole - 1 == x, 1.0, x / (whole - 1))
    return tl.where(whole == 1, x, corrected)


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    return tl.where(x < 0, 0.0, x) + log1p(tl.exp(-tl.abs(x)))


@triton.jit
def atan(x: tl.tensor) -> tl.tensor:
    """Three halvings of the angle bring it within reach of the series."""
    t = tl.where(tl.abs(x) > 1, 1 / x, x)
    for _ in tl.static_range(3):
        t = t / (1 + tl.sqrt_rn(1 + t * t))
    angle = 8 * t * (1 - t * t * (1 / 3 - t * t * (1 / 5 - t * t * (1 / 7))))
    return tl.where(tl.abs(x) > 1, tl.where(x < 0, -1.57079632679, 1.57079632679) - angle, angle)


@triton.jit
def erfc(x: tl.tensor) -> tl.tensor:
    """Uses the approximation of csrc/simd/functions.h."""
    size = tl.where(tl.abs(x) > 11, 11.0, tl.abs(x))
    t, high = 2 / (2 + size), tl.floor(size * 256) / 256
    fit = 0.27886807 + t * (-1.13520398 + t * (1.48851587 + t * (-0.82215223 + t * 0.17087277)))
    fit = 1.00002368 + t * (0.37409196 + t * (0.09678418 + t * (-0.18628806 + t * fit)))
    tail = t * tl.exp(t * fit - 1.26551223 - (size - high) * (size + high)) * tl.exp(-high * high)
    return tl.where(x < 0.6, 1 - tl.erf(x), tail)


@triton.jit
def lerp(start: tl.tensor, end: tl.tensor, weight: tl.tensor) -> tl.tensor:
    """Starts from the nearer end, which it therefore reaches exactly."""
    near = tl.abs(weight) < 0.5
    return tl.where(near, weight, weight - 1) * (end - start) + tl.where(near, start, end)


@triton.jit
def power(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    size = tl.exp(b.to(tl.float64) * tl.log(tl.abs(a).to(tl.float64))).to(tl.float32)
    size = tl.where((b == 0) | (tl.abs(a) == 1), 1.0, size)
    whole = b == tl.floor(b)
    negative = whole & (b != 2 * tl.floor(b * 0.5)) & (a.to(tl.int32, bitcast=True) < 0)
    real = whole | (a >= 0) | (a == -float("inf"))
    return tl.where(real, tl.where(negative, -size, size), float("nan"))


@triton.jit
def fmod(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Does long division, 26 bits at a time, so that each round is exact in float64."""
    x, y = tl.abs(a).to(tl.float64), tl.abs(b).to(tl.float64)
    for _ in tl.static_range(11):
        y *= 67108864.0
    for _ in tl.static_range(11):
        y *= 1 / 67108864.0
        x = tl.where(x < y, x, x - tl.floor(x / y) * y)
    return tl.where(a < 0, -x, x).to(tl.float32)
