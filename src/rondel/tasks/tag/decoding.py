"""The likeliest tags among those that a scheme allows."""

from typing import NamedTuple

import numpy as np

from rondel.arrays import Floats32
from rondel.data.text.spans import Scheme


class Tagging(NamedTuple):
    """The tags and probabilities of each sequence."""

    tags: list[list[str]]
    probabilities: list[list[float]]
    summed_loss: float


def penalties(names: list[str], scheme: Scheme) -> Floats32:
    """Returns, from each tag to each, with the sequence's edge as one more: 0, or prohibitive."""
    roles, types = np.array([scheme.mark(name) for name in [*names, None]]).T
    before, after = roles[:, None], roles[None, :]
    open_before, inside_after = np.isin(before, ["B", "I"]), np.isin(after, ["I", "E"])
    same_type = (types[:, None] == types) & (before != "O") & (after != "O")
    continued = open_before & inside_after & (same_type | (types == ""))
    # A type that training never saw begin could otherwise never be given.
    can_begin = np.isin(types, types[roles == "B"]) | (types == "")
    allowed = {
        "IOB1": (after != "B") | same_type,
        "IOB2": continued | ~inside_after | ~can_begin,
        "IOE1": (before != "E") | same_type,
        "IOE2": continued | (before != "I"),
        "BIOES": continued | ~(open_before | inside_after),
    }.get(scheme.rule, np.ones_like(continued))
    return np.where(allowed, 0, -1e30).astype(np.float32)


def viterbi(logs: Floats32, penalties: Floats32) -> list[int]:
    """Returns the likeliest tags that are well formed."""
    path = logs.argmax(-1).tolist()
    if not penalties[[-1, *path], [*path, -1]].any():
        return path
    scores, pointers = penalties[-1, :-1] + logs[0].astype(np.float64), []
    for step in logs[1:]:
        ways = scores[:, None] + penalties[:-1, :-1]
        pointers.append(ways.argmax(0))
        scores = ways.max(0) + step
    path = [int((scores + penalties[:-1, -1]).argmax())]
    for pointer in reversed(pointers):
        path.append(int(pointer[path[-1]]))
    return path[::-1]
