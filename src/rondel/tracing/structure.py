"""Tuples, lists and dicts of tensors, taken apart and put together again."""

import copy
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor

Tree = Any  # what the user's cell takes or gives: a tensor, or containers of them


class Structure(NamedTuple):
    kind: type[Any] | None  # None for a leaf
    children: tuple["Structure", ...] = ()
    keys: tuple[object, ...] = ()  # of a dict, in the order of its leaves
    order: tuple[object, ...] = ()  # of the keys in the dict itself, if that is another

    def build(self, leaves: Sequence[object]) -> Tree:
        return self.build_from(iter(leaves), []) if self.kind else leaves[0]

    def build_from(self, leaves: Iterator[object], built: list[object]) -> Tree:
        """Takes as many leaves as it needs, and adds each container that it makes to `built`."""
        if self.kind is None:
            return next(leaves)
        children = [child.build_from(leaves, built) for child in self.children]
        if issubclass(self.kind, dict):
            members = dict(zip(self.keys, children, strict=True))
            built.append(self.kind((key, members[key]) for key in self.order or self.keys))
        else:
            built.append(getattr(self.kind, "_make", self.kind)(children))
        return built[-1]

    def with_child(self, k: int, child: "Structure") -> "Structure":
        return self._replace(children=(*self.children[:k], child, *self.children[k + 1 :]))

    def is_reordered(self) -> bool:
        return bool(self.order) or any(map(Structure.is_reordered, self.children))

    def matches(self, other: "Structure") -> bool:
        """Returns whether the two nest alike. A list may stand for a tuple."""
        return (
            (self.kind is None) == (other.kind is None)
            and (self.keys, len(self.children)) == (other.keys, len(other.children))
            and all(map(Structure.matches, self.children, other.children))
        )


LEAF = Structure(None)


def flatten(tree: Tree, like: Structure = LEAF) -> tuple[list[Any], Structure]:
    """Returns the leaves and the structure. A dict that has the keys of its counterpart in `like`
    gives its leaves in that order."""
    if not isinstance(tree, tuple | list | dict):
        return [tree], LEAF
    keys: tuple[object, ...] = ()
    members, order = tree, keys
    if isinstance(tree, dict):
        keys = tuple(tree)
        if keys != like.keys and set(keys) == set(like.keys):
            keys, order = like.keys, keys
        members = [tree[key] for key in keys]
    leaves, children = [], []
    for k, member in enumerate(members):
        of_member, structure = flatten(member, like.children[k] if k < len(like.children) else LEAF)
        leaves += of_member
        children.append(structure)
    return leaves, Structure(type(tree), tuple(children), keys, order)


def containers(tree: Tree) -> Iterator[Tree]:
    if isinstance(tree, tuple | list | dict):
        yield tree
        for member in tree.values() if isinstance(tree, dict) else tree:
            yield from containers(member)


def with_leaves(tree: Tree, leaves: Iterator[object]) -> Tree:
    """Copies only the containers in which a leaf changes. All others stay the caller's own."""
    if not isinstance(tree, tuple | list | dict):
        return next(leaves)
    places = list(tree) if isinstance(tree, dict) else range(len(tree))
    old = [tree[place] for place in places]
    new = [with_leaves(member, leaves) for member in old]
    if all(map(operator.is_, old, new)):
        return tree
    if isinstance(tree, tuple):
        return getattr(tree, "_make", type(tree))(new)
    changed = copy.copy(tree)
    for place, member in zip(places, new, strict=True):
        changed[place] = member
    return changed


class StepResult(NamedTuple):
    outputs: list[Tensor]
    state: list[Tensor]
    output_structure: Structure
    state_structure: Structure


def read_result(result: Tree, state: Structure) -> StepResult:
    """Splits what a cell returned. A result like the state is the new state, and its first tensor
    the output. Any other is (output, state)."""
    leaves, structure = flatten(result, state)
    if not all(isinstance(leaf, Tensor) for leaf in leaves):
        wrong = next(leaf for leaf in leaves if not isinstance(leaf, Tensor))
        raise TypeError(f"the cell must return tensors, and returned a {type(wrong).__name__}")
    if structure.matches(state):
        as_returned = flatten(result)[0] if structure.is_reordered() else leaves
        return StepResult(as_returned[:1], leaves, LEAF, structure)
    if len(structure.children) == 2 and not structure.keys:
        (outputs, shown), (leaves, structure) = flatten(result[0]), flatten(result[1], state)
        if structure.matches(state):
            return StepResult(outputs, leaves, shown, structure)
    raise TypeError(
        "the cell must return its new state, in the structure of the state that it was given, "
        "or (output, state)"
    )
