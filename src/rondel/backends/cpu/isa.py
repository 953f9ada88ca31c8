"""The instruction set that the compiled kernels use."""

import functools
import os

from rondel import _core
from rondel.errors import RondelError


@functools.cache
def current_isa() -> str:
    """Returns the best one that this processor runs, unless RONDEL_ISA names another."""
    supported = _core.supported_isas()
    isa = os.environ.get("RONDEL_ISA") or supported[0]
    if isa not in supported:
        raise RondelError(f"RONDEL_ISA is {isa!r}, but this machine runs {', '.join(supported)}")
    return isa


def has_bfloat16() -> bool:
    """Whether the kernels can multiply in it."""
    return _core.has_bfloat16(current_isa())


def bfloat16_is_faster() -> bool:
    """Whether bfloat16 pays, which has been measured only on AMD's processors."""
    return has_bfloat16() and _core.is_amd(current_isa())
