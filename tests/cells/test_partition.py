"""What each target's kernel gets of a step, and what is left to torch."""

from rondel.backends.cpu.ops import TARGET as CPU
from rondel.backends.triton.ops import TARGET as GPU
from rondel.ir.built_in import times_matrix
from rondel.ir.ops import Op
from rondel.ir.partition import partition
from rondel.ir.values import SOURCES, Program, order, source

X, H, SCALE = (source(kind, 0, 2) for kind in (Op.INPUT, Op.STATE, Op.CONSTANT))
GAIN, MATRIX = source(Op.WEIGHT, 0, 2), source(Op.WEIGHT, 1, 4)
NEW = (times_matrix(X, MATRIX, 0, 2) + H * GAIN.apply(Op.EXP)).apply(Op.TANH) / SCALE.apply(Op.LOG)
STEP = Program((2,), (2,), (2, 4), (NEW.apply(Op.SIN),), (NEW,))


def operators(values):
    return {value.op for value in order(values)} - {*SOURCES, Op.NUMBER}


def test_the_cpu_leaves_to_torch_what_is_computed_once_a_call():
    parts = partition(STEP, CPU)
    assert operators(parts.weights) == {Op.EXP} and operators(parts.constants) == {Op.LOG}
    assert not operators([*parts.inputs, *parts.outputs])
    assert operators(parts.kernel.results) == {Op.MATMUL, Op.MUL, Op.ADD, Op.TANH, Op.DIV, Op.SIN}


def test_a_gpu_takes_only_the_recurrence():
    parts = partition(STEP, GPU)
    assert operators(parts.inputs) == {Op.MATMUL} and operators(parts.outputs) == {Op.SIN}
    assert operators(parts.kernel.results) == {Op.MUL, Op.ADD, Op.TANH, Op.DIV}


def test_a_target_decides_by_operator():
    parts = partition(STEP, GPU._replace(on_weights={Op.EXP}, on_outputs={Op.SIN}))
    assert not operators([*parts.weights, *parts.outputs])
    assert operators(parts.kernel.results) >= {Op.EXP, Op.SIN}
