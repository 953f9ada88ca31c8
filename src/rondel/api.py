"""`train`, `load`, and the `Model` that they return."""

import contextlib
import os
import threading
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
from rondel.tasks.own_cell import put_programs, stored_weights
from rondel.tasks.schema import check_card
from rondel.training import team
from rondel.training.record import to_tensors

if TYPE_CHECKING:
    from rondel.data.output import Predictions
    from rondel.diagnostics import Probe
    from rondel.diagnostics.report import Report

_CHANGEABLE = ("File", "Columns", "Search")


class Model:
    """A trained model, as `rondel.train` and `rondel.load` return it.

    Attributes:
        history: The figures of each validation during training.
    """

    def __init__(self, task: Task, history: list[dict[str, Any]]) -> None:
        self._task, self.history = task, history
        self._turn = threading.RLock()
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
        """The figures of `rondel eval --json`. `options` say how to read the file or to search."""
        with self._using(options) as task:
            return task.evaluate(self._read(data))

    def predict(self, data: Any, *, plot: str | Path | None = None, **options: Any) -> Any:
        """For a Path or a DataFrame, the table of `rondel predict` as a DataFrame.

        A str is one text, never a path, and gives its answer. A list of texts or of arrays gives
        a list of answers. For a forecast, `plot` names a PNG or SVG file to draw.
        """
        if isinstance(data, os.PathLike) or hasattr(data, "iloc"):
            from rondel.data.output import joined

            return joined(self._predictions(data, options, plot))
        with self._using(options) as task:
            return task.answer([data])[0] if isinstance(data, str) else task.answer(list(data))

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
        weights, sampler = stored_weights(self.network), Sampler(temperature, top_k, top_p, seed)
        return "".join(generate(self._task.card, weights, prompt, length, sampler))

    def inspect(
        self,
        data: Any,
        *,
        out: str | Path | None = None,
        pattern: str | None = None,
        **options: Any,
    ) -> "Report":
        """The report of `rondel inspect`, written to `out` if given. A notebook displays it.

        `pattern` is a regular expression: the report names the units that track its matches.
        """
        from rondel.diagnostics.report import make_report

        with self._using(options) as task:
            report = make_report(task, self._read(data), self.history, pattern)
        if out:
            report.save(out)
        return report

    def probe(self, data: Any, **options: Any) -> "Probe":
        """The diagnostics of `network.rnn`, with the task's own loss on a sample of the data."""
        from rondel.diagnostics.specimens import probe_of, specimen

        with self._using(options) as task:
            return probe_of(task, specimen(task, self._read(data), wide=False))

    def onnx_inputs(self, texts: list[Any]) -> dict[str, Any]:
        """The arrays that stand for these texts in the graph that `rondel.to_onnx` writes."""
        from rondel.export.graphs import text_inputs

        return text_inputs(self._task, list(texts))

    def _predictions(
        self, source: Any, options: dict[str, Any], plot: str | Path | None
    ) -> Iterator["Predictions"]:
        from rondel.data.pieces import in_pieces

        if plot and self.task != "forecast":
            raise RondelError(f"--plot draws a forecast, and this is a {self.task} model")
        with self._using(options) as task:
            rowwise = task.rowwise and not task.options.group
            for piece in in_pieces(source, task.options) if rowwise else [source]:
                found = task.predict(self._read(piece, labelled=False))
                if plot:
                    from rondel.data.plots import draw_forecast

                    draw_forecast(found.panels, Path(plot))
                yield found

    def _replies(self, lines: Iterable[str], options: dict[str, Any]) -> Iterator[str]:
        with self._using(options) as task:
            yield from task.reply(lines)

    @contextlib.contextmanager
    def _using(self, given: dict[str, Any]) -> Iterator[Task]:
        """The task, with these options in place of those that it remembers."""
        task, changes = self._task, Options.checked(self.task, given).given()
        if fixed := [name for name in changes if SPECS[name].group not in _CHANGEABLE]:
            raise RondelError(f"{flag(fixed[0])} belongs to training, and cannot change now")
        with self._turn, torch.no_grad():
            task.options = task.card.options.but(**changes)
            try:
                yield task
            finally:
                task.options = task.card.options

    def _read(self, source: Any, labelled: bool = True) -> Data:
        options = self._task.options.but(settled=True)
        data = read(self.task, source, options, labelled, self._task.card.facts)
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
    checked, folder = Options.checked(task, options), None if out is None else Folder(out)
    with team.joined(choose_device(device)) as own:
        return Model(*Run(task, checked, folder, quiet).train(data, valid, own, resume, overwrite))


def load(folder: str | Path, *, device: str | torch.device | None = None) -> Model:
    """Opens a model folder."""
    files = Folder(folder)
    card, stored = files.read_card(), files.read_weights()
    weights = to_tensors(stored.arrays)
    with blame(files.path):
        check_card(card)
        # On the meta device, so that sizes which the weights do not bear out cost nothing.
        with torch.device("meta"):
            task = task_class(card.task, card.facts.get("kind"))(card)
        put_programs(task.network, stored)
        for name, expected in task.network.state_dict().items():
            if name in weights and (
                weights[name].dtype != expected.dtype or weights[name].isnan().any()
            ):
                raise ValueError(f"{name} does not hold {expected.dtype} numbers")
        task.network.load_state_dict(weights, assign=True)
    task.network.to(choose_device(device))
    return Model(task, files.read_history())
