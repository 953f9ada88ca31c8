"""Comparing `rondel.Recurrent` with the loop that its user would write, in float64."""

import copy

import torch
from compare import assert_close, units_apart
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map, tree_structure

import rondel


class Step(nn.Module):
    """A cell from a function of (cell, frame, state, *constants). Tuples become parameters."""

    def __init__(self, step, **members):
        super().__init__()
        self.step = step
        for name, own in members.items():
            random = isinstance(own, tuple)
            setattr(
                self,
                name,
                nn.Parameter(torch.randn(own) / max(own[-1:] or [1]) ** 0.5) if random else own,
            )

    def forward(self, *arguments):
        return self.step(self, *arguments)


def plain_loop(cell, input, state, *constants, lengths=None, resets=None, reverse=False):
    """Each row by itself, so that nothing here masks or pads."""
    steps, rows = tree_leaves(input)[0].shape[:2]
    outputs, finals = [], []
    for row in range(rows):

        def of_row(tree, row=row):
            return tree_map(lambda x: x[row : row + 1], tree)

        own, shown = of_row(state), {}
        fixed = [
            of_row(c) if torch.is_tensor(c) and c.shape[:1] == (rows,) else c for c in constants
        ]
        length = steps if lengths is None else int(lengths[row])
        for t in range(length)[:: -1 if reverse else 1]:
            if resets is not None and t + reverse < length and resets[t + reverse, row]:
                own = (
                    cell.initial_state(1)
                    if hasattr(cell, "initial_state")
                    else tree_map(torch.zeros_like, own)
                )
            shown[t], own = _step(cell, of_row(tree_map(lambda x, t=t: x[t], input)), own, fixed)
        like = _step(cell, of_row(tree_map(lambda x: x[0], input)), own, fixed)[0]
        frames = [shown.get(t, tree_map(torch.zeros_like, like)) for t in range(steps)]
        outputs.append(tree_map(lambda *each: torch.stack(each), *frames))
        finals.append(own)
    return (
        tree_map(lambda *each: torch.cat(each, 1), *outputs),
        tree_map(lambda *each: torch.cat(each), *finals),
    )


def _step(cell, frame, state, constants):
    return as_output_and_state(cell(frame, state, *constants), state)


def as_output_and_state(result, state):
    if tree_structure(result) == tree_structure(state):
        return tree_leaves(result)[0], result
    return result


def _has_gradient(own):
    return torch.is_tensor(own) and (own.is_floating_point() or own.is_complex())


def in_precision(tree, dtype):
    """Modules change in place. Unlike `to`, this keeps complex numbers complex."""

    def cast(own):
        if isinstance(own, nn.Module):
            return own._apply(cast)
        if not _has_gradient(own):
            return own
        return own.to(dtype.to_complex() if own.is_complex() else dtype)

    return tree_map(cast, tree)


def _as_reals(own):
    return torch.view_as_real(own.resolve_conj()) if own.is_complex() else own


def _named(result):
    return {f"result {k}": _as_reals(own) for k, own in enumerate(tree_leaves(result))}


def results(run, cell, arguments, dtype=torch.float32):
    """Outputs, final states and every gradient of a fixed random loss, by name."""
    arguments = tree_map(
        lambda own: own.detach().requires_grad_() if _has_gradient(own) else own,
        in_precision(arguments, dtype),
    )
    found = _named(run(*arguments))
    generator = torch.Generator().manual_seed(1)
    loss = sum(
        (own * torch.randn(own.shape, generator=generator).to(dtype)).sum()
        for own in found.values()
    )
    given = {f"argument {k}": own for k, own in enumerate(tree_leaves(arguments))}
    leaves = {
        name: own
        for name, own in (given | dict(cell.named_parameters())).items()
        if getattr(own, "requires_grad", False)
    }
    loss = loss + torch.zeros((), requires_grad=True)  # a random cell may depend on no leaf at all
    grads = leaves and torch.autograd.grad(loss, list(leaves.values()), materialize_grads=True)
    return found | {f"d {name}": _as_reals(g) for name, g in zip(leaves, grads, strict=True)}


def _exact_results(cell, arguments, **timing):
    exact = in_precision(copy.deepcopy(cell), torch.float64)
    return results(lambda *own: plain_loop(exact, *own, **timing), exact, arguments, torch.float64)


def _with_rounding_errors(cell, arguments, dtype):
    """Returns float64 copies, with each number moved by a unit in the last place of `dtype`."""
    generator = torch.Generator().manual_seed(1)

    def move(own):
        signs = 2 * torch.randint(2, own.shape, generator=generator).double() - 1
        return own.double() * (1 + torch.finfo(dtype).eps * signs)

    return copy.deepcopy(cell)._apply(move), tree_map(move, arguments)


def assert_equals_the_loop(
    cell, *arguments, reverse=False, layer=None, dtype=torch.float32, chaotic=False, **timing
):
    """In training and in inference, to the tolerance of the built-in layers.

    A cell that may be `chaotic`, such as `h = sin(3 * h)`, magnifies rounding errors in any
    implementation. How far the exact loop moves with the rounding of its operands measures that.
    """
    layer = layer or rondel.Recurrent(cell, strict=True, reverse=reverse)
    if dtype != torch.float32:
        cell, arguments = in_precision((cell, arguments), dtype)
    got = results(lambda *own: layer(*own, **timing), cell, arguments, dtype)
    expected = _exact_results(cell, arguments, reverse=reverse, **timing)
    steps, rows = tree_leaves(arguments)[0].shape[:2]
    terms = steps * rows + sum(own[0].numel() for own in tree_leaves(arguments[1]))
    if chaotic:
        operands = _with_rounding_errors(cell, arguments, dtype)
        moved = _exact_results(*operands, reverse=reverse, **timing)
        terms = max(terms, units_apart(moved, expected, dtype) ** 2)
    assert_close(got, expected, terms, dtype)
    with torch.inference_mode():
        inferred = _named(layer(*arguments, **timing))
    assert_close(inferred, {name: expected[name] for name in inferred}, terms, dtype)


def ragged():
    """`lengths` and `resets` for 4 steps of 5 sequences."""
    return {"lengths": [4, 2, 0, 3, 4], "resets": torch.arange(20).view(4, 5) % 7 == 0}
