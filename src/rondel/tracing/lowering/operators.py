"""Which of torch's operators a program can compute, and the way to the rule for each."""

import math
from collections.abc import Callable

import numpy as np
import torch

from rondel.backends.reference.evaluate import Known
from rondel.ir.ops import Op
from rondel.ir.values import Depends, Value, order, where
from rondel.tracing.entries import Entry, Window
from rondel.tracing.lowering.composites import COMPOSITES, Composites
from rondel.tracing.lowering.foreign import has_gradient
from rondel.tracing.lowering.formulas import (
    FORMULAS,
    FORMULAS_IN_FLOAT64,
    magnitude,
    trunc,
    truth,
    without_negative_zero,
)
from rondel.tracing.lowering.indexing import INDEXING
from rondel.tracing.lowering.integers import EXACT_UP_TO, Spans
from rondel.tracing.lowering.linalg import LINALG
from rondel.tracing.lowering.memory import Ids, Memory
from rondel.tracing.refusal import mixes_sequences

_FILLS = {"zeros": 0, "ones": 1, "empty": 0, "empty_strided": 0, "zero": 0}
# They only move elements, so running them on ids says where each went.
_MOVES = (
    *("cat", "stack", "clone", "flip", "roll", "repeat", "index", "index_select", "gather"),
    *("index_put", "index_copy", "slice_scatter", "select_scatter"),
)
_COPIES = ("_to_copy", "copy", "fill")
_MATMULS = ("mm", "bmm", "mv", "addmm", "baddbmm", "addmv")
# Programs hold truths as 1 and 0, and small integers as floats. These are exact on such.
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
_ON_TRUTHS = (
    *(*_COMPARISONS, "isnan", "isinf", "any", "all", "where", "masked_fill"),
    *("mul", "maximum", "minimum", "scatter", "index_put", *_COPIES),
    *(f"{kind}_{op}" for kind in ("logical", "bitwise") for op in ("not", "and", "or", "xor")),
)
_ON_INTEGERS = (
    *("where", "masked_fill", "add", "sub", "rsub", "neg", "mul", "abs", "sign", "clamp", "sum"),
    *("maximum", "minimum", "argmax", "argmin", "one_hot", "index_put", *_COPIES),
)
_MAY_GROW = ("add", "sub", "rsub", "mul", "sum")
_CHECKED_ON_INTEGERS = (
    *("add", "sub", "rsub", "mul", "remainder", "fmod", "floor_divide", "div", "sum"),
    *("clamp_min", "clamp_max", "relu", "amax", "amin", "_to_copy", *_COMPARISONS),
)
_INTEGERS = {torch.int32, torch.int64}
_UP_TO_FLOAT32 = {torch.bfloat16, torch.float16, torch.float32}


class Operators:
    def __init__(
        self,
        memory: Memory,
        composites: Composites,
        real: torch.dtype,
        holds_integers: bool = False,
    ) -> None:
        """`real` is the type of the program's floats. With `holds_integers` it computes on all
        integers, as no torch is around it."""
        self.memory, self.composites, self._holds_integers = memory, composites, holds_integers
        self._real, self._spans = real, Spans()
        self._formulas = FORMULAS if real == torch.float32 else FORMULAS_IN_FLOAT64

    def constant(self, entry: Entry) -> Ids | None:
        """Returns the number with which the operator fills its result, if it does."""
        name = entry.name.removeprefix("new_").removesuffix("_like")
        if name == "lift_fresh" and not isinstance(entry.args[0].values, list):
            value = entry.args[0].values
        elif name in ("full", "fill", "scalar_tensor") and not isinstance(entry.args[-1], Window):
            value = entry.args[-1]
        elif name in _FILLS:
            value = _FILLS[name]
        else:
            return None
        window = entry.results[0]
        assert window is not None
        if window.dtype.is_complex:
            return self.memory.number(value.real) if value in (0, 1) else None
        if window.dtype.is_floating_point:
            rounds = window.dtype.itemsize < self._real.itemsize
            return self.memory.number(
                torch.tensor(value, dtype=window.dtype, device="cpu").item() if rounds else value
            )
        return self._whole(value, window.dtype)

    def _whole(self, number: float, dtype: torch.dtype) -> Ids | None:
        """Returns the number as a tensor of integers or truths stores it, if a float holds that."""
        whole = bool(number) if dtype == torch.bool else int(number)
        return self.memory.number(whole) if abs(whole) < EXACT_UP_TO else None

    def lower(self, entry: Entry) -> list[Ids]:
        """Returns as many of its first results as a program can compute."""
        name, windows = entry.name, entry.windows
        assert entry.results[0] is not None
        dtype = entry.results[0].dtype
        if name in _MOVES and {w.dtype for w in windows} <= {dtype} and _only_moves(entry):
            return [self._move(entry)]
        if name in _COPIES and windows[-1].dtype == dtype:
            return [self.ids(windows[-1])]
        # Integers may be too large for a float, so torch keeps them if it can.
        in_loop = self._holds_integers or self._is_in_loop(entry)
        if not self._takes_dtypes(entry, dtype, in_loop):
            return []
        try:
            results = self._arithmetic(entry, dtype)
        except NotImplementedError:
            return []
        if not (self._holds_integers or self._is_exact(entry, dtype, results)):
            return []
        if dtype in _INTEGERS and name in ("neg", "mul", *_COPIES):
            return [self.composites.map(without_negative_zero, results[0])]
        without_indices = name in ("max", "min") and not in_loop
        return results[:1] if without_indices else results

    def lower_in_the_loop(self, entry: Entry) -> list[Ids]:
        """Lowers an operator that is left to torch wherever the next state does not need it."""
        floats = {w.dtype for w in entry.windows if has_gradient(w.dtype)}
        dtypes = {w.dtype for w in (*entry.windows, *entry.results) if w}
        try:
            if entry.name in _CHECKED_ON_INTEGERS and dtypes <= {*_INTEGERS, torch.bool}:
                return [self._checked_integers(entry)]
            if entry.name == "_to_copy" and not floats and dtypes - _UP_TO_FLOAT32 == {torch.bool}:
                return [self.ids(entry.args[0])]  # as any float holds a truth
            if entry.name in ("cat", "stack") and self._widens(entry):
                return [self._move(entry)]
            if entry.name == "topk" and floats == {self._real}:
                return self.composites.topk(self.ids(entry.args[0]), *entry.args[1:])
            if entry.name in LINALG and floats == {self._real}:
                args = [self.ids(arg) if isinstance(arg, Window) else arg for arg in entry.args]
                return LINALG[entry.name](self.composites, *args, **entry.kwargs)
            if entry.name in INDEXING and floats <= {self._real}:
                (result,) = INDEXING[entry.name](self.memory, self.composites, entry)
                if entry.windows[0].dtype in _INTEGERS:
                    self._require_exact(result)
                return [result]
        except NotImplementedError:
            pass
        return []

    def _widens(self, entry: Entry) -> bool:
        """Returns whether its result has the program's floats, which hold all of its operands."""
        held = {self._real, torch.bool, *_INTEGERS, *_UP_TO_FLOAT32}
        floats = [w and w.dtype for w in entry.results] == [self._real]
        return floats and all(window.dtype in held for window in entry.windows)

    def _checked_integers(self, entry: Entry) -> Ids:
        """Computes on integers of unknown size, such as a count, and checks that it is exact."""
        composites, dtype = self.composites, entry.results[0] and entry.results[0].dtype
        numbers = [arg for arg in entry.args if isinstance(arg, int | float)]
        plain = "alpha" not in entry.kwargs and (entry.name == "sum" or len(entry.args) <= 2)
        if not (dtype and plain) or any(abs(n) >= EXACT_UP_TO for n in numbers):
            raise NotImplementedError
        if dtype == torch.bool and entry.name not in _COMPARISONS:
            raise NotImplementedError
        result = self._arithmetic(entry, dtype)[0]
        operands = list(map(self.ids, entry.windows))
        if entry.name == "sum":
            operands = [composites.sum(composites.map(magnitude, operands[0]), *entry.args[1:])]
        self._require_exact(result, *operands)  # which a division by zero fails too
        return composites.map(without_negative_zero, result)

    def _require_exact(self, *integers: Ids) -> None:
        for x in integers:
            self.composites.require(self.composites.map(lambda v: magnitude(v) < EXACT_UP_TO, x))

    def _takes_dtypes(self, entry: Entry, dtype: torch.dtype, in_loop: bool) -> bool:
        """Returns whether floats can stand for its operands and for its result, which has this
        dtype."""
        windows = entry.windows
        floats = {w.dtype for w in windows if w.dtype.is_floating_point and w.shape}
        if dtype == torch.bool and floats - {self._real}:
            return False  # torch compares in their own type
        exact = _ON_TRUTHS if dtype == torch.bool else _ON_INTEGERS
        if dtype != self._real and entry.name not in exact:
            return False
        held = {self._real, torch.bool, *(_INTEGERS if in_loop else ())}
        # These are widened exactly.
        widened = {*_UP_TO_FLOAT32, torch.uint8} if dtype == self._real and in_loop else set()
        varying = {w.dtype for w in windows if not self.memory.is_shared(w)}
        is_real = not any(w.dtype.is_complex for w in windows)
        return is_real and dtype in held and varying <= held | widened

    def _is_in_loop(self, entry: Entry) -> bool:
        """Returns whether it reads the state, and no integer that torch computes after the loop."""
        memory = self.memory
        integers = [v for w in entry.windows if w.dtype in _INTEGERS for v in memory.values_of(w)]
        return any(memory.depends(window) & Depends.STATE for window in entry.windows) and not any(
            value.op is Op.TORCH and value.depends & Depends.STATE for value in order(integers)
        )

    def _is_exact(self, entry: Entry, dtype: torch.dtype, results: list[Ids]) -> bool:
        """Returns whether floats give what torch's integers do."""
        name, windows, memory, spans = entry.name, entry.windows, self.memory, self._spans
        if not (_compares_integers(entry) or dtype in _INTEGERS):
            return True
        if any(isinstance(arg, int) and abs(arg) >= EXACT_UP_TO for arg in entry.args):
            return False
        spans.note_truths(v for w in windows if w.dtype == torch.bool for v in memory.values_of(w))
        if name == "mul" and any(spans.are_small(memory.values_of(w), 1) for w in windows):
            return True
        if name in _MAY_GROW or (dtype == torch.int32 and windows[-1].dtype == torch.int64):
            return spans.are_small(memory.values_in(results[0]))
        if _orders_integer_tensors(entry):
            return any(spans.are_small(memory.values_of(window)) for window in windows)
        return True

    def _arithmetic(self, entry: Entry, dtype: torch.dtype) -> list[Ids]:
        name, args, composites = entry.name, entry.args, self.composites
        if name in _COPIES:
            return [self._cast(entry.windows[-1], dtype)]
        if dtype in _INTEGERS and name == "sum" and entry.windows[0].dtype.is_floating_point:
            raise NotImplementedError  # its `dtype` would round each term
        if name.startswith("bitwise") and any(w.dtype != torch.bool for w in entry.windows):
            return []
        if name == "constant_pad_nd":
            padded = torch.constant_pad_nd(torch.tensor(self.ids(args[0])), args[1], -1).numpy()
            return [np.where(padded < 0, self.memory.number(args[2] if args[2:] else 0), padded)]
        if name == "index_put" and _fills_by_mask(entry):
            x, mask, value = map(self.ids, (args[0], args[1][0], args[2]))
            mask = mask.reshape(*mask.shape, *[1] * (x.ndim - mask.ndim))
            return [composites.map(where, mask, value.reshape(()), x)]
        if name in ("masked_fill", "scatter") and not dtype.is_floating_point:
            return [self._fill_integers(entry, dtype)]
        if name in _MATMULS:
            return [self._matmul(entry)]
        if name == "_trilinear" and args[3:7] == ([1, 3], [0], [1, 2], [2, 3]):
            return [self._bilinear(*args[:3])]
        if name in FORMULAS:
            return [self._pointwise(self._formulas[name], entry)]
        if name in COMPOSITES:
            operands = [self.ids(arg) if isinstance(arg, Window) else arg for arg in args]
            results = getattr(composites, COMPOSITES[name])(*operands, **entry.kwargs)
            return list(results) if isinstance(results, list) else [results]
        return []

    def _fill_integers(self, entry: Entry, dtype: torch.dtype) -> Ids:
        """Lowers masked_fill and scatter, which cast their value to the tensor's dtype."""
        *args, value = entry.args
        new = self._cast(value, dtype) if isinstance(value, Window) else self._whole(value, dtype)
        if new is None:
            raise NotImplementedError
        new = self.composites.map(without_negative_zero, new)
        if entry.name == "masked_fill":
            return self.composites.map(where, self.ids(args[1]), new, self.ids(args[0]))
        x, axis, index = args
        return self.composites.scatter(self.ids(x), axis, self.ids(index), new, **entry.kwargs)

    def _cast(self, window: Window, dtype: torch.dtype) -> Ids:
        x = self.ids(window)
        if dtype == torch.bool:
            return self.composites.map(truth, x)
        if dtype == self._real or not window.dtype.is_floating_point:
            return x
        least = torch.iinfo(dtype).min  # which x86 gives for all that does not fit
        return self.composites.map(lambda v: where(magnitude(v) < -least, trunc(v), least), x)

    def ids(self, operand: Window | float) -> Ids:
        return (
            self.memory.read(operand)
            if isinstance(operand, Window)
            else self.memory.number(operand)
        )

    def _pointwise(self, formula: Callable[..., Value | None], entry: Entry) -> Ids:
        def apply(*operands: Value) -> Value | None:
            remaining = iter(operands)
            return formula(
                *(next(remaining) if isinstance(arg, Window) else arg for arg in entry.args),
                **entry.kwargs,
            )

        return self.composites.map(apply, *map(self.ids, entry.windows))

    def _move(self, entry: Entry) -> Ids:
        def tensor(item: object) -> object:
            if isinstance(item, list):
                return list(map(tensor, item))
            if isinstance(item, Window):
                return torch.from_numpy(self.memory.read(item))
            return item.tensor() if isinstance(item, Known) else item

        return entry.operator(*map(tensor, entry.args), **entry.kwargs).numpy()

    def _matmul(self, entry: Entry) -> Ids:
        *addend, a, b = entry.args
        assert entry.results[0] is not None
        if entry.name.endswith("mv"):
            b = b._replace(shape=(*b.shape, 1), strides=(*b.strides, 1))
        result = self._bmm(
            *(operand if len(operand.shape) == 3 else _with_batch(operand) for operand in (a, b))
        )
        result = result.reshape(entry.results[0].shape)
        alpha, beta = entry.kwargs.get("alpha", 1), entry.kwargs.get("beta", 1)
        if not addend or beta == 0:
            return self.composites.map(lambda v: v * alpha, result)
        return self.composites.map(
            lambda v, more: v * alpha + more * beta, result, self.ids(addend[0])
        )

    def _bmm(self, a: Window, b: Window) -> Ids:
        memory = self.memory
        if memory.is_shared(a) and not memory.is_shared(b):
            return self._bmm(_transposed(b), _transposed(a)).swapaxes(1, 2)
        left = self.ids(a)
        batch_axis = memory.one_sequence([left], self.composites.operator)[1]
        if batch_axis and batch_axis.axis == 0:
            return self.composites.bmm(left, self.ids(b))
        if (
            not memory.is_shared(b)
            and memory.one_sequence([self.ids(b)], self.composites.operator)[1]
        ):
            raise mixes_sequences(self.composites.operator)
        return self.composites.times_matrices(left, memory.shared(b), b.shape[2])

    def _bilinear(self, x: Window, weight: Window, y: Window) -> Ids:
        """Returns x W[o] y for each o."""
        outputs, first, second = weight.shape
        matrix = self.memory.strided(self.ids(weight).reshape(1, -1, second).swapaxes(1, 2) >> 2)
        halves = self.composites.times_matrices(self.ids(y)[None], matrix, outputs * first)
        halves = halves.reshape(-1, outputs, first)
        return self.composites.bmm(halves, self.ids(x)[..., None])[..., 0]


def _compares_integers(entry: Entry) -> bool:
    return entry.name in _COMPARISONS and not any(w.dtype.is_floating_point for w in entry.windows)


def _orders_integer_tensors(entry: Entry) -> bool:
    """Returns whether it compares integers with each other, which rounding could make equal."""
    if entry.name.startswith("arg"):
        return all(window.dtype in _INTEGERS for window in entry.windows)
    return _compares_integers(entry) and len(entry.windows) == 2


def _accumulates(entry: Entry) -> bool:
    return entry.name == "index_put" and any(entry.args[3:])


def _only_moves(entry: Entry) -> bool:
    """Returns whether it is known where each element goes, and none is added to another."""
    if not entry.name.startswith(("index", "gather")):
        return True
    indices = entry.args[1] if isinstance(entry.args[1], list) else [entry.args[2]]
    return not (_accumulates(entry) or any(isinstance(index, Window) for index in indices))


def _fills_by_mask(entry: Entry) -> bool:
    """Returns whether it is x[mask] = a number."""
    _, indices, value, *_ = entry.args
    mask = indices[0] if len(indices) == 1 else None
    return (
        isinstance(mask, Window)
        and mask.dtype == torch.bool
        and math.prod(value.shape) == 1
        and not _accumulates(entry)
    )


def _with_batch(window: Window) -> Window:
    return window._replace(shape=(1, *window.shape), strides=(0, *window.strides))


def _transposed(window: Window) -> Window:
    (batch, a, b), (stride, down, across) = window.shape, window.strides
    return window._replace(shape=(batch, b, a), strides=(stride, across, down))
