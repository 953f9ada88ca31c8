"""`train`, `load`, and the `Model` that they return."""

import os
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from rondel.data.folder import Folder, blame
from rondel.data.readers import Data, read
from rondel.errors import RondelError, RondelWarning
from rondel.options import SPECS, Options, flag
from rondel.run import Run, choose_device
from rondel.runtime.sampler import Sampler, generate
from rondel.tasks import Task, task_class
from rondel.training.record import to_arrays, to_tensors

if TYPE_CHECKING:
    from rondel.data.output import Predictions


class Model:
    """A trained model, as `rondel.train` and `rondel.load` return it.

    Attributes:
        history: The figures of each validation during training.
    """

    def __init__(self, task: Task, history: list[dict[str, Any]]) -> None:
        self._task, self.history = task, history
        task.network.eval()

    def __repr__(self) -> str:
        options = self._task.options
        return f"<rondel.Model {self.task}: {options.cell} {options.layers}×{options.hidden}>"

    @property
    def task(self) -> str:
        return self._task.card.task

    @property
    def options(self) -> dict[str, Any]:
        """What it was trained with, defaults included."""
        return self._task.card.options.given()

    @property
    def network(self) -> nn.Module:
        """The torch module. Its recurrent stack is `network.rnn`; the rest may change."""
        return self._task.network

    def evaluate(self, data: Any, **options: Any) -> dict[str, Any]:
        """The figures of `rondel eval --json`. `options` say how to read the file."""
        with torch.no_grad():
            return self._task.evaluate(self._read(data, options))

    def predict(self, data: Any, *, plot: str | Path | None = None, **options: Any) -> Any:
        """For a Path or a DataFrame, the table of `rondel predict` as a DataFrame.

        A str is one text, never a path, and gives its answer. A list of texts or of arrays gives
        a list of answers. For a forecast, `plot` names a PNG or SVG file to draw.
        """
        if isinstance(data, os.PathLike) or hasattr(data, "iloc"):
            return self._predictions(data, options, plot).frame
        with torch.no_grad():
            if isinstance(data, str):
                return self._task.answer([data])[0]
            return self._task.answer(list(data))

    def sample(
        self,
        prompt: str = "",
        *,
        length: int = 500,
        temperature: float = 0.8,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
    ) -> str:
        """The prompt, and the `length` tokens that a language model writes after it."""
        weights, sampler = (
            to_arrays(self.network.state_dict()),
            Sampler(temperature, top_k, top_p, seed),
        )
        return "".join(generate(self._task.card, weights, prompt, length, sampler))

    def _predictions(
        self, source: Any, options: dict[str, Any], plot: str | Path | None
    ) -> "Predictions":
        if plot and self.task != "forecast":
            raise RondelError(f"--plot draws a forecast, and this is a {self.task} model")
        with torch.no_grad():
            found = self._task.predict(self._read(source, options, labelled=False))
        if plot:
            from rondel.data.plots import draw_forecast

            draw_forecast(found.panels, Path(plot))
        return found

    def _replies(self, lines: Iterable[str]) -> Iterator[str]:
        with torch.no_grad():
            yield from self._task.reply(lines)

    def _read(self, source: Any, given: dict[str, Any], labelled: bool = True) -> Data:
        changes = Options.checked(self.task, given).given()
        if fixed := [name for name in changes if SPECS[name].group not in ("File", "Columns")]:
            raise RondelError(f"{flag(fixed[0])} belongs to training, and cannot change now")
        data = read(
            self.task,
            source,
            self._task.card.options.but(**changes, settled=True),
            labelled,
            self._task.card.facts,
        )
        for note in data.reading.notes:
            warnings.warn(f"{data.reading.name}: {note}", RondelWarning, stacklevel=3)
        return data


def train(
    task: str,
    data: Any,
    *,
    out: str | Path | None = None,
    valid: Any = None,
    resume: bool = False,
    overwrite: bool = False,
    device: str | torch.device | None = None,
    quiet: bool = False,
    **options: Any,
) -> Model:
    """Trains a model, as `rondel train` does. `options` are its flags: `batch_size=16`.

    Without `out` nothing is written. `quiet` silences the progress on stderr.
    """
    run = Run(task, Options.checked(task, options), None if out is None else Folder(out), quiet)
    return Model(*run.train(data, valid, choose_device(device), resume, overwrite))


def load(folder: str | Path, *, device: str | torch.device | None = None) -> Model:
    """Opens a model folder."""
    files = Folder(folder)
    card, weights = files.read_card(), to_tensors(files.read_weights())
    with blame(files.path):
        # On the meta device, so that sizes which the weights do not bear out cost nothing.
        with torch.device("meta"):
            task = task_class(card.task, card.facts.get("kind"))(card)
        for name, expected in task.network.state_dict().items():
            if name in weights and (
                weights[name].dtype != expected.dtype or weights[name].isnan().any()
            ):
                raise ValueError(f"{name} does not hold {expected.dtype} numbers")
        task.network.load_state_dict(weights, assign=True)
    task.network.to(choose_device(device))
    return Model(task, files.read_history())
