"""The time loops. A block keeps the weights of UNITS units on chip, and takes ROWS rows through
all their steps. The grid is (blocks that share the rows, batch tiles, directions).

A state is [h: R][c: H, LSTM only]. Frames lie as [T, N, directions, ...].
"""

import triton
import triton.language as tl

from rondel.engine.cuda.steps import load_gates, step, step_back


@triton.jit
def _parameters(
    weights: tl.tensor, projection: tl.tensor, vectors: tl.tensor, unit: tl.tensor,
    G: tl.constexpr, H: tl.constexpr, R: tl.constexpr, DEPTH: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Each matrix is [DEPTH, UNITS]. The padding is 0, which keeps that of the state at 0."""
    direction, k, real = tl.program_id(2).to(tl.int64), tl.arange(0, DEPTH)[:, None], unit < H
    gates = load_gates(weights + (direction * G * H + unit) * R + k, real & (k < R), H * R, G)
    down = gates[0]
    if R < H:
        down = tl.load(projection + (direction * R + unit) * H + k, (unit < R) & (k < H), other=0)
    vectors += direction * (2 * G + 2) * H + unit
    bias, gain = load_gates(vectors, real, H, G), load_gates(vectors + G * H, real, H, G)
    return gates, down, bias, gain, load_gates(vectors + 2 * G * H, real, H, 2), real.to(tl.float32)


@triton.jit
def _rows(lengths: tl.tensor, rows: int, first: int, ROWS: tl.constexpr) -> tl.tuple:
    """The tile's rows and lengths, their places among all directions' rows, and its own number."""
    tile, direction = (first + tl.program_id(1)).to(tl.int64), tl.program_id(2).to(tl.int64)
    row = tile * ROWS + tl.arange(0, ROWS)[:, None]
    length = tl.load(lengths + row, row < rows, other=0)
    return row, length, direction * rows + row, direction * tl.cdiv(rows, ROWS) + tile


@triton.jit
def _moment(
    done: tl.tensor, steps: tl.tensor, resets: tl.tensor, row: tl.tensor, length: tl.tensor,
    rows: int,
) -> tl.tuple:  # fmt: skip
    """The frames of the step after `done` others, which are live, and which keep their state."""
    direction = tl.program_id(2)
    t = tl.where(direction == 0, done, steps - 1 - done)
    kept = t < length
    if resets is not None:  # a reset at t cuts between t - 1 and t
        cut = t + direction
        kept &= tl.load(resets + cut * rows + row, cut < length, other=0) == 0
    return (t * rows + row) * tl.num_programs(2) + direction, t < length, kept


@triton.jit
def _meet(counter: tl.tensor, arrivals: tl.tensor) -> None:
    """Waits for the other blocks of the tile, which a cooperative launch has all started."""
    tl.debug_barrier()
    arrived = tl.atomic_add(counter, 1, sem="acq_rel") + 1
    while arrived < arrivals:
        arrived = tl.atomic_add(counter, 0, sem="acquire")
    tl.debug_barrier()


@triton.jit
def _masked(x: tl.tensor, masks: tl.tensor, place: tl.tensor, inside: tl.tensor) -> tl.tensor:
    if masks is not None:
        x *= tl.load(masks + place, inside, other=0)
    return x


@triton.jit(do_not_specialize=["rows", "first"])
def forward(
    products: tl.tensor, weights: tl.tensor, projection: tl.tensor, vectors: tl.tensor,
    lengths: tl.tensor, resets: tl.tensor, masks: tl.tensor,
    state: tl.tensor, y: tl.tensor, before: tl.tensor,
    board: tl.tensor, counters: tl.tensor, rows: int, first: int,
    CELL: tl.constexpr, G: tl.constexpr, H: tl.constexpr, R: tl.constexpr, NORMED: tl.constexpr,
    ROWS: tl.constexpr, UNITS: tl.constexpr, DEPTH: tl.constexpr, BLOCKS: tl.constexpr,
    MATH: tl.constexpr,
) -> None:  # fmt: skip
    """Blocks pass their units of h to each other on the `board`, whose two halves alternate."""
    S: tl.constexpr = R + H * (G == 4)
    unit = tl.program_id(0) * UNITS + tl.arange(0, UNITS)[None, :]
    in_h, in_c = unit < R, unit < S - R
    p = _parameters(weights, projection, vectors, unit, G, H, R, DEPTH)
    row, length, slot, tile = _rows(lengths, rows, first, ROWS)
    h = tl.load(state + slot * S + unit, (row < rows) & in_h, other=0)
    c = tl.load(state + slot * S + R + unit, (row < rows) & in_c, other=0)
    steps = tl.max(length)
    done = tl.zeros_like(steps)
    while done < steps:
        frame, live, kept = _moment(done, steps, resets, row, length, rows)
        a = load_gates(products + frame * G * H + unit, live & (unit < H), H, G)
        h_in, c_in = tl.where(kept, h, 0.0), tl.where(kept, c, 0.0)
        if before is not None:
            tl.store(before + frame * S + unit, h_in, live & in_h)
            tl.store(before + frame * S + R + unit, c_in, live & in_c)
        operand = _masked(h_in, masks, slot * R + unit, live & in_h)
        if BLOCKS > 1:
            lines = board + ((2 * tile + done % 2) * ROWS + tl.arange(0, ROWS)[:, None]) * DEPTH
            tl.store(lines + unit, operand)
            _meet(counters + tile, (done + 1) * BLOCKS)
            operand = tl.load(lines + tl.arange(0, DEPTH)[None, :], cache_modifier=".cg")
        h_out, c_out, _ = step(p, a, operand, h_in, c_in, CELL, H, R, NORMED, MATH)
        tl.store(y + frame * R + unit, h_out, live & in_h)
        h, c = tl.where(live & in_h, h_out, h), tl.where(live & in_c, c_out, c)
        done += 1
    tl.store(state + slot * S + unit, h, (row < rows) & in_h)
    tl.store(state + slot * S + R + unit, c, (row < rows) & in_c)


@triton.jit(do_not_specialize=["rows", "first"])
def backward(
    products: tl.tensor, weights: tl.tensor, projection: tl.tensor, vectors: tl.tensor,
    lengths: tl.tensor, resets: tl.tensor, masks: tl.tensor,
    d_state: tl.tensor, dy: tl.tensor, before: tl.tensor, d_after: tl.tensor,
    board: tl.tensor, counters: tl.tensor, rows: int, first: int,
    CELL: tl.constexpr, G: tl.constexpr, H: tl.constexpr, R: tl.constexpr, NORMED: tl.constexpr,
    ROWS: tl.constexpr, UNITS: tl.constexpr, DEPTH: tl.constexpr, BLOCKS: tl.constexpr,
    MATH: tl.constexpr,
) -> None:  # fmt: skip
    """Gates are computed again from `before`, which waits for no other block. Each block puts its
    share of the operand's gradient on the `board`, and sums all shares in a fixed order."""
    S: tl.constexpr = R + H * (G == 4)
    unit, k = tl.program_id(0) * UNITS + tl.arange(0, UNITS)[None, :], tl.arange(0, DEPTH)[None, :]
    in_h, in_c = unit < R, unit < S - R
    p = _parameters(weights, projection, vectors, unit, G, H, R, DEPTH)
    row, length, slot, tile = _rows(lengths, rows, first, ROWS)
    dh = tl.load(d_state + slot * S + unit, (row < rows) & in_h, other=0)
    dc = tl.load(d_state + slot * S + R + unit, (row < rows) & in_c, other=0)
    steps = tl.max(length)
    done = tl.zeros_like(steps)
    while done < steps:
        frame, live, kept = _moment(steps - 1 - done, steps, resets, row, length, rows)
        a = load_gates(products + frame * G * H + unit, live & (unit < H), H, G)
        h = tl.load(before + frame * S + unit, live & in_h, other=0)
        c = tl.load(before + frame * S + R + unit, live & in_c, other=0)
        operand = tl.load(before + frame * S + k, live & (k < R), other=0)
        operand = _masked(operand, masks, slot * R + k, live & (k < R))
        gates = step(p, a, operand, h, c, CELL, H, R, NORMED, MATH)[2]

        dh_out = tl.where(live, dh, 0.0) + tl.load(dy + frame * R + unit, live & in_h, other=0)
        dc_out = tl.where(live, dc, 0.0)
        tl.store(d_after + frame * S + unit, dh_out, live & in_h)
        tl.store(d_after + frame * S + R + unit, dc_out, live & in_c)
        dh_in, dc_in, share = step_back(p, gates, h, c, dh_out, dc_out, CELL, H, R, NORMED, MATH)
        if BLOCKS > 1:
            lines = ((2 * tile + done % 2) * BLOCKS * ROWS + tl.arange(0, ROWS)[:, None]) * DEPTH
            tl.store(board + lines + tl.program_id(0) * ROWS * DEPTH + k, share)
            _meet(counters + tile, (done + 1) * BLOCKS)
            share = tl.zeros_like(dh)
            for block in range(BLOCKS):
                share += tl.load(board + lines + block * ROWS * DEPTH + unit, cache_modifier=".cg")
        dh_in += _masked(share, masks, slot * R + unit, live & in_h)
        dh = tl.where(live & in_h, tl.where(kept, dh_in, 0.0), dh)
        dc = tl.where(live & in_c, tl.where(kept, dc_in, 0.0), dc)
        done += 1
    tl.store(d_state + slot * S + unit, dh, (row < rows) & in_h)
    tl.store(d_state + slot * S + R + unit, dc, (row < rows) & in_c)
