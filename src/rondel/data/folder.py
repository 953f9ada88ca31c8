"""The model folder. docs/formats.md describes its files; none of them holds code."""

import contextlib
import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from rondel.data.paths import existing
from rondel.data.vocabulary import Vocabulary
from rondel.errors import RondelError
from rondel.options import SPECS, Options

FORMAT_VERSION = 2
CONFIG, VOCABULARY, HISTORY = "config.json", "vocabulary.json", "history.jsonl"
WEIGHTS, RESUME = "model.safetensors", "resume.safetensors"
ENCODER, ENCODER_FILES = "encoder", ("config.json", "model.safetensors", "preprocessor_config.json")
_HISTORY_KEYS = ("step", "epoch", "train_loss", "valid_loss", "grad_norm", "clipped")

Arrays = dict[str, NDArray[Any]]


@dataclass
class Card:
    """All that describes a model, apart from its weights."""

    task: str
    options: Options
    facts: dict[str, Any] = field(default_factory=dict)  # learnt from the data: classes, scales
    vocabularies: dict[str, Vocabulary] = field(default_factory=dict)
    encoder: Path | None = None  # the folder of a frozen image encoder, which is copied in


class Weights(NamedTuple):
    arrays: Arrays
    programs: Mapping[str, object] = {}  # the JSON of each own cell, by its name in the network


@contextlib.contextmanager
def blame(path: Path) -> Iterator[None]:
    """Whatever goes wrong while a stored file is taken apart is that file's damage."""
    try:
        yield
    except RondelError:
        raise
    except (
        *(ValueError, LookupError, TypeError, AttributeError, ArithmeticError),
        *(RuntimeError, OSError, SafetensorError),
    ) as error:
        lines = [line.strip() for line in str(error).splitlines()]
        cause = f"no {error}" if isinstance(error, KeyError) else " ".join(lines[:2])
        raise RondelError(f"{path} is damaged ({cause[:200]}); copy or make it again") from None


def check_version(path: Path, version: Any) -> None:
    """Every earlier version opens as it is."""
    if type(version) is not int or version < 1:
        raise ValueError(f"{version!r:.40} is no format version")
    if version > FORMAT_VERSION:
        raise RondelError(
            f"{path} has format version {version!r}, and this rondel reads up to "
            f"{FORMAT_VERSION}; upgrade rondel"
        )


def check_history(history: list[dict[str, Any]], needed: bool = False) -> None:
    if needed and not history:
        raise ValueError("its history is empty")
    for line in history:
        if not all(math.isfinite(line[key]) for key in {*line, *_HISTORY_KEYS}):
            raise ValueError("its history holds other things than numbers")


def read_arrays(path: Path) -> tuple[Arrays, Any]:
    """A safetensors file's arrays, and the JSON that `write_arrays` put beside them."""
    with blame(path), safe_open(path, "numpy") as file:
        about = json.loads((file.metadata() or {}).get("rondel", "null"))
        return {name: file.get_tensor(name) for name in file.keys()}, about  # noqa: SIM118


def write_arrays(path: Path, arrays: Arrays, about: Any = None) -> None:
    metadata = None if about is None else {"rondel": json.dumps(about)}
    write_whole(path, safetensors.numpy.save(arrays, metadata))


def write_whole(path: Path, content: bytes | Iterable[bytes]) -> None:
    """Replaces a file atomically: after a crash or on a full disk, the old one is still there."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        partial.unlink(missing_ok=True)
        with partial.open("xb") as file:
            file.writelines([content] if isinstance(content, bytes) else content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise RondelError(f"cannot write {path}: {error.strerror}") from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


class Folder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()

    def has(self, name: str) -> bool:
        return (self.path / name).exists()

    def read_card(self) -> Card:
        if not (existing(self.path) / CONFIG).exists():
            raise RondelError(f"{self.path} is not a model folder: it has no {CONFIG}")
        with blame(self.path / CONFIG):
            config = json.loads(
                self.file(CONFIG).read_bytes(), parse_int=lambda n: int(np.int64(n))
            )
            check_version(self.path, config["format_version"])
            if unknown := sorted(config["options"].keys() - SPECS.keys()):
                raise RondelError(
                    f"{self.path} was trained with the option {unknown[0]!r:.60}, which this "
                    "rondel does not know; upgrade rondel"
                )
            try:
                options = Options.checked(config["task"], config["options"])
            except RondelError as error:
                raise ValueError(error) from None
            facts = dict(config["facts"])
        with blame(self.path / VOCABULARY):
            stored = json.loads(self.file(VOCABULARY).read_bytes())
            vocabularies = {name: Vocabulary(**fields) for name, fields in stored.items()}
        encoder = None
        if options.encoder:
            for name in {*ENCODER_FILES[:2], *(p.name for p in self.path.glob(f"{ENCODER}/*"))}:
                encoder = self.file(f"{ENCODER}/{name}").parent
                if name not in ENCODER_FILES and not name.startswith("."):
                    raise RondelError(f"{encoder} is damaged: {name} does not belong there")
        return Card(config["task"], options, facts, vocabularies, encoder)

    def read_weights(self) -> Weights:
        arrays, about = read_arrays(self.file(WEIGHTS))
        with blame(self.path / WEIGHTS):
            return Weights(arrays, dict(about["programs"]) if about else {})

    def write_weights(self, weights: Weights) -> None:
        """In one file, so that programs and weights always belong together."""
        about = {"programs": weights.programs} if weights.programs else None
        write_arrays(self.path / WEIGHTS, weights.arrays, about)

    def read_history(self) -> list[dict[str, Any]]:
        if not self.has(HISTORY):
            return []
        with blame(self.path / HISTORY):
            history = list(map(json.loads, self.file(HISTORY).read_bytes().splitlines()))
            check_history(history)
            return history

    def file(self, name: str) -> Path:
        """A file to read. A link could lead out of the folder, and a pipe could hang."""
        path = self.path / name
        if not path.is_file() or not path.resolve().is_relative_to(self.path.resolve()):
            problem = "is not a plain file inside it" if path.exists() else "is missing"
            raise RondelError(f"{self.path} is damaged: {name} {problem}; copy or train it again")
        return path

    def start(self, card: Card) -> None:
        """Removes an earlier model, its weights first, and describes the new one."""
        for name in (WEIGHTS, RESUME, HISTORY):
            (self.path / name).unlink(missing_ok=True)
        for name in ENCODER_FILES:
            own = self.path / ENCODER / name
            if card.encoder and (card.encoder / name).exists():
                own.parent.mkdir(exist_ok=True)
                write_whole(own, (card.encoder / name).read_bytes())
            else:
                own.unlink(missing_ok=True)
        self.write_card(card)

    def write_card(self, card: Card) -> None:
        stored = {name: vocabulary.to_json() for name, vocabulary in card.vocabularies.items()}
        write_whole(self.path / VOCABULARY, _json(stored))
        config = {"format_version": FORMAT_VERSION, "task": card.task}
        config |= {"options": card.options.given(), "facts": card.facts}
        write_whole(self.path / CONFIG, _json(config, indent=2))

    def write_history(self, history: list[dict[str, Any]]) -> None:
        write_whole(self.path / HISTORY, b"".join(map(_json, history)))

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Makes the folder, and keeps other runs out of it. A killed run's lock dies with it."""
        import filelock

        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = filelock.FileLock(self.path / ".lock", blocking=False).acquire()
        except filelock.Timeout:
            raise RondelError(f"another run is writing {self.path}; choose another --out") from None
        except OSError as error:
            raise RondelError(f"--out: cannot write {self.path}: {error.strerror}") from None
        with lock:
            yield


def _json(value: Mapping[str, Any], indent: int | None = None) -> bytes:
    return (json.dumps(value, ensure_ascii=False, indent=indent) + "\n").encode()
