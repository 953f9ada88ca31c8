"""From a tape to a program, an entry at a time."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from rondel.engine.evaluate import Known, RowAxis
from rondel.program.values import Program, Value, detach, source, where
from rondel.tracing.composites import COMPOSITES, Composites
from rondel.tracing.example import Example, RowSpec
from rondel.tracing.foreign import foreign_values, varying_axis
from rondel.tracing.formulas import FORMULAS
from rondel.tracing.memory import Ids, Memory
from rondel.tracing.noise import NOISES, Noise
from rondel.tracing.refusal import Unfusable, mixes_rows
from rondel.tracing.rules import lower_function
from rondel.tracing.tape import CustomFunction, Entry, Tape, Window

_FILLS = {"zeros": 0, "ones": 1, "empty": 0, "empty_strided": 0, "zero": 0}
# They only move elements, so running them on ids says where each went.
_MOVES = frozenset(
    """cat stack clone flip roll repeat index index_select gather index_put index_copy
    slice_scatter select_scatter""".split()
)
_MATRIX_PRODUCTS = frozenset("mm bmm mv addmm baddbmm addmv".split())
_TRUTHS = frozenset(
    "lt le gt ge eq ne isnan isinf where masked_fill mul maximum minimum any all".split()
)

Result = Ids | Value | None


class Lowered(NamedTuple):
    """A whole step. Its weights are the tape's leaves, and its inputs the frame and the noises."""

    program: Program
    noises: tuple[Noise, ...]
    outputs: tuple[RowSpec, ...]


class Lowering:
    """`other` is the same step on another number of rows, which shows what depends on that."""

    def __init__(self, example: Example, tape: Tape, other: Tape) -> None:
        self.memory = Memory(tape.rows, torch.is_grad_enabled())
        self.composites = Composites(self.memory)
        self.origins: dict[Value, tuple[str, str]] = {}  # the operator and line of foreign values
        self._example, self._tape, self._other = example, tape, other
        self._noises: list[Noise] = []

    def run(self) -> Lowered:
        tape, memory = self._tape, self.memory
        widths: dict[str, list[int]] = {"input": [], "state": [], "constant": []}
        for (kind, k, spec), window in zip(self._example.specs(), tape.given, strict=True):
            widths[kind].append(math.prod(spec.shape))
            value = source(kind, k, widths[kind][-1])
            value = value if spec.dtype.is_floating_point else detach(value)
            memory.define(window, memory.ids(memory.floats(value, (1, *spec.shape)), RowAxis(0)))
        weights = tuple(math.prod(window.shape) for window in tape.leaf_windows)
        for k, window in enumerate(tape.leaf_windows):
            value = source("weight", k, weights[k])
            memory.define(
                window, value if window.tracked or not torch.is_grad_enabled() else detach(value)
            )
        self.lower_all(tape.entries, self._other.entries)

        count = len(tape.result.outputs)
        specs = tuple(RowSpec(window.shape[1:], window.dtype) for window in tape.results)
        if specs[count:] != self._example.states:
            raise Unfusable(
                "its new state has other shapes or dtypes than the old one",
                "give it a first state like those that it returns",
            )
        results = list(map(self._result, tape.results))
        inputs = (*widths["input"], *(noise.width for noise in self._noises))
        program = Program(
            inputs,
            tuple(widths["constant"]),
            weights,
            tuple(results[:count]),
            tuple(results[count:]),
        )
        return Lowered(program, tuple(self._noises), specs[:count])

    def lower_all(
        self, entries: Sequence[Entry | CustomFunction], others: Sequence[Entry | CustomFunction]
    ) -> None:
        if [own.name for own in entries] != [own.name for own in others]:
            raise depends_on_rows()
        for entry, other in zip(entries, others, strict=True):
            self.composites.operator, line = (
                entry.name.strip("_"),
                self._tape.lines.get(id(entry), ""),
            )
            try:
                if isinstance(entry, Entry) and isinstance(other, Entry):
                    self._store(entry, self._lower(entry, other, line))
                elif isinstance(entry, CustomFunction) and isinstance(other, CustomFunction):
                    lower_function(
                        entry,
                        self.memory,
                        self.composites,
                        lambda a=entry, b=other: self.lower_all(a.backward, b.backward),
                    )
            except Unfusable as refusal:
                raise refusal.at(line) from None

    def _result(self, window: Window) -> Value:
        if window.shape[:1] != (self.memory.rows,):
            raise Unfusable(
                "it returns a tensor whose first axis is not the rows", "put the rows first"
            )
        (floats,), _ = self.memory.one_row([self.memory.read(window)], "its result", RowAxis(0))
        return self.memory.value(floats)

    def _store(self, entry: Entry, results: Sequence[Result]) -> None:
        for window, result in zip(entry.results, results, strict=False):
            if window is None or result is None:
                continue
            if not entry.mutates:
                self.memory.define(window, result)
            elif self.memory.loses_gradient(window):
                raise Unfusable(
                    f"{entry.name}_ changes a tensor behind autograd's back",
                    "write x + (changed - x).detach()",
                )
            else:
                self.memory.write(window, result)

    def _lower(self, entry: Entry, other: Entry, line: str) -> Sequence[Result]:
        if (constant := self._constant(entry)) is not None:
            return [constant]
        if torch.Tag.nondeterministic_seeded in entry.operator.tags and entry.name in NOISES:
            return [self._noise(entry, other)]
        shared = all(map(self.memory.is_shared, entry.windows))
        fixed = [w and w.shape for w in entry.results] == [w and w.shape for w in other.results]
        found: list[Result] = []
        if not (shared and fixed):
            found = self._natively(entry)
        if len(found) < len(entry.results):
            # What the program has no operation for is left to torch, outside the loop.
            rest = foreign_values(entry, other, self.memory, len(found))
            self.origins |= {value: (self.composites.operator, line) for value, _ in rest}
            found += [ids for _, ids in rest]
        return found

    def _constant(self, entry: Entry) -> Ids | None:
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
        if window.dtype.is_floating_point:
            return self.memory.number(value)
        whole = bool(value) if window.dtype == torch.bool else int(value)
        return self.memory.number(whole) if abs(whole) < 2**24 else None

    def _noise(self, entry: Entry, other: Entry) -> Ids:
        window, memory = entry.results[0], self.memory
        assert window is not None and other.results[0] is not None
        rows = varying_axis(window, other.results[0], memory.rows, entry.name)
        shape = tuple(
            n // memory.rows if rows and axis == rows.axis else n
            for axis, n in enumerate(window.shape)
        )
        method, numbers, formula, operands = NOISES[entry.name](entry)
        if window.dtype not in (torch.float32, torch.bool):
            raise Unfusable(f"{entry.name} draws {window.dtype} numbers", "draw float32 ones")
        noise = Noise(method, numbers, shape, rows)
        value = detach(source("input", len(self._example.inputs) + len(self._noises), noise.width))
        self._noises.append(noise)
        return self.composites.map(
            formula, memory.ids(memory.floats(value, shape), rows), *map(self._ids, operands)
        )

    def _natively(self, entry: Entry) -> list[Result]:
        """As many of its first results as a program can compute."""
        name, windows = entry.name, entry.windows
        assert entry.results[0] is not None
        dtype, kinds = (
            entry.results[0].dtype,
            {w.dtype for w in windows if not self.memory.is_shared(w)},
        )
        if (
            name in _MOVES
            and {w.dtype for w in windows} <= {dtype}
            and not entry.args[3:4] == (True,)
        ):
            return [self._move(entry)]
        if name in ("_to_copy", "copy", "fill") and windows[-1].dtype == dtype:
            return [self._ids(windows[-1])]
        if not kinds | {dtype} <= {torch.float32, torch.bool}:
            return []
        try:
            return self._arithmetic(entry, dtype)
        except NotImplementedError:
            return []

    def _arithmetic(self, entry: Entry, dtype: torch.dtype) -> list[Result]:
        name, args, composites = entry.name, entry.args, self.composites
        if name in ("_to_copy", "copy", "fill"):
            x = self._ids(entry.windows[-1])
            return [composites.map(FORMULAS["to_bool"], x) if dtype == torch.bool else x]
        if (
            dtype == torch.bool
            and name not in _TRUTHS
            and not name.startswith(("logical", "bitwise"))
        ):
            return []
        if name == "constant_pad_nd":
            padded = torch.constant_pad_nd(torch.tensor(self._ids(args[0])), args[1], -1).numpy()
            return [np.where(padded < 0, self.memory.number(args[2] if args[2:] else 0), padded)]
        if name == "index_put" and _fills_by_mask(entry):
            x, (mask,), value = self._ids(args[0]), args[1], self._ids(args[2]).reshape(())
            return [
                composites.map(
                    where,
                    self._ids(mask).reshape(*mask.shape, *[1] * (x.ndim - len(mask.shape))),
                    value,
                    x,
                )
            ]
        if name in _MATRIX_PRODUCTS:
            return [self._matrix_product(entry)]
        if name == "_trilinear" and args[3:7] == ([1, 3], [0], [1, 2], [2, 3]):
            return [self._bilinear(*args[:3])]
        if name in FORMULAS:
            return [self._pointwise(FORMULAS[name], entry)]
        if name in COMPOSITES:
            given = [self._ids(own) if isinstance(own, Window) else own for own in args]
            found = COMPOSITES[name](composites, *given, **entry.kwargs)
            return list(found) if isinstance(found, list) else [found]
        return []

    def _ids(self, own: Window | float) -> Ids:
        return self.memory.read(own) if isinstance(own, Window) else self.memory.number(own)

    def _pointwise(self, formula: Callable[..., Value | None], entry: Entry) -> Ids:
        def apply(*operands: Value) -> Value | None:
            found = iter(operands)
            return formula(
                *(next(found) if isinstance(own, Window) else own for own in entry.args),
                **entry.kwargs,
            )

        return self.composites.map(apply, *map(self._ids, entry.windows))

    def _move(self, entry: Entry) -> Ids:
        def tensor(own: object) -> object:
            if isinstance(own, list):
                return list(map(tensor, own))
            if isinstance(own, Window):
                return torch.from_numpy(self.memory.read(own))
            return own.tensor() if isinstance(own, Known) else own

        return entry.operator(*map(tensor, entry.args), **entry.kwargs).numpy()

    def _matrix_product(self, entry: Entry) -> Ids:
        *addend, a, b = entry.args
        assert entry.results[0] is not None
        if entry.name.endswith("mv"):
            b = b._replace(shape=(*b.shape, 1), strides=(*b.strides, 1))
        result = self._bmm(*(own if len(own.shape) == 3 else _with_batch(own) for own in (a, b)))
        result = result.reshape(entry.results[0].shape)
        alpha, beta = entry.kwargs.get("alpha", 1), entry.kwargs.get("beta", 1)
        if not addend or beta == 0:
            return self.composites.map(lambda own: own * alpha, result)
        return self.composites.map(
            lambda own, more: own * alpha + more * beta, result, self._ids(addend[0])
        )

    def _bmm(self, a: Window, b: Window) -> Ids:
        memory = self.memory
        if memory.is_shared(a) and not memory.is_shared(b):
            return self._bmm(_transposed(b), _transposed(a)).swapaxes(1, 2)
        left = self._ids(a)
        rows = memory.one_row([left], self.composites.operator)[1]
        if rows and rows.axis == 0:
            return self.composites.bmm(left, self._ids(b))
        if not memory.is_shared(b) and memory.one_row([self._ids(b)], self.composites.operator)[1]:
            raise mixes_rows(self.composites.operator)
        return self.composites.times_matrices(left, memory.shared(b), b.shape[2])

    def _bilinear(self, x: Window, weight: Window, y: Window) -> Ids:
        """x W[o] y for each o."""
        outputs, first, second = weight.shape
        matrix = self.memory.strided(self._ids(weight).reshape(1, -1, second).swapaxes(1, 2) >> 2)
        halves = self.composites.times_matrices(self._ids(y)[None], matrix, outputs * first)
        return self.composites.bmm(halves.reshape(-1, outputs, first), self._ids(x)[..., None])[
            ..., 0
        ]


def depends_on_rows() -> Unfusable:
    return Unfusable(
        "what it computes depends on the number of rows", "use that number for shapes only"
    )


def _fills_by_mask(entry: Entry) -> bool:
    """x[mask] = a number."""
    _, indices, value, *accumulate = entry.args
    mask = indices[0] if len(indices) == 1 else None
    return (
        isinstance(mask, Window)
        and mask.dtype == torch.bool
        and math.prod(value.shape) == 1
        and not any(accumulate)
    )


def _with_batch(window: Window) -> Window:
    return window._replace(shape=(1, *window.shape), strides=(0, *window.strides))


def _transposed(window: Window) -> Window:
    (batch, a, b), (stride, down, across) = window.shape, window.strides
    return window._replace(shape=(batch, b, a), strides=(stride, across, down))
