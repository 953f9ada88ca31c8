"""A layer or a model that takes one frame at a time and carries its state."""

import threading
from pathlib import Path
from typing import Any

import numpy as np

from rondel.data.folder import Arrays, Card, Folder, blame, check_version, read_arrays
from rondel.data.text import existing
from rondel.errors import RondelError
from rondel.runtime.ends import Floats, LanguageEnds
from rondel.runtime.stack import Design, NativeStack

_ENDS = {"lm": LanguageEnds}
_MOST_ROWS = 1 << 20


class Stream:
    """Made by `Stream.load`. Calls from several threads take turns.

    Attributes:
        batch: The number of independent streams, or None for one without a batch axis.
        labels: For a model, the token or label that each probability is for; else None.
    """

    def __init__(
        self, design: Design, weights: Arrays, batch: int | None, ends: Any = None
    ) -> None:
        if design.bidirectional:
            raise RondelError(
                "a bidirectional layer cannot run as a stream: its reverse direction starts at the "
                "end of the sequence, which a stream has not seen yet"
            )
        if batch is not None and not (
            isinstance(batch, int | np.integer) and 1 <= batch <= _MOST_ROWS
        ):
            raise RondelError(f"batch: expected None or 1 to {_MOST_ROWS:,}, got {batch!r}")
        self.batch, self._ends = batch, ends
        self.labels: list[str] | None = ends and ends.labels
        self._stack = stack = NativeStack(design, weights, batch or 1)
        self._run, self._lock = stack.core.run, threading.RLock()
        rows = () if batch is None else (batch,)
        self._in, self._out = (*rows, stack.input_size), (*rows, stack.output_size)

    @classmethod
    def load(cls, path: str | Path, batch: int | None = None) -> "Stream":
        """Opens a layer file written by `rondel.save`, or a model folder."""
        path = existing(path)
        if path.is_dir():
            card, weights = Folder(path).read_card(), Folder(path).read_weights()
            with blame(path):
                return model_stream(card, weights, batch)
        weights, about = read_arrays(path)
        if about is None:
            raise RondelError(f"{path} is not a layer file; write one with rondel.save")
        with blame(path):
            check_version(path, about["format_version"])
            return cls(Design(**about["layer"]), weights, batch)

    def step(self, x: Any) -> Floats:
        """Takes one frame, [D] or [batch, D], and returns a fresh array."""
        if self._ends is not None:
            x = self._ends.before(x, False)
        x = np.asarray(x, np.float32, "C")
        if x.shape != self._in:
            raise self._wrong_shape(x, "a frame")
        y = np.empty(self._out, np.float32)
        self._run(x, y)
        return y if self._ends is None else self._ends.after(y)

    def run(self, xs: Any) -> Floats:
        """Takes many frames, [T, D] or [T, batch, D], as if `step` were called on each."""
        if self._ends is not None:
            xs = self._ends.before(xs, True)
        xs = np.asarray(xs, np.float32, "C")
        if xs.shape[1:] != self._in:
            raise self._wrong_shape(xs, "frames", "T")
        ys = np.empty((len(xs), *self._out), np.float32)
        self._run(xs, ys)
        return ys if self._ends is None else self._ends.after(ys)

    @property
    def state(self) -> Any:
        """A copy of the state, shaped as torch shapes it: h, or (h, c) for an LSTM."""
        parts = [part if self.batch else part[:, 0] for part in self._parts()]
        return tuple(parts) if len(parts) == 2 else parts[0]

    @state.setter
    def state(self, state: Any) -> None:
        shapes = self._stack.state_shapes
        expected = [shape if self.batch else (shape[0], shape[2]) for shape in shapes]
        parts = [
            np.array(part, np.float32, order="C")
            for part in (state if len(shapes) == 2 else [state])
        ]
        if [part.shape for part in parts] != expected:
            got = " and ".join(str(list(part.shape)) for part in parts[:3])
            raise ValueError(
                f"state: expected shape {' and '.join(str(list(s)) for s in expected)}, got {got}"
            )
        with self._lock:
            self._stack.core.copy_state(list(map(np.reshape, parts, shapes)), True)

    def reset(self, rows: Any = None) -> None:
        """Zeroes the state: of all rows, or of those that an index, a list or a mask picks."""
        with self._lock:
            parts = self._parts()
            for part in parts:
                part[:, slice(None) if rows is None else rows] = 0
            self._stack.core.copy_state(parts, True)

    def _parts(self) -> list[Floats]:
        parts = [np.empty(shape, np.float32) for shape in self._stack.state_shapes]
        self._stack.core.copy_state(parts, False)
        return parts

    def _wrong_shape(self, x: Floats, what: str, *leading: str) -> ValueError:
        tokens = isinstance(self._ends, LanguageEnds)  # whose last axis is the embedding's
        expected, got = (
            shape[: -1 if tokens else None] for shape in ((*leading, *self._in), x.shape)
        )
        return ValueError(
            f"expected {what} of shape [{', '.join(map(str, expected))}], got {list(got)}"
        )


def model_stream(card: Card, weights: Arrays, batch: int | None = None) -> Stream:
    if card.task not in _ENDS:
        raise RondelError(f"a {card.task} model does not run as a stream; a language model does")
    own = {name.removeprefix("rnn."): w for name, w in weights.items() if name.startswith("rnn.")}
    return Stream(Design.of_model(card.options), own, batch, _ENDS[card.task](card, weights))
