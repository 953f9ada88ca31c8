"""Logistic regression on a text's n-grams, whose logits are blended with the network's.

A thousand texts teach it more than they teach a recurrent layer, and it errs in other places.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from rondel.arrays import Integers
from rondel.data.readers.examples import Record
from rondel.data.text.ngrams import KIND_SHIFT, ngrams_of
from rondel.data.text.token_features import split_text
from rondel.tasks.classify.records import record_ngrams
from rondel.tasks.shared.batches import Ragged
from rondel.tasks.shared.inheriting import Growing, for_more_classes

MOST_NGRAMS = 400_000
_MOST_WEIGHTS = 6_000_000
_KIND_SIZES = (0.5, 1.0, 1.0)  # the length of a text's vector of words, characters and letters
_VARIANCE = 2.5  # of a weight, before any data: scikit-learn's C
_BIAS_PRECISION = 10.0  # around a base model's; a new model's bias is free
_ITERATIONS = 40
_SHARES_SPREAD = 0.5  # of their logarithms, around the usual ones


class NgramKeys(NamedTuple):
    """The keys to fit and those to store, both sorted."""

    fitted: Integers
    stored: Integers  # without those of a single text, which could be pieced together from them


class TextNgrams:
    """The n-grams of some texts, or of some scaled records, extracted once."""

    def __init__(self, texts: Sequence[str | Record]) -> None:
        self._texts, chunks, lengths = texts, [], []
        records = [text for text in texts if isinstance(text, Record)]
        for keys, counts in (
            record_ngrams(records) if records else ngrams_of(cast(list[str], texts))
        ):
            distinct, places = np.unique(keys, return_inverse=True)
            chunks.append((distinct, places.astype(np.int32)))
            lengths += counts.tolist()
        self.keys = np.unique(np.concatenate([np.empty(0, np.int64), *(k for k, _ in chunks)]))
        indices = [self.keys.searchsorted(keys).astype(np.int32)[at] for keys, at in chunks]
        # Each text's n-grams, as indices into the sorted `keys`.
        self.indices = Ragged(np.concatenate([np.empty(0, np.int32), *indices]), lengths)

    @functools.cached_property
    def _document_counts(self) -> Integers:
        """Returns, for each key, the number of texts that have it. Copies of a text count once."""
        rows = {_copy_key(text): row for row, text in enumerate(self._texts)}
        distinct = np.isin(np.arange(len(self._texts)), list(rows.values()))
        return np.bincount(self.indices.values[:-1][distinct.repeat(self.indices.lengths)])

    def commonest(self, outputs: int, known: Integers | None = None) -> NgramKeys:
        """Returns the `known` n-grams, and the commonest others as far as there is room."""
        keys, counts = self.keys, self._document_counts
        known = keys[:0] if known is None else known
        room = max(min(MOST_NGRAMS, _MOST_WEIGHTS // outputs) - len(known), 0)
        ranked = np.argsort(-counts, kind="stable")
        new = ranked[~np.isin(keys[ranked], known, assume_unique=True)][:room]
        return NgramKeys(
            *(np.sort(np.concatenate([known, keys[part]])) for part in (new, new[counts[new] > 1]))
        )


def _copy_key(example: str | Record) -> object:
    if isinstance(example, Record):
        return *map(_copy_key, example.texts), example.values.tobytes()
    return split_text(example, "char")


class _Sparse(NamedTuple):
    """A matrix in CSR form. torch's own is in beta and warns, and is slower for many classes."""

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


class LinearPath(Growing):
    """Logistic regression on TF-IDF vectors of n-grams. Number 0 stands for no n-gram. With `sets`,
    each output is a sigmoid of its own; otherwise a single output is the second of two classes."""

    keys: Tensor
    weight: Tensor
    bias: Tensor
    shares: Tensor  # that the network's logits and this path's have in the answer

    def __init__(self, ngrams: int, outputs: int, sets: bool = False, fields: int = 1) -> None:
        super().__init__()
        self.sets, self.fields = sets, fields
        self._sizes = _KIND_SIZES * fields  # so that a long text does not drown a short one
        self.register_buffer("keys", torch.zeros(ngrams + 1, dtype=torch.int64))
        self.register_buffer("rarity", torch.zeros(ngrams + 1))
        self.register_buffer("weight", torch.zeros(ngrams + 1, outputs))
        self.register_buffer("bias", torch.zeros(outputs))
        self.register_buffer("shares", torch.tensor([1.0, 0.0]))

    @property
    def idf(self) -> Tensor:
        """Each n-gram's inverse document frequency, or 0."""
        return self.get_buffer("rarity")  # as it is stored

    def know(self, keys: Integers) -> None:
        """Sets the keys. They fit, unless the data of a resumed run has changed, which is refused
        later."""
        self.keys[1 : len(keys) + 1] = torch.from_numpy(keys[: len(self.keys) - 1])

    def take_over(self, old: Self) -> None:
        """Copies the weights and IDFs of the n-grams that both paths have."""
        outputs, old_keys, keys = len(self.bias), old.keys[1:].cpu(), self.keys[1:].cpu()
        shared = torch.isin(keys, old_keys)
        places = 1 + shared.nonzero()[:, 0]
        old_places = 1 + torch.searchsorted(old_keys, keys[shared])
        before = torch.cat([old.bias[None], old.weight[old_places]]).to(self.weight)
        after = (
            F.pad(before, (0, outputs - len(old.bias)))
            if self.sets
            else for_more_classes(before.T, outputs).T
        )
        self.weight[places], self.bias[:] = after[1:], after[0]
        self.idf[places] = old.idf[old_places].to(self.idf)
        self.shares.copy_(old.shares)

    def seen_once(self, examples: int) -> Tensor:
        """Marks the keys that occurred once among about so many examples, by their IDFs.

        Each round of fine-tuning had a total of its own. An earlier round's count of 1 is told by
        the IDFs around it: there is one for the count 2, and none for a smaller count.
        """
        levels, places = (1 - self.idf[1:].double()).exp().unique(return_inverse=True)
        ratios = levels[:, None] / levels  # each level is (1 + count) / (1 + total)

        def has(ratio: Tensor | float) -> Tensor:
            return ((ratios / ratio - 1).abs() < 1e-5).any(1)

        earlier = has(2 / 3) & ~has(4 / 3) & ~has(ratios.round().clamp(min=2))
        return (earlier | (levels * (1 + examples) < 2.5))[places]

    def numbers(self, ngrams: TextNgrams) -> Ragged:
        """Returns the numbers of each text's known n-grams."""
        known, indices = self.keys[1:].cpu().numpy(), ngrams.indices
        places = known.searchsorted(ngrams.keys).clip(max=len(known) - 1)
        by_key = np.where(known[places] == ngrams.keys, places + 1, 0).astype(np.int32)
        numbers = by_key[indices.values[:-1]]
        unknown = np.flatnonzero(numbers == 0).searchsorted([*indices.starts, len(numbers)])
        return Ragged(numbers[numbers > 0], indices.lengths - np.diff(unknown))

    def forward(self, numbers: Tensor) -> Tensor:
        """Returns the logits for [N, n-grams], padded with 0."""
        kinds = (self.keys[numbers] // (1 << KIND_SHIFT))[:, None]
        of_kind = kinds == torch.arange(len(self._sizes), device=numbers.device)[:, None]
        values = self.idf[numbers][:, None] * of_kind  # [N, kinds, n-grams]
        sizes = values.square().sum(2, keepdim=True).sqrt().clamp(min=1e-6)
        values = (values / sizes * values.new_tensor(self._sizes)[:, None]).sum(1, keepdim=True)
        return (values @ self.weight[numbers])[:, 0] + self.bias

    def logits(self, numbers: Ragged) -> Tensor:
        """Returns the same logits on the CPU, with no padding."""
        return self._matrix(numbers) @ self.weight.cpu() + self.bias.cpu()

    def _matrix(self, numbers: Ragged) -> _Sparse:
        columns, count = numbers.values[:-1], len(self._sizes)
        kinds = (self.keys.cpu().numpy()[columns] >> KIND_SHIFT).clip(0, count - 1)
        values = self.idf.cpu().numpy()[columns]
        parts = np.repeat(count * np.arange(len(numbers)), numbers.lengths) + kinds
        sizes = np.sqrt(np.bincount(parts, values**2, count * len(numbers))).clip(min=1e-6)
        values *= (np.tile(self._sizes, len(numbers)) / sizes).astype(np.float32)[parts]
        return _Sparse(*map(torch.from_numpy, (columns, numbers.starts.astype(np.int32), values)))

    def fit_idf(self, numbers: Ragged, total: int) -> None:
        """Gives the n-grams that have no IDF yet theirs. There are `total` texts, old and new."""
        counts = np.bincount(numbers.values[:-1], minlength=len(self.keys))
        idf = np.where(counts, 1 + np.log((1 + total) / (1 + counts)), 0)
        self.idf.copy_(self.idf.where(self.idf > 0, torch.from_numpy(idf)))

    def fit(
        self,
        numbers: Ragged,
        marks: Tensor,
        loss: Callable[[Tensor], Tensor],
        news: float | None = None,
    ) -> None:
        """Fits the weights. `marks` is [N, classes], with 1 where a text has a class; `loss` takes
        all logits.

        In fine-tuning the present weights are the prior's mean, and `news` is the share of all
        examples that are new, by which learnt weights may vary.
        """
        matrix = self._matrix(numbers)
        transposed = matrix.transposed(len(self.keys))
        present = transposed._replace(values=torch.ones_like(transposed.values))
        spread = _VARIANCE**0.5 * (0.5 + 0.5 * _telling(present @ marks))[:, None]
        # In units of each weight's spread, so that the prior is the same for all.
        free, bias = torch.zeros(self.weight.shape), torch.zeros(self.bias.shape)
        start, firmness = matrix @ self.weight + self.bias, 0.0  # the prior's precision of a bias
        if news is not None:
            spread = spread * torch.where(self.weight == 0, 1.0, news**0.5)
            firmness = _BIAS_PRECISION

        def objective() -> Tensor:
            logits = (matrix @ (free * spread) + bias + start).requires_grad_()
            total = loss(logits)
            (slopes,) = torch.autograd.grad(total, logits)
            free.grad = (transposed @ slopes).mul_(spread).add_(free)
            bias.grad = slopes.sum(0) + firmness * bias
            return total.detach() + (free.square().sum() + firmness * bias.square().sum()) / 2

        _minimise([free, bias], objective, _ITERATIONS)
        self.weight += free * spread
        self.bias += bias


def _telling(counts: Tensor) -> Tensor:
    """Returns how unevenly each n-gram falls on the classes, around 1, from [n-grams, classes].

    As in Wang and Manning's NBSVM, the uneven ones may have larger weights.
    """
    totals = counts.sum(1, keepdim=True)
    usual = (counts.sum(0) / totals.sum().clamp(min=1)).clamp(1e-6, 1 - 1e-6)
    ratios = (counts / usual + 2).log() - ((totals - counts) / (1 - usual) + 2).log()
    squares = ratios.square() @ usual
    return (squares / (totals[:, 0] @ squares / totals.sum().clamp(min=1)).clamp(min=1e-12)).sqrt()


def fitted_shares(paths: Tensor, loss: Callable[[Tensor], Tensor], usual: Tensor) -> Tensor:
    """Returns the shares that give [2, N, classes] logits the least loss, which also calibrates
    them."""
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
    """Runs L-BFGS. `objective` sets the gradients, and runs with autograd on."""
    search = torch.optim.LBFGS(
        tensors, max_iter=iterations, history_size=6, line_search_fn="strong_wolfe"
    )
    search.step(objective)
