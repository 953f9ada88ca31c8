"""A program's values in plain PyTorch, on any dtype and device, and differentiable to any order.

A value is a tensor that reshapes to [batch, width], or to [1, width] if all sequences share it.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rondel.backends.batch_axis import BatchAxis
from rondel.backends.reference.ops import CODE_FOR_OP
from rondel.ir.ops import Axis, Bmm, Op, Rule
from rondel.ir.values import Value, is_number, order, source

_CPU = torch.device("cpu")


class Argument(NamedTuple):
    """How a value becomes a tensor for one of torch's operators."""

    position: int  # among the value's arguments
    dtype: torch.dtype
    shape: tuple[int, ...]  # for one sequence
    batch_axis: BatchAxis | None
    window: tuple[int, tuple[int, ...]] | None  # its offset and strides in a shared value

    def tensor(self, x: Tensor, batch: int) -> Tensor:
        x = x if x.dtype == self.dtype else x.to(self.dtype)
        if self.batch_axis:
            return self.batch_axis.spread(x.reshape(-1, *self.shape).expand(batch, *self.shape))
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
    batch_axis: BatchAxis | None
    mutates: bool
    mapped: tuple[int, ...] = ()  # without any batch axis: the width of each value, or 0 if shared

    @property
    def name(self) -> str:
        return self.operator.overloadpacket.__name__  # type: ignore[attr-defined]

    def __call__(self, values: Sequence[Tensor], batch: int, device: torch.device = _CPU) -> Tensor:
        """It was traced on the CPU, whatever the device."""
        if self.mapped:
            frames = [
                x.reshape(-1, self.mapped[k]).expand(batch, -1) if self.mapped[k] else x
                for k, x in enumerate(values)
            ]
            alone = self._replace(mapped=())
            axes = tuple(0 if width else None for width in self.mapped)
            return torch.vmap(lambda *each: alone(each, 1, device), axes)(*frames).reshape(
                batch, -1
            )

        def resolved(item: object) -> Any:
            if isinstance(item, Argument):
                return item.tensor(values[item.position], batch)
            if isinstance(item, list):
                return list(map(resolved, item))
            if isinstance(item, torch.device):
                return device
            return item.tensor().to(device) if isinstance(item, Known) else item

        args = list(map(resolved, self.args))
        if self.mutates:
            args[0] = args[0].clone()
        result = self.operator(
            *args, **{name: resolved(item) for name, item in self.kwargs.items()}
        )
        result = result if self.result is None else result[self.result]
        return self.batch_axis.collect(result, batch) if self.batch_axis else result


def _window(x: Tensor, shape: Sequence[int], offset: int, strides: Sequence[int]) -> Tensor:
    if x.dim() == 2 and (x.shape[1], x.shape[0], 1, x.shape[1]) == (*shape, *strides):
        return x.T  # whose gradient, unlike as_strided's, costs nothing
    return x.contiguous().view(-1)[offset:].as_strided(shape, strides)


def evaluate(
    results: Sequence[Value], sources: Mapping[Value, Tensor], like: Tensor
) -> list[Tensor]:
    """Computes in the dtype and on the device of `like`."""
    tensors = dict(sources)
    compute_into(tensors, order(results), like)
    return [tensors[value] for value in results]


def compute_into(tensors: dict[Value, Tensor], ordered: Sequence[Value], like: Tensor) -> None:
    """Adds the values that `tensors` lacks. Each stands after its arguments."""
    for value in ordered:
        if value not in tensors:
            compute = _ON_ANY_SHAPE.get(value.op, _on_vectors)
            tensors[value] = compute(value, [tensors[arg] for arg in value.args], like)


def _on_vectors(value: Value, tensors: list[Tensor], like: Tensor) -> Tensor:
    args = [x.reshape(-1, arg.width) for x, arg in zip(tensors, value.args, strict=True)]
    if pointwise := CODE_FOR_OP.get(value.op):
        return pointwise(*[arg.to(like.dtype) for arg in args])
    match value.op:
        case Op.SLICE:
            return args[0].narrow(1, value.start, value.width)
        case Op.JOIN:
            batch = max(arg.shape[0] for arg in args)
            return torch.cat([arg.expand(batch, -1) for arg in args], 1)
        case Op.REPEAT:
            outer, times, inner = value.attributes(Axis)
            return args[0].reshape(-1, outer, 1, inner).expand(-1, -1, times, -1)
        case Op.GATHER:
            return args[0][:, list(value.indices)]
    return _arithmetic(value, [arg.to(like.dtype) for arg in args])


def _arithmetic(value: Value, args: list[Tensor]) -> Tensor:
    match value.op:
        case Op.SUM:
            return args[0].reshape(-1, *value.attributes(Axis)).sum(2)
        case Op.MAX:
            return args[0].reshape(-1, *value.attributes(Axis)).amax(2)
        case Op.BMM:
            groups, m, k, n, a_transposed, b_transposed = value.attributes(Bmm)
            a = args[0].reshape(-1, groups, *((k, m) if a_transposed else (m, k)))
            b = args[1].reshape(-1, groups, *((n, k) if b_transposed else (k, n)))
            return (a.mT if a_transposed else a) @ (b.mT if b_transposed else b)
        case Op.CUSTOM:
            batch = max(arg.shape[0] for arg in args)
            return _Custom.apply(value.attributes(Rule), *(arg.expand(batch, -1) for arg in args))
    raise NotImplementedError(value.op)


def _call_torch(value: Value, tensors: list[Tensor], like: Tensor) -> Tensor:
    call = value.attrs
    assert isinstance(call, TorchCall)
    if value.shared:
        return call(tensors, 1, like.device)
    counts = (x.numel() // arg.width for x, arg in zip(tensors, value.args, strict=True))
    return call(tensors, max(counts), like.device)


def _matmul(value: Value, tensors: list[Tensor], like: Tensor) -> Tensor:
    x = tensors[0].reshape(-1, value.args[0].width).to(like.dtype)
    blocks = [
        _window(w.to(x.dtype), (b.rows, b.columns), b.offset, (b.row_stride, b.column_stride))
        for w, b in zip(tensors[2:], value.blocks, strict=True)
    ]
    y = x @ (torch.cat(blocks, 1) if len(blocks) > 1 else blocks[0])
    return y if is_number(value.args[1], 0) else y + tensors[1].reshape(-1, value.width).to(y.dtype)


def _number(value: Value, _: list[Tensor], like: Tensor) -> Tensor:
    """It is made on the device, as a copy from the host makes a GPU wait."""
    one = torch.ones((), dtype=like.dtype, device=like.device)
    return (one * value.number).expand(1, value.width)


# These take their operands as they lie, and all others as [batch, width].
_ON_ANY_SHAPE: dict[Op, Callable[[Value, list[Tensor], Tensor], Tensor]] = {
    Op.TORCH: _call_torch,
    Op.NUMBER: _number,
    Op.DETACH: lambda value, tensors, _: tensors[0].detach(),
    Op.MATMUL: _matmul,
}


class _Custom(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rule: Rule, result: Tensor, *others: Tensor) -> Tensor:
        result = result.clone()
        ctx.rule = rule
        ctx.save_for_backward(result, *others[len(rule.gradients) :])
        return result

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        arguments, gradients = [g, *ctx.saved_tensors], ctx.rule.gradients
        sources = named(Op.ARGUMENT, arguments, [x.shape[1] for x in arguments])
        grads = [
            x.reshape(-1, gradient.width).expand(g.shape[0], -1)
            for x, gradient in zip(evaluate(gradients, sources, g), gradients, strict=True)
        ]
        return None, None, *grads, *itertools.repeat(None, len(arguments) - 2)


def named(kind: Op, tensors: Sequence[Tensor], widths: Sequence[int]) -> dict[Value, Tensor]:
    """Returns the tensors as the sources of a kind."""
    return {source(kind, k, n): x for k, (x, n) in enumerate(zip(tensors, widths, strict=True))}
