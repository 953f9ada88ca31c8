"""From a call's tensors to the kernels' arguments."""

from typing import Any

import torch
from torch import Tensor

from rondel.engine.call import Call
from rondel.engine.cuda.tiling import ROWS, tiling


def launch(
    call: Call,
    products: Tensor,
    lengths: Tensor,
    state: Tensor,
    y: Tensor,
    before: Tensor | None,
    d_after: Tensor | None,
) -> None:
    """Takes `state` [directions, N, R + H] through time in place, and fills `y` and `before`.

    Given `d_after` it fills that instead, going backward: `state` and `y` are then gradients.
    """
    plan, parameters = tiling(call), call.split(call.inputs)[2]
    (directions, rows, hidden), width = call.state[-1].shape, call.state[0].shape[-1]
    gates, tiles = products.shape[-1] // hidden, -(-rows // ROWS)
    if not products.numel():
        return

    def matrix(name: str) -> Tensor:
        return torch.stack([p.get(name, p["weight_hh"]) for p in parameters]).to(call.precision)

    zeros = state.new_zeros(gates * hidden)
    sizes = {"bias_hh": gates, "norm_hh": gates, "norm_c": 1, "norm_c_bias": 1}
    vectors = torch.cat(
        [p.get(n, zeros[: g * hidden]) for p in parameters for n, g in sizes.items()]
    )
    shares = 1 if d_after is None else plan.blocks
    tf32 = call.precision == torch.float32 and _cudnn_precision() == "tf32"
    arguments = [
        *(products, matrix("weight_hh"), matrix("weight_hr"), vectors, lengths),
        None if call.resets is None else call.resets.contiguous(),
        None if call.masks is None else call.masks.contiguous(),
        *(state, y, before, *([] if d_after is None else [d_after])),
        state.new_zeros(directions, tiles, 2, shares, ROWS, plan.depth * (plan.blocks > 1) or 1),
        state.new_zeros(directions, tiles, dtype=torch.int32),
    ]
    constants = {
        "CELL": call.cell,
        "G": gates,
        "H": hidden,
        "R": width,
        "NORMED": "norm_hh" in call.names,
        "ROWS": ROWS,
        "UNITS": plan.units,
        "DEPTH": plan.depth,
        "BLOCKS": plan.blocks,
        "MATH": "tf32" if tf32 else "ieee",
    }
    from rondel.engine.cuda import kernels  # needs Triton, which `tiling` has found

    kernel: Any = kernels.forward if d_after is None else kernels.backward
    with torch.cuda.device_of(state):
        for first in range(0, tiles, plan.tiles):
            kernel[plan.blocks, min(plan.tiles, tiles - first), directions](
                *arguments,
                rows,
                first,
                **constants,
                num_warps=8 if plan.depth > 32 else 4,
                num_stages=1,
                launch_cooperative_grid=plan.blocks > 1,
            )


def _cudnn_precision() -> str:
    backends: Any = torch.backends
    return backends.cudnn.rnn.fp32_precision
