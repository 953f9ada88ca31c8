"""A layer or a model that takes one frame at a time and carries its state."""

import hashlib
import math
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import ArrayLike

from rondel.arrays import Flags, Floats32, Integers
from rondel.errors import RondelError
from rondel.isa import current_isa
from rondel.options import Settled
from rondel.program.narrow import Precision, check_precision
from rondel.runtime.ends import Ends, FrameEnds, LanguageEnds
from rondel.runtime.stack import Design, built_in_stack, check_floats, program_stack, read_layer
from rondel.store.config import StoredConfig
from rondel.store.files import reporting_damage
from rondel.store.folder import CONFIG, VOCABULARY, WEIGHTS, Folder, Weights
from rondel.store.paths import existing

_MOST_ROWS = 1 << 20
Item = TypeVar("Item")


class Network:
    """What the streams of one model share. Nothing in it changes."""

    def __init__(
        self, design: Design, weights: Weights, rows: int, precision: Precision, ends: Ends | None
    ) -> None:
        if design.bidirectional:
            raise RondelError(
                "a bidirectional layer cannot run as a stream: its reverse direction starts at the "
                "end of the sequence, which a stream has not seen yet"
            )
        if weights.programs:
            stack = program_stack(design, weights, rows, precision)
        else:
            stack = built_in_stack(design, weights.arrays, rows, precision)
        self.stack, self.ends = stack, ends
        if ends:  # so that ends which do not fit the stack are found now
            ends.after(np.zeros(stack.core.output_size, np.float32))
            if ends.before(np.zeros(ends.frame_shape, int)).shape != (stack.input_size,):
                raise ValueError("the input does not fit the first layer")


_open: WeakValueDictionary[object, Network] = WeakValueDictionary()


class Stream:
    """Made by `Stream.load`. Calls from several threads take turns.

    Attributes:
        batch: The number of independent streams, or None for one without a batch axis.
        labels: For a model, the token or label that each probability is for; else None.
    """

    def __init__(self, network: Network, batch: int | None) -> None:
        stack, ends = network.stack, network.ends
        self.batch, self._network, self._ends = batch, network, ends
        self.labels = ends.labels if ends else None
        shapes = [(len(part), batch or 1, part.shape[-1]) for part in stack.initial]
        sizes = list(map(math.prod, shapes))
        self._state = np.empty(sum(sizes), np.float32)
        self._parts = list(map(np.reshape, np.split(self._state, np.cumsum(sizes)), shapes))
        self._run, self._lock = stack.core.run, threading.Lock()
        rows = () if batch is None else (batch,)
        self._in = (*rows, *(ends.frame_shape if ends else [stack.input_size]))
        self._out = (*rows, stack.core.output_size)
        self.reset()

    @classmethod
    def load(
        cls, path: str | Path, batch: int | None = None, *, weights: Precision = "float32"
    ) -> "Stream":
        """Opens a layer file written by `rondel.save`, or a model folder.

        The recurrent layers hold their matrices as `weights`: "float32", "float16" or "int8". A
        file with a narrow type keeps it. Streams of the same model share their weights.
        """
        check_precision(weights)
        if batch is not None and not (
            isinstance(batch, int | np.integer) and 1 <= batch <= _MOST_ROWS
        ):
            raise RondelError(f"batch: expected None or 1 to {_MOST_ROWS:,}, got {batch!r}")
        path, rows = existing(path), batch or 1
        with reporting_damage(path):
            key = _digest(path), rows, weights, current_isa()
            if (network := _open.get(key)) is None:
                network = _read(path, rows, weights)
                if _digest(path) == key[0]:  # else it was replaced meanwhile
                    _open[key] = network
        return cls(network, batch)

    def step(self, x: ArrayLike) -> Floats32:
        """Takes one frame, [D] or [batch, D], and returns a fresh array."""
        ends = self._ends
        x = ends.read(x, False) if ends else np.asarray(x, np.float32, "C")
        if x.shape != self._in:
            raise ValueError(f"expected a frame of shape {list(self._in)}, got {list(x.shape)}")
        y = np.empty(self._out, np.float32)
        with self._lock:
            self._run(np.ascontiguousarray(ends.before(x)) if ends else x, y, self._state)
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
            self._run(np.ascontiguousarray(ends.before(xs)) if ends else xs, ys, self._state)
        return ends.after(ys) if ends else ys

    @property
    def state(self) -> Any:
        """A copy of the state, shaped as torch shapes it: h, or a tuple such as (h, c)."""
        with self._lock:
            parts = [np.array(part if self.batch else part[:, 0]) for part in self._parts]
        return tuple(parts) if len(parts) > 1 else parts[0]

    @state.setter
    def state(self, state: Any) -> None:
        shapes = [part.shape for part in self._parts]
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
            for own, part in zip(self._parts, parts, strict=True):
                own[...] = part.reshape(own.shape)

    def reset(self, rows: int | slice | Sequence[int] | Integers | Flags | None = None) -> None:
        """Restores the first state: of all rows, or of those in an index, a list or a mask."""
        chosen = np.zeros(self.batch or 1, bool)
        chosen[slice(None) if rows is None else rows] = True
        with self._lock:
            for part, initial in zip(self._parts, self._network.stack.initial, strict=True):
                part[:, chosen] = initial


def _digest(path: Path) -> bytes:
    """Of all that a stream reads there."""
    files = [path / name for name in (CONFIG, VOCABULARY, WEIGHTS)] if path.is_dir() else [path]
    digest = hashlib.sha256()
    for file in filter(Path.is_file, files):
        with file.open("rb") as content:
            digest.update(hashlib.file_digest(content, "sha256").digest())
    return digest.digest()


def _read(path: Path, rows: int, precision: Precision) -> Network:
    if path.is_dir():
        folder = Folder(path)
        return model_network(folder.read_config(), folder.read_weights(), rows, precision)
    design, arrays, stored = read_layer(path)
    return Network(
        design, Weights(arrays), rows, precision if stored == "float32" else stored, None
    )


def model_network(
    config: StoredConfig, weights: Weights, rows: int = 1, precision: Precision = "float32"
) -> Network:
    if config.task != "lm" and config.facts.get("kind") != "frames":
        raise RondelError(
            f"this {config.task} model does not run as a stream; a language model does, and so "
            "does a tagger of numeric frames"
        )
    check_floats(weights.arrays)
    ends = (LanguageEnds if config.task == "lm" else FrameEnds)(config, weights.arrays)
    of_stack = Weights(_of_stack(weights.arrays), _of_stack(weights.programs))
    return Network(Design.of_model(Settled.of(config.options)), of_stack, rows, precision, ends)


def _of_stack(named: Mapping[str, Item]) -> dict[str, Item]:
    return {
        name.removeprefix("rnn."): item for name, item in named.items() if name.startswith("rnn.")
    }
