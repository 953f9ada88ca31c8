"""From the logits of a validation part to calibrated probabilities, and a threshold for each class.

Searching for each class's best threshold fits the luck of its few examples. So the logits are
calibrated, with priors, and the thresholds then follow from a formula: one more guess that is right
with probability p raises an F1 of 2 hits / size by (2p - F1) / size.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

UNKNOWN = -1  # among targets of 0 and 1

_SLOPE_SPREAD, _SHIFT_SPREAD = 0.3, 0.5  # of the priors, around logits that are right as they are
_NEWTON_STEPS, _HALVINGS, _ROUNDS = 8, 12, 5
_PRIOR_SIZE = 4  # labels and guesses by which a class's F1 is drawn to that of all


class Decision(NamedTuple):
    slope: Tensor  # [1]
    shifts: Tensor  # [classes]
    thresholds: Tensor  # [classes], of the probabilities

    def probabilities(self, logits: Tensor) -> Tensor:
        return (logits * self.slope + self.shifts).sigmoid()

    def chosen(self, probabilities: Tensor, at_least_one: bool) -> Tensor:
        found = probabilities >= self.thresholds
        if not at_least_one:
            return found
        likeliest = torch.arange(found.shape[1]) == probabilities.argmax(1, keepdim=True)
        return found | (likeliest & ~found.any(1, keepdim=True))


def fit_decision(logits: Tensor, targets: Tensor, at_least_one: bool) -> Decision:
    """For the largest sum of micro and macro F1. Both tensors are [examples, classes]."""
    decision = Decision(*_calibrated(logits, targets), torch.full([logits.shape[1]], 0.5))
    probabilities, true = decision.probabilities(logits), targets == 1
    for _ in range(_ROUNDS):
        chosen = decision.chosen(probabilities, at_least_one) & (targets != UNKNOWN)
        hits, sizes = (chosen & true).sum(0), chosen.sum(0) + true.sum(0) + _PRIOR_SIZE
        micro = (2 * hits.sum() + _PRIOR_SIZE / 2) / (chosen.sum() + true.sum() + _PRIOR_SIZE)
        own = (2 * hits + _PRIOR_SIZE * micro) / sizes
        share = sizes.sum() / (sizes.sum() + len(sizes) * sizes)  # that macro F1 has in a guess
        decision = decision._replace(thresholds=(share * own + (1 - share) * micro) / 2)
    return decision


def summed_entropy(logits: Tensor, targets: Tensor, positive: Tensor | None = None) -> Tensor:
    """Binary cross-entropy. `positive` weighs each class's ones."""
    known = (targets != UNKNOWN).to(logits.dtype)
    return F.binary_cross_entropy_with_logits(
        logits, targets * known, known, pos_weight=positive, reduction="sum"
    )


def _calibrated(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Platt's scaling by Newton's method, with one slope, and a shift for each class."""
    known, true = targets != UNKNOWN, (targets == 1).double()
    # The slope turns about the logit of each class's frequency, which a model has learnt best.
    centres = ((true.sum(0) + 0.5) / (known.sum(0) + 1)).logit()
    z = logits.double() - centres

    def cost(at: Tensor) -> Tensor:
        prior = ((at[0] - 1) / _SLOPE_SPREAD) ** 2 + (at[1:] / _SHIFT_SPREAD).square().sum()
        return summed_entropy(at[0] * z + at[1:] + centres, targets) + prior / 2

    at = F.pad(torch.zeros_like(centres), (1, 0), value=1.0)
    for _ in range(_NEWTON_STEPS):
        p = (at[0] * z + at[1:] + centres).sigmoid()
        errors, bends = (p - true) * known, p * (1 - p) * known
        by_slope = (errors * z).sum() + (at[0] - 1) / _SLOPE_SPREAD**2
        by_shifts = errors.sum(0) + at[1:] / _SHIFT_SPREAD**2
        # The Hessian is diagonal but for the slope's row and column.
        corner, edge = (bends * z * z).sum() + _SLOPE_SPREAD**-2, (bends * z).sum(0)
        diagonal = bends.sum(0) + _SHIFT_SPREAD**-2
        turn = (by_slope - edge @ (by_shifts / diagonal)) / (corner - edge @ (edge / diagonal))
        step, before = torch.cat([turn[None], (by_shifts - edge * turn) / diagonal]), cost(at)
        tries = (at - step / 2**k for k in range(_HALVINGS))
        at = next((own for own in tries if own[0] > 0 and cost(own) <= before), at)
    return at[:1].float(), (at[1:] + (1 - at[0]) * centres).float()
