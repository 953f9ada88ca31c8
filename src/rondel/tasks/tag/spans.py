"""Tags that mark spans: repairing them, and finding the likeliest ones that are well formed."""

import numpy as np

from rondel.arrays import Floats32
from rondel.tasks.shared.metrics import Tags, continues


def well_formed(tags: Tags) -> list[str | None]:
    """A span that starts with I, as in the first IOB scheme, starts with B instead."""
    return [
        "B" + tag[1:] if tag and tag[0] == "I" and not continues(before, tag) else tag
        for before, tag in zip([None, *tags], tags, strict=False)
    ]


def penalties(names: list[str]) -> Floats32:
    """From each tag to each, with the sequence's edge as one more: 0, or prohibitive."""
    closed = any(name[0] == "E" for name in names)  # then every span must be closed
    tags = [*names, "O"]
    allowed = [
        [continues(a, b) or (b[0] not in "IE" and not (closed and a[0] in "BI")) for b in tags]
        for a in tags
    ]
    return np.where(allowed, 0, -1e30).astype(np.float32)


def viterbi(logs: Floats32, penalties: Floats32) -> list[int]:
    """The likeliest tags that are well formed."""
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
