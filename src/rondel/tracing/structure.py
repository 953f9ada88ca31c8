"""Tuples, lists and dicts of tensors, taken apart and put together again."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor

Tree = Any  # what the user's cell takes or gives: a tensor, or containers of them


class Structure(NamedTuple):
    kind: type[Any] | None  # None for a leaf
    children: tuple["Structure", ...] = ()
    keys: tuple[object, ...] = ()  # of a dict

    def build(self, leaves: Sequence[object]) -> Tree:
        return self._build(iter(leaves)) if self.kind else leaves[0]

    def _build(self, leaves: Iterator[object]) -> Tree:
        if self.kind is None:
            return next(leaves)
        children = [child._build(leaves) for child in self.children]
        if issubclass(self.kind, dict):
            return self.kind(zip(self.keys, children, strict=True))
        return getattr(self.kind, "_make", self.kind)(children)

    def matches(self, other: "Structure") -> bool:
        """A list may stand for a tuple."""
        return (
            (self.kind is None) == (other.kind is None)
            and (self.keys, len(self.children)) == (other.keys, len(other.children))
            and all(map(Structure.matches, self.children, other.children))
        )


LEAF = Structure(None)


def flatten(tree: Tree) -> tuple[list[Any], Structure]:
    if not isinstance(tree, tuple | list | dict):
        return [tree], LEAF
    leaves, children = [], []
    for child in tree.values() if isinstance(tree, dict) else tree:
        of_child, structure = flatten(child)
        leaves += of_child
        children.append(structure)
    return leaves, Structure(
        type(tree), tuple(children), tuple(tree) if isinstance(tree, dict) else ()
    )


class StepResult(NamedTuple):
    outputs: list[Tensor]
    state: list[Tensor]
    output_structure: Structure
    state_structure: Structure


def read_result(result: Tree, state: Structure) -> StepResult:
    """A result like the state is the new state, and its first tensor the output. Any other is
    (output, state)."""
    leaves, structure = flatten(result)
    if not all(isinstance(leaf, Tensor) for leaf in leaves):
        wrong = next(leaf for leaf in leaves if not isinstance(leaf, Tensor))
        raise TypeError(f"the cell must return tensors, and returned a {type(wrong).__name__}")
    if structure.matches(state):
        return StepResult(leaves[:1], leaves, LEAF, structure)
    if len(structure.children) != 2 or structure.keys or not structure.children[1].matches(state):
        raise TypeError(
            "the cell must return its new state, in the structure of the state that it was given, "
            "or (output, state)"
        )
    count = len(flatten(result[0])[0])
    return StepResult(leaves[:count], leaves[count:], *structure.children)
