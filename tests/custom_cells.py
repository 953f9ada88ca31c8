"""Comparing `rondel.Recurrent` with the loop that its user would write, in float64."""

import copy

import torch
from compare import assert_close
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
    result = cell(frame, state, *constants)
    if tree_structure(result) == tree_structure(state):
        return tree_leaves(result)[0], result
    return result


def results(run, cell, arguments, dtype=torch.float32):
    """Outputs, final states and every gradient of a fixed random loss, by name."""

    def leaf(own):
        floating = torch.is_tensor(own) and own.is_floating_point()
        return own.detach().to(dtype).requires_grad_() if floating else own

    arguments = tree_map(leaf, arguments)
    found = {f"result {k}": own for k, own in enumerate(tree_leaves(run(*arguments)))}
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
    grads = torch.autograd.grad(loss, list(leaves.values()), materialize_grads=True)
    return found | {f"d {name}": grad for name, grad in zip(leaves, grads, strict=True)}


def assert_equals_the_loop(cell, *arguments, reverse=False, layer=None, **timing):
    """In training and in inference, to the tolerance of the built-in layers."""
    layer = layer or rondel.Recurrent(cell, strict=True, reverse=reverse)
    exact = copy.deepcopy(cell).double()
    got = results(lambda *own: layer(*own, **timing), cell, arguments)
    expected = results(
        lambda *own: plain_loop(exact, *own, reverse=reverse, **timing),
        exact,
        arguments,
        torch.float64,
    )
    steps, rows = tree_leaves(arguments)[0].shape[:2]
    terms = steps * rows + sum(own[0].numel() for own in tree_leaves(arguments[1]))
    assert_close(got, expected, terms)
    with torch.inference_mode():
        inferred = {
            f"result {k}": own for k, own in enumerate(tree_leaves(layer(*arguments, **timing)))
        }
    assert_close(inferred, {name: expected[name] for name in inferred}, terms)
