"""One run of `train`: from data and options to a trained task and its folder."""

import contextlib
import functools
import hashlib
import json
import math
import shlex
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from rondel.data import folder as files
from rondel.data.folder import Card, Folder
from rondel.data.readers import Data, describe, read
from rondel.errors import RondelError
from rondel.options import Options, cell_file, flag
from rondel.tasks import Task, task_class
from rondel.tasks.own_cell import check_cells, find_cell, fingerprint, stored_weights
from rondel.tasks.parts import Layer
from rondel.training import team
from rondel.training.job import Job
from rondel.training.loop import Loop
from rondel.training.progress import Display, clock
from rondel.training.record import Position, Record, Store, weights_of

_BUDGET = ("minutes", "epochs")
_REFIT_STEPS = 300
_MOST_WEIGHTS = 10**9  # training holds five floats for each


def choose_device(name: str | torch.device | None) -> torch.device:
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError):
        raise RondelError(f"--device: this machine has no {name!r}; try cpu") from None
    return device


class Run:
    def __init__(self, task: str, options: Options, out: Folder | None, quiet: bool) -> None:
        self._task, self._options, self._folder = task, options, out
        self._display = Display(quiet or team.rank() > 0)
        # Called before the first step and at each validation, with the share of the budget spent.
        self.watch: Callable[[Task, float], None] = lambda task, progress: None

    def train(
        self, source: Any, valid: Any, device: torch.device, resume: bool, overwrite: bool
    ) -> tuple[Task, list[dict[str, Any]]]:
        """Returns the task, with the best weights in its network, and the history."""
        stored = self._stored_card(resume, overwrite)
        if any(own != bool(stored) for own in team.gathered(bool(stored))):
            raise RondelError("cannot resume: --out must be a folder that all machines share")
        card, train, held_out = self._prepare(source, valid, stored)
        folder = self._folder
        lock = folder.locked() if folder and not team.rank() else contextlib.nullcontext()
        with lock, torch.random.fork_rng():
            torch.manual_seed(card.options.seed)
            task = task_class(self._task, card.facts.get("kind"))(card)
            task.initialise(train)
            if card.options.own_cell:
                check_cells(task.network, task.options.cell)
            task.network.to(device)
            if team.rank():  # so that each process draws dropout masks of its own
                torch.manual_seed(task.options.seed + team.rank())
            names = _fingerprints(card, train, held_out)
            stored_form = functools.partial(stored_weights, task.network)
            store = Store(folder, card, names, stored_form) if folder else None
            loop = Loop(task.job(train, held_out), card.options, store, self._display)
            loop.on_validation = lambda progress: self.watch(task, progress)
            if stored and store and not self._take_up(loop, store, names):
                task.network.load_state_dict(loop.record.best)
            else:
                self._display.say(_network_line(task))
                self.watch(task, 0)
                loop.run()
                self._display.say(_outcome(loop.record.position, folder))
            self._finish(task, loop.record, store)
        return task, loop.record.position.history

    def _finish(self, task: Task, record: Record, store: Store | None) -> None:
        """A refit starts from the stored best weights and a fixed seed, so it can be done again."""

        def refit(job: Job) -> None:
            torch.manual_seed(task.options.seed + team.rank())
            steps = min(max(record.position.best_step // 2, _REFIT_STEPS // 2), _REFIT_STEPS)
            epochs = math.ceil(steps / job.epoch(np.random.default_rng(0)).size)
            options = task.card.options.but(minutes=None, epochs=epochs, lr=task.options.lr / 2)
            with torch.enable_grad():
                Loop(job, options, None, Display(quiet=True)).run()
            record.best = weights_of(task.network)

        task.network.eval()
        with torch.no_grad():
            for line in task.finish(refit):
                self._display.say(line)
        if store:
            store.publish(record)

    def _stored_card(self, resume: bool, overwrite: bool) -> Card | None:
        """The card of the run to go on with, if there is one."""
        folder = self._folder
        if resume and (overwrite or folder is None):
            raise RondelError("--resume needs --out, and cannot go with --overwrite")
        if folder is None or overwrite:
            return None
        if resume and (folder.has(files.RESUME) or folder.has(files.WEIGHTS)):
            return folder.read_card()
        if not resume and any(map(folder.has, (files.CONFIG, files.RESUME, files.WEIGHTS))):
            raise RondelError(
                f"{folder.path} already holds a model; give --resume to go on with it, "
                "--overwrite to replace it, or another --out"
            )
        return None

    def _prepare(self, source: Any, valid: Any, stored: Card | None) -> tuple[Card, Data, Data]:
        options = self._resumed_options(stored) if stored else self._options
        cell_class = find_cell(str(options.cell)) if options.own_cell else None
        data = read(self._task, source, options)
        options = options.but(**data.reading.choices)
        kind = task_class(self._task, getattr(data, "kind", None))
        train, held_out = kind.split(data, options) if valid is None else (data, data)
        card = kind.design(train, options)
        card.options = card.options.but(cell_class=cell_class)
        with torch.device("meta"):
            weights = _weight_count(kind(card))
        if weights > _MOST_WEIGHTS:
            raise RondelError(
                f"the network would have {weights:,} weights, and the limit is {_MOST_WEIGHTS:,}; "
                "lower --hidden, --layers or --embedding"
            )
        if valid is not None:
            held_out = read(self._task, valid, card.options.but(settled=True), facts=card.facts)
        card.facts["asked"] = stored.facts.get("asked", {}) if stored else self._options.given()
        for part in [data] if valid is None else [data, held_out]:
            for line in describe(part):
                self._display.say(line)
        return card, train, held_out

    def _resumed_options(self, stored: Card) -> Options:
        if stored.task != self._task:
            raise RondelError(f"cannot resume: the stored run is {stored.task}, not {self._task}")
        given, before = self._options.given(), stored.options
        budget = {name: given.pop(name, None) for name in _BUDGET}
        if file := cell_file(before.cell or ""):
            # A path in a folder is never imported. The file may have moved; its text is checked.
            if (cell_file(given.get("cell", "")) or ["", ""])[1] != file[1]:
                raise RondelError(
                    "cannot resume without the cell's code, which a model folder never holds; "
                    f"give --cell {shlex.quote(str(before.cell))} again"
                )
            before = before.but(cell=given["cell"])
        for name, value in given.items():
            # The same command again is always right, whatever the data made of its flags.
            if value == stored.facts.get("asked", {}).get(name):
                continue
            if value != (was := getattr(before, name)) and (value or was):
                raise RondelError(
                    f"cannot resume with {flag(name)} {value}: the run has {was or 'none'}, "
                    "and only --minutes or --epochs may change"
                )
        return before.but(**budget) if any(budget.values()) else before

    def _take_up(self, loop: Loop, store: Store, names: dict[str, str]) -> bool:
        """Loads the stored run, and says whether any of its budget is left."""
        stored = store.load(loop.record)
        if changed := [name for name in names if names[name] != stored.get(name)]:
            raise RondelError(
                f"cannot resume: the {' and the '.join(changed)} changed since the run began; "
                "restore that, or start again with --overwrite"
            )
        if loop.spent():
            self._display.say(
                f"The run in {store.folder.path} has finished; a larger budget would extend it."
            )
            return False
        self._display.say(f"Resuming at step {loop.record.position.step:,}.")
        return True


def _fingerprints(card: Card, train: Data, held_out: Data) -> dict[str, str]:
    tokens = json.dumps([vocabulary.tokens for vocabulary in card.vocabularies.values()])
    cell = {"cell": fingerprint(str(card.options.cell))} if card.options.own_cell else {}
    return cell | {
        "training data": train.digest(),
        "validation data": held_out.digest(),
        "vocabulary": hashlib.sha256(tokens.encode()).hexdigest(),
        "number of processes": str(team.size()),
    }


def _outcome(at: Position, folder: Folder | None) -> str:
    early = "" if at.progress == 1 else ", until validation stalled"
    kept = f"kept the weights of step {at.best_step:,} of {at.step:,}"
    return f"Trained for {clock(at.seconds)}{early}; {kept}" + (
        f" in {folder.path}." if folder else "."
    )


def _weight_count(task: Task) -> int:
    return sum(parameter.numel() for parameter in task.network.parameters())


def _network_line(task: Task) -> str:
    layer = task.network.rnn
    assert isinstance(layer, Layer)
    kernel = layer.explain(next(task.network.parameters()).new_zeros(1, 1, layer.input_size))
    kernel = kernel.replace("\n", "\n  ")
    return f"{layer}, {_weight_count(task):,} weights in all\n  {kernel}"
