"""A program as the CPU kernels take it. csrc/code.h says what each field means."""

import enum
from typing import NamedTuple

PAD = 16  # floats in the widest vector


def padded(width: int) -> int:
    return -(-width // PAD) * PAD


class Space(enum.IntEnum):
    SHARED = 0
    ROW = 1
    FRAME = 2
    RECORD = 3
    TEMPORARY = 4


class Phase(enum.IntEnum):
    ONCE = 0
    BEFORE = 1
    LOOP = 2
    AFTER = 3


class Place(NamedTuple):
    space: Space
    at: int

    def plus(self, offset: int) -> "Place":
        return Place(self.space, self.at + offset)


class Instruction(NamedTuple):
    op: str
    width: int
    to: Place
    operands: list[Place]
    numbers: tuple[int, ...] = ()


NativeBlock = tuple[int, int, int, int, int, int, int, int]


class Matrix(NamedTuple):
    rows: int
    columns: int
    blocks: tuple[NativeBlock, ...]


class Routine(NamedTuple):
    phases: list[list[Instruction]]
    matrices: list[Matrix]
    sizes: list[int]
    block: int
    carried: list[tuple[int, int]]  # the offset and the width of each part
    restart: int


class WeightGradient(NamedTuple):
    block: NativeBlock
    operand: Place
    d_result: Place


class Code(NamedTuple):
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    parameters: tuple[int, ...]
    state: int
    forward: Routine
    backward: Routine
    weight_gradients: list[WeightGradient]
    vector_gradients: list[tuple[int, int, int, int]]
