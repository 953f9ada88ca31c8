"""A program's values in plain PyTorch, on any dtype and device, and differentiable to any order.

A value is a tensor that reshapes to [rows, width], or to [1, width] if all rows share it.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from rondel.ir.values import COMPARISONS, Block, Rule, Value, order, source

_CPU = torch.device("cpu")


class RowAxis(NamedTuple):
    """Where a tensor has the rows: its `axis` is [outer, rows, inner], flattened."""

    axis: int
    outer: int = 1

    def spread(self, x: Tensor) -> Tensor:
        """From [rows, *the shape for one row]."""
        split = x.unflatten(1 + self.axis, (self.outer, -1))
        return split.movedim(0, self.axis + 1).flatten(self.axis, self.axis + 2)

    def collect(self, x: Tensor, rows: int) -> Tensor:
        """To [rows, width]."""
        split = x.unflatten(self.axis, (self.outer, rows, -1))
        return split.movedim(self.axis + 1, 0).flatten(1)


class Argument(NamedTuple):
    """How a value becomes a tensor for one of torch's operators."""

    position: int  # among the value's arguments
    dtype: torch.dtype
    shape: tuple[int, ...]  # for one row
    rows: RowAxis | None
    window: tuple[int, tuple[int, ...]] | None  # its offset and strides in a shared value

    def tensor(self, x: Tensor, rows: int) -> Tensor:
        x = x if x.dtype == self.dtype else x.to(self.dtype)
        if self.rows:
            return self.rows.spread(x.reshape(-1, *self.shape).expand(rows, *self.shape))
        if self.window:
            return _window(x, self.shape, *self.window)
        return x if x.shape == self.shape else x.reshape(self.shape)


class Known(NamedTuple):
    """A tensor whose values are part of a trace, such as the indices of a permutation."""

    values: object  # as `tolist` gives them
    dtype: torch.dtype

    def tensor(self) -> Tensor:
        return torch.tensor(self.values, dtype=self.dtype, device="cpu")


class TorchCall(NamedTuple):
    """An operator that programs lack. It can stand only outside the loop, and is never stored."""

    operator: Callable[..., Any]
    args: tuple[
        Any, ...
    ]  # whatever the operator takes, with an Argument or a Known for each tensor
    kwargs: dict[str, Any]
    result: int | None  # which of several
    rows: RowAxis | None
    mutates: bool

    def __call__(self, values: Sequence[Tensor], rows: int, device: torch.device = _CPU) -> Tensor:
        """It was traced on the CPU, whatever the device."""

        def given(item: object) -> Any:
            if isinstance(item, Argument):
                return item.tensor(values[item.position], rows)
            if isinstance(item, list):
                return list(map(given, item))
            if isinstance(item, torch.device):
                return device
            return item.tensor().to(device) if isinstance(item, Known) else item

        args = list(map(given, self.args))
        if self.mutates:
            args[0] = args[0].clone()
        found = self.operator(*args, **{name: given(item) for name, item in self.kwargs.items()})
        found = found if self.result is None else found[self.result]
        return self.rows.collect(found, rows) if self.rows else found


def _window(x: Tensor, shape: Sequence[int], offset: int, strides: Sequence[int]) -> Tensor:
    if x.dim() == 2 and (x.shape[1], x.shape[0], 1, x.shape[1]) == (*shape, *strides):
        return x.T  # whose gradient, unlike as_strided's, costs nothing
    return x.contiguous().view(-1)[offset:].as_strided(shape, strides)


_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "where": lambda condition, a, b: torch.where(condition != 0, a, b),
    "equal": torch.eq,
    "softplus": F.softplus,
}


def evaluate(
    results: Sequence[Value], sources: Mapping[Value, Tensor], like: Tensor
) -> list[Tensor]:
    """Computes in the dtype and on the device of `like`."""
    found = dict(sources)
    compute_into(found, order(results), like)
    return [found[value] for value in results]


def compute_into(found: dict[Value, Tensor], ordered: Sequence[Value], like: Tensor) -> None:
    """Adds the values that `found` lacks. Each stands after its arguments."""
    for value in ordered:
        if value not in found:
            found[value] = _compute(value, [found[arg] for arg in value.args], like)


def _compute(value: Value, given: list[Tensor], like: Tensor) -> Tensor:
    if value.op == "torch":
        if value.shared:
            return value.attrs[0](given, 1, like.device)
        counts = (x.numel() // arg.width for x, arg in zip(given, value.args, strict=True))
        return value.attrs[0](given, max(counts), like.device)
    if value.op == "number":
        return like.new_tensor(value.attrs[0]).expand(1, value.width)
    if value.op == "detach":
        return given[0].detach()
    if value.op == "product":
        x, addend = (given[i].reshape(-1, value.args[i].width).to(like.dtype) for i in (0, 1))
        return _product(x, given[2:], value.attrs) + addend
    args = [x.reshape(-1, arg.width) for x, arg in zip(given, value.args, strict=True)]
    match value.op:
        case "slice":
            return args[0].narrow(1, value.attrs[0], value.width)
        case "join":
            rows = max(arg.shape[0] for arg in args)
            return torch.cat([arg.expand(rows, -1) for arg in args], 1)
        case "repeat":
            outer, times, inner = value.attrs
            return args[0].reshape(-1, outer, 1, inner).expand(-1, -1, times, -1)
        case "gather":
            return args[0][:, list(value.attrs)]
    return _arithmetic(value, [arg.to(like.dtype) for arg in args])


def _arithmetic(value: Value, args: list[Tensor]) -> Tensor:
    match value.op:
        case "sum":
            return args[0].reshape(-1, *value.attrs).sum(2)
        case "max":
            return args[0].reshape(-1, *value.attrs).amax(2)
        case "contract":
            groups, m, k, n, a_transposed, b_transposed = value.attrs
            a = args[0].reshape(-1, groups, *((k, m) if a_transposed else (m, k)))
            b = args[1].reshape(-1, groups, *((n, k) if b_transposed else (k, n)))
            return (a.mT if a_transposed else a) @ (b.mT if b_transposed else b)
        case "custom":
            rows = max(arg.shape[0] for arg in args)
            return _Custom.apply(value.attrs[0], *(arg.expand(rows, -1) for arg in args))
    result = (_FUNCTIONS.get(value.op) or getattr(torch, value.op))(*args)
    return result.to(args[0].dtype) if value.op in COMPARISONS else result


def _product(x: Tensor, weights: Sequence[Tensor], blocks: Sequence[Block]) -> Tensor:
    pieces = [
        x @ _window(w.to(x.dtype), (b.rows, b.columns), b.offset, (b.row_stride, b.column_stride))
        for w, b in zip(weights, blocks, strict=True)
    ]
    return torch.cat(pieces, 1) if len(pieces) > 1 else pieces[0]


class _Custom(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rule: Rule, result: Tensor, *others: Tensor) -> Tensor:
        result = result.clone()
        ctx.rule = rule
        ctx.save_for_backward(result, *others[len(rule.gradients) :])
        return result

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        given, gradients = [g, *ctx.saved_tensors], ctx.rule.gradients
        sources = named("argument", given, [x.shape[1] for x in given])
        found = [
            x.reshape(-1, gradient.width).expand(g.shape[0], -1)
            for x, gradient in zip(evaluate(gradients, sources, g), gradients, strict=True)
        ]
        return None, None, *found, *itertools.repeat(None, len(given) - 2)


def named(kind: str, tensors: Sequence[Tensor], widths: Sequence[int]) -> dict[Value, Tensor]:
    """The tensors as the sources of a kind."""
    return {source(kind, k, n): x for k, (x, n) in enumerate(zip(tensors, widths, strict=True))}
