"""How a layer is divided among a GPU's blocks. It follows from sizes, never from T or N."""

import importlib.util
import os
from typing import Any, NamedTuple

import torch

from rondel.engine.call import Call

ROWS = 16  # of a batch tile: the fewest that a tensor core multiplies
_ONE_BLOCK = 64 << 10  # bytes of recurrent weights
_PRECISIONS = (torch.float32, torch.float16, torch.bfloat16)


class Device(NamedTuple):
    processors: int
    shared_bytes: int


class Tiling(NamedTuple):
    depth: int  # H, up to a power of two
    units: int  # that a block computes
    blocks: int  # that share a batch tile, and meet once a step
    tiles: int  # of a launch, so that all of its blocks run at once


def device_of(x: torch.Tensor) -> Device:
    if os.environ.get("TRITON_INTERPRET") == "1":
        return Device(8, 227 << 10)
    if not x.is_cuda:
        raise _refusal(f"expected a CUDA device, got {x.device}")
    found: Any = torch.cuda.get_device_properties(x.device)
    return Device(found.multi_processor_count, found.shared_memory_per_block_optin)


def tiling(call: Call) -> Tiling:
    """Raises, with the reason, for a call that the kernels cannot serve."""
    (directions, _, hidden), device = call.state[-1].shape, device_of(call.x)
    if call.precision not in _PRECISIONS:
        raise _refusal(f"expected at most float32, got {call.precision}")
    if not importlib.util.find_spec("triton"):
        raise _refusal("Triton is not installed")
    depth = max(1 << (hidden - 1).bit_length(), 16)
    matrices = len(call.split(call.inputs)[2][0]["weight_hh"]) // hidden + (
        "weight_hr" in call.names
    )
    column = matrices * depth * call.precision.itemsize  # the weights of one unit
    if column * depth <= _ONE_BLOCK:
        return Tiling(depth, depth, 1, 65_535)
    if call.cell == "gru_cho" or "weight_hr" in call.names or "norm_hh" in call.names:
        raise _refusal(
            f"layer_norm, proj_size and Cho's form need one block, which {hidden} units overflow"
        )
    for units in (16, 32):
        blocks = -(-hidden // units)
        # Backward holds the weights both ways round, and a tile of whole states.
        needed = 2 * column * units + 4 * ROWS * depth
        if blocks * directions <= device.processors and needed <= device.shared_bytes:
            return Tiling(depth, units, blocks, device.processors // (blocks * directions))
    raise _refusal(f"the recurrent weights of {hidden} units do not fit on this GPU's chip")


def _refusal(reason: str) -> RuntimeError:
    return RuntimeError(f"the cuda backend cannot serve: {reason}")
