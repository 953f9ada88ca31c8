"""Weights that are packed for the CPU kernels once, for many calls that need no gradient."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rondel import _core
from rondel.backends import dispatch
from rondel.backends.call import Call, check_lengths
from rondel.backends.cpu import native
from rondel.backends.cpu.isa import current_isa
from rondel.backends.selection import choose
from rondel.ir.quantization import Precision
from rondel.torch_private import transformed, version_of

Stamp = tuple[int, int, tuple[int, ...]] | None  # None where torch counts no changes


class _Entry(NamedTuple):
    packed: _core.Packed
    sources: list[Tensor]  # held, so that no other tensor gets their address
    stamps: list[Stamp]

    def fits(self, weights: Sequence[Tensor]) -> bool:
        """Weights that are computed in each call lie elsewhere each time, and are compared."""
        for weight, source, then in zip(weights, self.sources, self.stamps, strict=True):
            if then and _stamp(weight) == then:
                continue
            if (then and _stamp(source) != then) or not torch.equal(weight, source):
                return False
        return True


def _stamp(weight: Tensor) -> Stamp:
    return (
        None if weight.is_inference() else (weight.data_ptr(), version_of(weight), weight.stride())
    )


class PackedWeights:
    """A module's. They are packed again after any change that torch counts, which a write through
    `.data` is not: so only a frozen copy keeps them, and other modules borrow them for a while.

    Attributes:
        frozen: Whether they are a frozen copy's. Others are packed only at their second use.
    """

    def __init__(self, precision: Precision = "float32", frozen: bool = False) -> None:
        self.precision, self.frozen = precision, frozen
        self._entries: dict[Hashable, _Entry | None] = {}

    def __reduce__(self) -> tuple[object, ...]:
        return PackedWeights, (self.precision, self.frozen)

    def get(
        self, place: int, layout: _core.Layout, names: str, weights: Sequence[Tensor]
    ) -> _core.Packed | None:
        """Returns the packed weights, if they pay. `place` tells the layers of a stack apart."""
        isa = current_isa()
        key = place, layout, isa
        if not self.frozen and key not in self._entries:
            self._entries[key] = None
            return None
        entry = self._entries.get(key)
        if entry is None or not entry.fits(weights):
            packed = _core.Packed(layout, names, native.dense(weights), self.precision, isa)
            with torch.inference_mode(False):
                sources = [w.clone() if w.is_inference() else w.detach() for w in weights]
            entry = _Entry(packed, sources, list(map(_stamp, weights)))
            self._entries[key] = entry
        return entry.packed

    def run(self, call: Call, place: int) -> Sequence[Tensor]:
        """Runs a layer as `dispatch.run` does, on packed weights where it can."""
        if (
            dispatch.traced(call.inputs)
            or transformed()
            or torch.is_grad_enabled()
            or choose(call.x) is not native
        ):
            return dispatch.run(call)
        check_lengths(call.lengths, call.x.shape[0])
        weights = call.inputs[1 + len(call.state) :]
        packed = self.get(place, native.layout(call), call.names, weights)
        return native.forward(call, False, packed=packed)[0]
