"""The words that weighed most for an answer: those without which it would be least likely."""

import re
from collections.abc import Callable, Collection, Sequence

import numpy as np

from rondel.arrays import Floats

# Chinese, Japanese and Thai have no spaces, so there two characters count as a word.
_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(f"[{_UNSPACED}]{{1,2}}|[^\\s{_UNSPACED}]+")
_MOST_NAMED, _LEAST_SHARE = 3, 0.35  # of the heaviest word's weight
_MOST_TRIALS = 48  # of a longer text, runs of words are tried first

# For texts, each made from the original of a row: the log-probability of that original's answer.
Support = Callable[[list[str], list[int]], Floats]


def heaviest_words(texts: Sequence[str], support: Support) -> list[list[str]]:
    """Returns each text's heaviest words, heaviest first. A word is left out wherever it stands in
    its text."""
    whole = support(list(texts), list(range(len(texts))))

    def losses(trials: list[list[list[str]]]) -> list[Floats]:
        rows = [row for row, row_trials in enumerate(trials) for _ in row_trials]
        cut = [
            _without(texts[row], {*words})
            for row, row_trials in enumerate(trials)
            for words in row_trials
        ]
        ends = np.cumsum([len(row_trials) for row_trials in trials])
        return np.split(whole[rows] - support(cut, rows), ends[:-1])

    suspects = [list(dict.fromkeys(_WORD.findall(text))) for text in texts]
    while any(len(words) > _MOST_TRIALS for words in suspects):
        runs = [_in_runs(words) if len(words) > _MOST_TRIALS else [] for words in suspects]
        for row, lost in enumerate(losses(runs)):
            if runs[row]:
                heavy = np.argsort(-lost, kind="stable")[: _MOST_TRIALS // 8]
                suspects[row] = [word for k in heavy for word in runs[row][k]]
    word_losses = losses([[[word] for word in words] for words in suspects])
    return [_named(words, lost) for words, lost in zip(suspects, word_losses, strict=False)]


def _in_runs(words: list[str]) -> list[list[str]]:
    size = -(-len(words) // _MOST_TRIALS)
    return [words[start : start + size] for start in range(0, len(words), size)]


def _without(text: str, words: Collection[str]) -> str:
    return _WORD.sub(lambda match: "" if match[0] in words else match[0], text)


def _named(words: list[str], losses: Floats) -> list[str]:
    order = np.argsort(-losses, kind="stable")[:_MOST_NAMED]
    return [words[k] for k in order if losses[k] > max(_LEAST_SHARE * losses.max(), 1e-6)]
