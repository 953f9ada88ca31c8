"""A layer or a model that takes one frame at a time and carries its state."""

import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from rondel.arrays import Flags, Floats32, Integers
from rondel.errors import RondelError
from rondel.options import Settled
from rondel.runtime.ends import Ends, FrameEnds, LanguageEnds
from rondel.runtime.stack import Design, built_in_stack, check_floats, program_stack, read_layer
from rondel.store.config import StoredConfig
from rondel.store.files import reporting_damage
from rondel.store.folder import Folder, Weights
from rondel.store.paths import existing

_MOST_ROWS = 1 << 20
Item = TypeVar("Item")


class Stream:
    """Made by `Stream.load`. Calls from several threads take turns.

    Attributes:
        batch: The number of independent streams, or None for one without a batch axis.
        labels: For a model, the token or label that each probability is for; else None.
    """

    def __init__(
        self, design: Design, weights: Weights, batch: int | None, ends: Ends | None = None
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
        self.labels = ends.labels if ends else None
        if weights.programs:
            stack = program_stack(design, weights, batch or 1)
        else:
            stack = built_in_stack(design, weights.arrays, batch or 1)
        self._stack = stack
        self._shapes = [(design.layers, batch or 1, part.shape[-1]) for part in stack.initial]
        self._run, self._lock = stack.core.run, threading.RLock()
        rows = () if batch is None else (batch,)
        self._in = (*rows, *(ends.frame_shape if ends else [stack.input_size]))
        self._out = (*rows, stack.core.output_size)
        self.reset()
        if ends:  # so that ends which do not fit the stack are found now
            ends.after(np.zeros(stack.core.output_size, np.float32))
            if ends.before(np.zeros(ends.frame_shape, int)).shape != (stack.input_size,):
                raise ValueError("the input does not fit the first layer")

    @classmethod
    def load(cls, path: str | Path, batch: int | None = None) -> "Stream":
        """Opens a layer file written by `rondel.save`, or a model folder."""
        path = existing(path)
        if path.is_dir():
            config, weights = Folder(path).read_config(), Folder(path).read_weights()
            with reporting_damage(path):
                return model_stream(config, weights, batch)
        design, arrays = read_layer(path)
        with reporting_damage(path):
            return cls(design, Weights(arrays), batch)

    def step(self, x: ArrayLike) -> Floats32:
        """Takes one frame, [D] or [batch, D], and returns a fresh array."""
        ends = self._ends
        x = ends.read(x, False) if ends else np.asarray(x, np.float32, "C")
        if x.shape != self._in:
            raise ValueError(f"expected a frame of shape {list(self._in)}, got {list(x.shape)}")
        y = np.empty(self._out, np.float32)
        with self._lock:
            self._run(np.ascontiguousarray(ends.before(x)) if ends else x, y)
        return ends.after(y) if ends else y

    def run(self, xs: ArrayLike) -> Floats32:
        """Takes many frames, [T, D] or [T, batch, D], as if `step` were called on each."""
        ends = self._ends
        xs = ends.read(xs, True) if ends else np.asarray(xs, np.float32, "C")
        if xs.shape[1:] != self._in or not xs.ndim:
            expected = ", ".join(map(str, ("T", *self._in)))
            raise ValueError(f"expected frames of shape [{expected}], got {list(xs.shape)}")
        ys = np.empty((len(xs), *self._out), np.float32)
        with self._lock:
            self._run(np.ascontiguousarray(ends.before(xs)) if ends else xs, ys)
        return ends.after(ys) if ends else ys

    @property
    def state(self) -> Any:
        """A copy of the state, shaped as torch shapes it: h, or a tuple such as (h, c)."""
        parts = [part if self.batch else part[:, 0] for part in self._parts()]
        return tuple(parts) if len(parts) > 1 else parts[0]

    @state.setter
    def state(self, state: Any) -> None:
        shapes = self._shapes
        expected = [shape if self.batch else (shape[0], shape[2]) for shape in shapes]
        parts = [
            np.array(part, np.float32, order="C")
            for part in (state if len(shapes) > 1 else [state])
        ]
        if [part.shape for part in parts] != expected:
            got = " and ".join(str(list(part.shape)) for part in parts[:3])
            raise ValueError(
                f"state: expected shape {' and '.join(str(list(s)) for s in expected)}, got {got}"
            )
        with self._lock:
            self._stack.core.copy_state(list(map(np.reshape, parts, shapes)), True)

    def reset(self, rows: int | slice | Sequence[int] | Integers | Flags | None = None) -> None:
        """Restores the first state: of all rows, or of those in an index, a list or a mask."""
        with self._lock:
            parts = self._parts()
            chosen = np.zeros(self.batch or 1, bool)
            chosen[slice(None) if rows is None else rows] = True
            for part, initial in zip(parts, self._stack.initial, strict=True):
                part[:, chosen] = initial
            self._stack.core.copy_state(parts, True)

    def _parts(self) -> list[Floats32]:
        parts = [np.empty(shape, np.float32) for shape in self._shapes]
        self._stack.core.copy_state(parts, False)
        return parts


def model_stream(config: StoredConfig, weights: Weights, batch: int | None = None) -> Stream:
    if config.task != "lm" and config.facts.get("kind") != "frames":
        raise RondelError(
            f"this {config.task} model does not run as a stream; a language model does, and so "
            "does a tagger of numeric frames"
        )
    check_floats(weights.arrays)
    ends = (LanguageEnds if config.task == "lm" else FrameEnds)(config, weights.arrays)
    of_stack = Weights(_of_stack(weights.arrays), _of_stack(weights.programs))
    return Stream(Design.of_model(Settled.of(config.options)), of_stack, batch, ends)


def _of_stack(named: Mapping[str, Item]) -> dict[str, Item]:
    return {
        name.removeprefix("rnn."): item for name, item in named.items() if name.startswith("rnn.")
    }
