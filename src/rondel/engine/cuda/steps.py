"""One step of each cell for a tile of rows and units, and the state's share of its derivative.

engine/cells.py has the same equations. Gates are tuples of [ROWS, UNITS] blocks, in float32.
"""

# Triton grows tuples while it compiles, which mypy cannot follow.
# mypy: disable-error-code="assignment, misc"

import triton
import triton.language as tl


@triton.jit
def load_gates(
    pointers: tl.tensor, mask: tl.tensor, stride: tl.constexpr, G: tl.constexpr
) -> tl.tuple:
    found = ()
    for g in tl.static_range(G):
        found += (tl.load(pointers + g * stride, mask, other=0),)
    return found


@triton.jit
def _dot(x: tl.tensor, weight: tl.tensor, MATH: tl.constexpr) -> tl.tensor:
    return tl.dot(x.to(weight.dtype), weight, input_precision=MATH)


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    return 2 * tl.sigmoid(2 * x) - 1


@triton.jit
def _mean(a: tl.tuple, b: tl.tuple, H: tl.constexpr) -> tl.tensor:
    """Of a * b, over all gates of a row."""
    total = a[0] * b[0]
    for g in tl.static_range(1, len(a)):
        total += a[g] * b[g]
    return tl.sum(total, 1, keep_dims=True) / (len(a) * H)


@triton.jit
def _norm(x: tl.tuple, real: tl.tensor, H: tl.constexpr) -> tl.tuple:
    """The row at mean 0 and variance 1, and the factor that scaled it."""
    mean = _mean(x, (real, real, real, real), H)
    centred = [(part - mean) * real for part in x]
    scale = tl.rsqrt(_mean(centred, centred, H) + 1e-5)
    return [part * scale for part in centred], scale


@triton.jit
def _norm_back(
    d: tl.tuple, gain: tl.tuple, kept: tl.tuple, real: tl.tensor, H: tl.constexpr
) -> tl.tuple:
    unit, scale = kept
    d_unit, found = (), ()
    for g in tl.static_range(len(d)):
        d_unit += (d[g] * gain[g],)
    mean, slope = _mean(d_unit, (real, real, real, real), H), _mean(d_unit, unit, H)
    for g in tl.static_range(len(d)):
        found += ((d_unit[g] - mean - unit[g] * slope) * scale * real,)
    return found


@triton.jit
def step(
    p: tl.tuple, a: tl.tuple, operand: tl.tensor, h: tl.tensor, c: tl.tensor,
    CELL: tl.constexpr, H: tl.constexpr, R: tl.constexpr, NORMED: tl.constexpr, MATH: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """`operand` is the whole masked state, [ROWS, DEPTH]. Gives h, c and what `step_back` needs."""
    weights, projection, bias, gain, norm_c, real = p
    z, b, normed, normed_c = (), (), (), ()
    for g in tl.static_range(len(a) - (CELL == "gru_cho")):
        z += (_dot(operand, weights[g], MATH),)
    if NORMED:
        normed = _norm(z, real, H)
    for g in tl.static_range(len(z)):
        b += (bias[g] + (normed[0][g] * gain[g] if NORMED else z[g]),)

    if CELL == "lstm":
        i, f, o = tl.sigmoid(a[0] + b[0]), tl.sigmoid(a[1] + b[1]), tl.sigmoid(a[3] + b[3])
        fresh = _tanh(a[2] + b[2])
        c = f * c + i * fresh
        if NORMED:
            normed_c = _norm((c,), real, H)
        shown = _tanh(normed_c[0][0] * norm_c[0] + norm_c[1] if NORMED else c)
        h = _dot(o * shown, projection, MATH) if R < H else o * shown
        gates = i, f, fresh, o, shown
    elif len(a) == 3:
        r, update = tl.sigmoid(a[0] + b[0]), tl.sigmoid(a[1] + b[1])
        if CELL == "gru":
            n, scaled = _tanh(a[2] + r * b[2]), b[2]
        else:
            n, scaled = _tanh(a[2] + _dot(r * operand, weights[2], MATH) + bias[2]), operand
        h = update * h + (1 - update) * n
        gates = r, update, n, scaled
    else:
        total = a[0] + b[0]
        h = tl.where(total < 0, 0.0, total) if CELL == "rnn_relu" else _tanh(total)
        gates = (h,)
    return h, c, (gates, normed, normed_c)


@triton.jit
def step_back(
    p: tl.tuple, kept: tl.tuple, h: tl.tensor, c: tl.tensor, dh: tl.tensor, dc: tl.tensor,
    CELL: tl.constexpr, H: tl.constexpr, R: tl.constexpr, NORMED: tl.constexpr, MATH: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """From the gradient of the state after the step to that of h and c before it, apart from what
    flows through the operand; and this block's share of the operand's, [ROWS, DEPTH]."""
    weights, projection, _, gain, norm_c, real = p
    gates, normed, normed_c = kept
    if CELL == "lstm":
        i, f, fresh, o, shown = gates
        d_out = _dot(dh, tl.trans(projection), MATH) if R < H else dh
        d_shown = d_out * o * (1 - shown * shown)
        dc += _norm_back((d_shown,), norm_c, normed_c, real, H)[0] if NORMED else d_shown
        di, df = dc * fresh * i * (1 - i), dc * c * f * (1 - f)
        d = di, df, dc * i * (1 - fresh * fresh), d_out * shown * o * (1 - o)
        dh, dc = tl.zeros_like(dh), dc * f
    elif len(weights) == 3:
        r, update, n, scaled = gates
        dn, d_update = dh * (1 - update) * (1 - n * n), dh * (h - n) * update * (1 - update)
        d_scaled = dn if CELL == "gru" else _dot(dn, tl.trans(weights[2]), MATH)
        d = d_scaled * scaled * r * (1 - r), d_update, d_scaled * r
        dh *= update
    else:
        d = (
            tl.where(gates[0] > 0, dh, 0.0)
            if CELL == "rnn_relu"
            else dh * (1 - gates[0] * gates[0]),
        )
        dh = tl.zeros_like(dh)
    if NORMED:
        d = _norm_back(d, gain, normed, real, H)
    share = _dot(d[0], tl.trans(weights[0]), MATH)
    for g in tl.static_range(1, len(d)):
        share += d[g] if CELL == "gru_cho" and g == 2 else _dot(d[g], tl.trans(weights[g]), MATH)
    return dh, dc, share
