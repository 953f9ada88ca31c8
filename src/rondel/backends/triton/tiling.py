"""How a step is divided among a GPU's blocks. It follows from sizes, never from T or N."""

import functools
import importlib.util
import os
from typing import Any, NamedTuple

import torch

from rondel.backends.call import Call
from rondel.backends.triton.layer import layer_program
from rondel.backends.triton.pieces import Division, Schedule, refusal
from rondel.backends.triton.source import ROWS, depth, padded
from rondel.ir.ops import Op
from rondel.ir.values import Program

_ONE_BLOCK = 64 << 10  # bytes of recurrent weights
_UNITS = (16, 32, 64, 128, 256)  # that a block may compute
_PRECISIONS = (torch.float32, torch.float16, torch.bfloat16)
_LONGEST_GRID = 65_535


class Device(NamedTuple):
    processors: int
    shared_bytes: int


class Tiling(NamedTuple):
    schedule: Schedule
    units: int  # that a block computes
    blocks: int  # that share a batch tile
    tiles: int  # of a launch, so that all blocks which share a barrier run at once

    @property
    def has_barrier(self) -> bool:
        return self.blocks > 1 and self.schedule.barriers > 0


def device_of(x: torch.Tensor) -> Device:
    if os.environ.get("TRITON_INTERPRET") == "1":
        return Device(16, 227 << 10)
    if not x.is_cuda:
        raise refusal(f"expected a CUDA device, got {x.device}")
    properties: Any = torch.cuda.get_device_properties(x.device)
    return Device(properties.multi_processor_count, properties.shared_memory_per_block_optin)


def tiling(call: Call) -> Tiling:
    """Returns the tiling of a built-in layer's forward pass."""
    return tilings(layer_program(call), call.x, call.precision, len(call.state[0]))[0]


def tilings(
    program: Program, x: torch.Tensor, precision: torch.dtype, directions: int
) -> list[Tiling]:
    """Returns those that should fit on the device of `x`, best first. Raises, with the reason, for
    none."""
    device = device_of(x)
    if precision not in _PRECISIONS:
        raise refusal(f"expected at most float32, got {precision}")
    if not _has_triton():
        raise refusal("Triton is not installed")
    alone, shared = _schedule(program, True), _schedule(program, False)
    span, candidates = alone.schedule.division.span, []
    if span <= _UNITS[-1] and alone.weights(padded(span)) * precision.itemsize <= _ONE_BLOCK:
        candidates.append((alone, Tiling(alone.schedule, padded(span), 1, _LONGEST_GRID)))
    for units in (units for units in _UNITS if units < span or units == _UNITS[0]):
        blocks = -(-span // units)
        tiles = device.processors // (blocks * directions)
        tiles = tiles if shared.schedule.barriers else _LONGEST_GRID
        candidates.append((shared, Tiling(shared.schedule, units, blocks, tiles)))
    fitting = [
        each
        for sized, each in candidates
        if each.tiles and sized.shared_bytes(each.units, precision) <= device.shared_bytes
    ]
    if not fitting:
        raise does_not_fit(program)
    return fitting


def does_not_fit(program: Program) -> RuntimeError:
    units = max(state.width for state in program.states)
    return refusal(
        f"the recurrent weights and states of {units} units do not fit on this GPU's chip"
    )


class _Sized(NamedTuple):
    schedule: Schedule
    depths: list[int]  # of each tile of a matrix that a block holds

    def weights(self, units: int) -> int:
        return units * sum(self.depths)

    def shared_bytes(self, units: int, precision: torch.dtype) -> int:
        """Returns an estimate: the weights, and an operand on its way to them. The compiler
        decides."""
        operand = ROWS * max(self.depths, default=0)
        return (self.weights(units) + operand) * precision.itemsize


@functools.lru_cache(512)
def _schedule(program: Program, alone: bool) -> _Sized:
    schedule = Schedule(Division(program), alone)
    operands = [each.value.args[0] for each in schedule.needs if each.value.op is Op.MATMUL]
    return _Sized(
        schedule, [depth(schedule, x) for x in operands for _ in schedule.operand_ranges(x)]
    )


@functools.cache
def _has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None
