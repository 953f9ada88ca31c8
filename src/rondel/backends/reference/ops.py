"""torch's function for each pointwise operator."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from rondel.ir.ops import Op


def _as_floats(compare: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    return lambda a, b: compare(a, b).to(a.dtype)


CODE_FOR_OP: dict[Op, Callable[..., Tensor]] = {
    Op.ADD: torch.add,
    Op.SUB: torch.sub,
    Op.MUL: torch.mul,
    Op.DIV: torch.div,
    Op.POW: torch.pow,
    Op.FMOD: torch.fmod,
    Op.LERP: torch.lerp,
    Op.ABS: torch.abs,
    Op.FLOOR: torch.floor,
    Op.ROUND: torch.round,
    Op.MAXIMUM: torch.maximum,
    Op.MINIMUM: torch.minimum,
    Op.LESS: _as_floats(torch.lt),
    Op.LESS_EQUAL: _as_floats(torch.le),
    Op.EQUAL: _as_floats(torch.eq),
    Op.WHERE: lambda condition, a, b: torch.where(condition != 0, a, b),
    Op.SQRT: torch.sqrt,
    Op.EXP: torch.exp,
    Op.EXPM1: torch.expm1,
    Op.LOG: torch.log,
    Op.LOG1P: torch.log1p,
    Op.SIN: torch.sin,
    Op.COS: torch.cos,
    Op.ASIN: torch.asin,
    Op.ATAN: torch.atan,
    Op.ERF: torch.erf,
    Op.ERFC: torch.erfc,
    Op.RELU: torch.relu,
    Op.SOFTPLUS: F.softplus,
    Op.SIGMOID: torch.sigmoid,
    Op.TANH: torch.tanh,
}
