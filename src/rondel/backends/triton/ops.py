"""Triton's expression for each pointwise operator. Functions without `tl.` are in kernels.py."""

from rondel.ir.ops import Op
from rondel.ir.partition import Target

CODE_FOR_OP = {
    Op.ADD: "{0} + {1}",
    Op.SUB: "{0} - {1}",
    Op.MUL: "{0} * {1}",
    Op.DIV: "tl.div_rn({0}, {1})",
    Op.POW: "power({0}, {1})",
    Op.FMOD: "fmod({0}, {1})",
    Op.LERP: "lerp({0}, {1}, {2})",
    Op.ABS: "tl.abs({0})",
    Op.FLOOR: "tl.floor({0})",
    Op.ROUND: "nearest({0})",
    Op.MAXIMUM: "maximum({0}, {1})",
    Op.MINIMUM: "minimum({0}, {1})",
    Op.LESS: "tl.where({0} < {1}, 1.0, 0.0)",
    Op.LESS_EQUAL: "tl.where({0} <= {1}, 1.0, 0.0)",
    Op.EQUAL: "tl.where({0} == {1}, 1.0, 0.0)",
    Op.WHERE: "tl.where({0} != 0, {1}, {2})",
    Op.SQRT: "tl.sqrt_rn({0})",
    Op.EXP: "tl.exp({0})",
    Op.EXPM1: "expm1({0})",
    Op.LOG: "tl.log({0})",
    Op.LOG1P: "log1p({0})",
    Op.SIN: "tl.sin({0})",
    Op.COS: "tl.cos({0})",
    Op.ASIN: "atan(tl.div_rn({0}, tl.sqrt_rn((1 - {0}) * (1 + {0}))))",
    Op.ATAN: "atan({0})",
    Op.ERF: "tl.erf({0})",
    Op.ERFC: "erfc({0})",
    Op.RELU: "tl.where({0} < 0, 0.0, {0})",
    Op.SOFTPLUS: "softplus({0})",
    Op.SIGMOID: "sigmoid({0})",
    Op.TANH: "tanh({0})",
    Op.MAXIMUM_BACK: "tl.where({1} < {2}, 0.0, tl.where({1} == {2}, {0} * 0.5, {0}))",
    Op.RELU_BACK: "tl.where({1} <= 0, 0.0, {0})",
    Op.SIGMOID_BACK: "{0} * {1} * (1 - {1})",
    Op.TANH_BACK: "{0} * (1 - {1} * {1})",
}
# torch's large operators are quickest on a GPU, so the kernel gets only the recurrence.
_READ_IN_PLACE = {Op.NUMBER, Op.SLICE, Op.REPEAT}
TARGET = Target(
    on_weights=_READ_IN_PLACE,
    on_constants=_READ_IN_PLACE,
    on_inputs=_READ_IN_PLACE,
    on_outputs=set(),
)
