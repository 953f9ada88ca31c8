"""How much of the data is scored, so that a report takes seconds whatever its size."""

from collections.abc import Sequence

import numpy as np


def chosen_within(sizes: Sequence[int], most: int, total: int) -> list[int]:
    """Returns at most `most` random places whose sizes sum to at most `total`, but at least one."""
    order = np.random.default_rng(0).permutation(len(sizes))[:most]
    fitting = np.searchsorted(np.asarray(sizes)[order].cumsum(), total, "right")
    return sorted(order[: max(fitting, 1)].tolist())
