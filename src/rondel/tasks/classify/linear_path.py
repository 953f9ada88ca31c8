"""Logistic regression on a text's n-grams, whose logits are blended with the network's.

A thousand texts teach it more than they teach a recurrent layer, and it errs in other places.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rondel.arrays import Integers
from rondel.data.text.ngrams import KIND_SHIFT, KINDS, ngrams_of
from rondel.tasks.shared.batches import Ragged
from rondel.tasks.shared.inheriting import for_more_classes

MOST_NGRAMS = 400_000
_MOST_WEIGHTS = 6_000_000
_KIND_SIZES = (0.5, 1.0, 1.0)  # the length of a text's vector of words, characters and letters
_VARIANCE = 2.5  # of a weight, before any data: scikit-learn's C
_BIAS_PRECISION = 10.0  # around a parent's; a new model's bias is free
_ITERATIONS = 40
_SHARES_SPREAD = 0.5  # of their logarithms, around the usual ones


def commonest_ngrams(texts: Sequence[str], outputs: int, known: Integers | None = None) -> Integers:
    """Their keys, in order. The `known` ones are among them, and others as far as there is room."""
    keys, counts = np.unique(
        np.concatenate([chunk.keys for chunk in ngrams_of(texts)]), return_counts=True
    )
    most = min(MOST_NGRAMS, _MOST_WEIGHTS // outputs)
    ranked = keys[np.argsort(-counts, kind="stable")]
    if known is None:
        return np.sort(ranked[:most])
    new = ranked[~np.isin(ranked, known, assume_unique=True)]
    return np.sort(np.concatenate([known, new[: max(most - len(known), 0)]]))


class _Sparse(NamedTuple):
    """A matrix, row by row."""

    columns: Tensor
    starts: Tensor
    values: Tensor

    def __matmul__(self, dense: Tensor) -> Tensor:
        return F.embedding_bag(
            self.columns, dense, self.starts, mode="sum", per_sample_weights=self.values
        )

    def transposed(self, width: int) -> "_Sparse":
        sizes = self.starts.diff(append=self.starts.new_tensor([len(self.columns)]))
        rows = torch.arange(len(sizes), dtype=torch.int32).repeat_interleave(sizes)
        columns, order = self.columns.sort(stable=True)
        starts = torch.searchsorted(columns, torch.arange(width, dtype=torch.int32), out_int32=True)
        return _Sparse(rows[order], starts, self.values[order])


class Prior(NamedTuple):
    """A parent's weights, around which its child's are expected."""

    weight: Tensor
    bias: Tensor
    news: float  # the share of all examples that are new, by which learnt weights may vary


class LinearPath(nn.Module):
    """Number 0 stands for no n-gram. With one output, that is the second of two classes."""

    keys: Tensor
    rarity: Tensor  # the inverse document frequency, or 0
    weight: Tensor
    bias: Tensor
    shares: Tensor  # that the network's logits and this path's have in the answer

    def __init__(self, ngrams: int, outputs: int) -> None:
        super().__init__()
        self.register_buffer("keys", torch.zeros(ngrams + 1, dtype=torch.int64))
        self.register_buffer("rarity", torch.zeros(ngrams + 1))
        self.register_buffer("weight", torch.zeros(ngrams + 1, outputs))
        self.register_buffer("bias", torch.zeros(outputs))
        self.register_buffer("shares", torch.tensor([1.0, 0.0]))

    def know(self, keys: Integers) -> None:
        """They fit, unless the data of a resumed run has changed, which is refused later."""
        self.keys[1 : len(keys) + 1] = torch.from_numpy(keys[: len(self.keys) - 1])

    def start_from(self, old: "LinearPath", texts: Sequence[str], total: int, sets: bool) -> None:
        """The old n-grams keep their weights and rarities. There are `total` texts, old and new.
        With `sets`, each output is a sigmoid of its own."""
        outputs = len(self.bias)
        places = 1 + torch.searchsorted(self.keys[1:], old.keys[1:])
        self._count_rarities(self.numbers(texts), total)
        self.rarity[places] = old.rarity[1:]
        before = torch.cat([old.bias[None], old.weight[1:]])
        after = (
            F.pad(before, (0, outputs - len(old.bias)))
            if sets
            else for_more_classes(before.T, outputs).T
        )
        self.weight.zero_()[places], self.bias[:] = after[1:], after[0]
        self.shares.copy_(old.shares)

    def numbers(self, texts: Sequence[str]) -> Ragged:
        """Of each text's known n-grams."""
        known, found, lengths = self.keys[1:].cpu().numpy(), [np.empty(0, np.int32)], []
        for keys, counts in ngrams_of(texts):
            own, back = np.unique(keys, return_inverse=True)  # a search in order is much faster
            places = known.searchsorted(own).clip(max=len(known) - 1)
            numbers = np.where(known[places] == own, places + 1, 0).astype(np.int32)[back]
            rows = np.repeat(np.arange(len(counts)), counts)
            found.append(numbers[numbers > 0])
            lengths += np.bincount(rows[numbers > 0], minlength=len(counts)).tolist()
        return Ragged(np.concatenate(found), lengths)

    def forward(self, numbers: Tensor) -> Tensor:
        """From [N, n-grams], padded with 0."""
        kinds = (self.keys[numbers] // (1 << KIND_SHIFT))[:, None]
        own = kinds == torch.arange(KINDS, device=numbers.device)[:, None]
        values = self.rarity[numbers][:, None] * own  # [N, kinds, n-grams]
        sizes = values.square().sum(2, keepdim=True).sqrt().clamp(min=1e-6)
        values = (values / sizes * values.new_tensor(_KIND_SIZES)[:, None]).sum(1, keepdim=True)
        return (values @ self.weight[numbers])[:, 0] + self.bias

    def logits(self, numbers: Ragged) -> Tensor:
        """The same on the CPU, with no padding."""
        return self._matrix(numbers) @ self.weight.cpu() + self.bias.cpu()

    def _matrix(self, numbers: Ragged) -> _Sparse:
        columns = numbers.values[:-1]
        kinds = (self.keys.cpu().numpy()[columns] >> KIND_SHIFT).clip(0, KINDS - 1)
        values = self.rarity.cpu().numpy()[columns]
        parts = np.repeat(KINDS * np.arange(len(numbers)), numbers.lengths) + kinds
        sizes = np.sqrt(np.bincount(parts, values**2, KINDS * len(numbers))).clip(min=1e-6)
        values *= (np.tile(_KIND_SIZES, len(numbers)) / sizes).astype(np.float32)[parts]
        return _Sparse(*map(torch.from_numpy, (columns, numbers.starts.astype(np.int32), values)))

    def _count_rarities(self, numbers: Ragged, total: int) -> None:
        counts = np.bincount(numbers.values[:-1], minlength=len(self.keys))
        rarity = np.where(counts, 1 + np.log((1 + total) / (1 + counts)), 0)
        self.rarity.copy_(torch.from_numpy(rarity))

    def fit(
        self,
        numbers: Ragged,
        marks: Tensor,
        loss: Callable[[Tensor], Tensor],
        prior: Prior | None = None,
    ) -> None:
        """`marks` is [N, classes], with 1 where a text has a class; `loss` takes all logits."""
        if not prior:
            self._count_rarities(numbers, len(numbers))
        matrix = self._matrix(numbers)
        transposed = matrix.transposed(len(self.keys))
        present = transposed._replace(values=torch.ones_like(transposed.values))
        spread = _VARIANCE**0.5 * (0.5 + 0.5 * _telling(present @ marks))[:, None]
        # In units of each weight's spread, so that the prior is the same for all.
        free, bias = torch.zeros(self.weight.shape), torch.zeros(self.bias.shape)
        start, firmness = torch.zeros(()), 0.0  # the prior's logits, and its precision of a bias
        if prior:
            start, firmness = matrix @ prior.weight + prior.bias, _BIAS_PRECISION
            spread = spread * torch.where(prior.weight == 0, 1.0, prior.news**0.5)

        def objective() -> Tensor:
            logits = (matrix @ (free * spread) + bias + start).requires_grad_()
            total = loss(logits)
            (slopes,) = torch.autograd.grad(total, logits)
            free.grad = (transposed @ slopes).mul_(spread).add_(free)
            bias.grad = slopes.sum(0) + firmness * bias
            return total.detach() + (free.square().sum() + firmness * bias.square().sum()) / 2

        _minimise([free, bias], objective, _ITERATIONS)
        self.weight.copy_(free * spread + (prior.weight if prior else 0))
        self.bias.copy_(bias + (prior.bias if prior else 0))


def _telling(counts: Tensor) -> Tensor:
    """How unevenly each n-gram falls on the classes, around 1, from [n-grams, classes].

    As in Wang and Manning's NBSVM, the uneven ones may have larger weights.
    """
    totals = counts.sum(1, keepdim=True)
    usual = (counts.sum(0) / totals.sum().clamp(min=1)).clamp(1e-6, 1 - 1e-6)
    ratios = (counts / usual + 2).log() - ((totals - counts) / (1 - usual) + 2).log()
    squares = ratios.square() @ usual
    return (squares / (totals[:, 0] @ squares / totals.sum().clamp(min=1)).clamp(min=1e-12)).sqrt()


def fitted_shares(paths: Tensor, loss: Callable[[Tensor], Tensor], usual: Tensor) -> Tensor:
    """Those that give [2, N, classes] logits the least loss, which also calibrates them."""
    logs = usual.log()

    def objective() -> Tensor:
        logs.grad = None
        blend = torch.einsum("p,pnc->nc", logs.exp(), paths)
        total = loss(blend) + ((logs - usual.log()) / _SHARES_SPREAD).square().sum() / 2
        total.backward()
        return total

    _minimise([logs.requires_grad_()], objective, 20)
    return logs.detach().exp()


def _minimise(tensors: list[Tensor], objective: Callable[[], Tensor], iterations: int) -> None:
    """`objective` sets the gradients, and runs with autograd on."""
    search = torch.optim.LBFGS(
        tensors, max_iter=iterations, history_size=6, line_search_fn="strong_wolfe"
    )
    search.step(objective)
