"""Where a run stands, and how that is stored so that it can go on."""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Annotated, Any

import msgspec
import torch
from torch import Tensor, nn

from rondel.data import folder as files
from rondel.data.folder import Arrays, Card, Folder, Weights
from rondel.tracing.structure import flatten
from rondel.training import team
from rondel.training.optimizer import Updater

Count = Annotated[int, msgspec.Meta(ge=0, le=10**15)]
Amount = Annotated[float, msgspec.Meta(ge=0, le=1e300)]


@dataclass
class Position:
    step: Count = 0
    epoch: Count = 0
    batch: Count = 0  # of the epoch
    seconds: Amount = 0
    progress: Amount = 0  # the share of the budget that is spent
    budget: list[Amount] = field(default_factory=lambda: [0, 0])  # its seconds and epochs
    finished: bool = False
    best: float = math.inf
    best_step: Count = 0
    best_progress: Amount = 0
    history: list[dict[str, float]] = field(default_factory=list)


@dataclass
class Record:
    network: nn.Module
    updater: Updater
    position: Position = field(default_factory=Position)
    carried: Any = None  # the recurrent state between two windows
    best: dict[str, Tensor] = field(default_factory=dict)


def weights_of(network: nn.Module) -> dict[str, Tensor]:
    return {
        name: value.detach().to("cpu", copy=True) for name, value in network.state_dict().items()
    }


def to_arrays(tensors: dict[str, Tensor]) -> Arrays:
    return {name: value.detach().cpu().contiguous().numpy() for name, value in tensors.items()}


def to_tensors(arrays: Arrays) -> dict[str, Tensor]:
    return {name: torch.tensor(value) for name, value in arrays.items()}


class Store:
    """A run's folder. `data` names the examples, so that a resumed run knows them again.
    `stored` gives a network's state_dict the form in which a model is stored.

    Of several processes all call its methods, and the first one writes.
    """

    def __init__(
        self,
        folder: Folder,
        card: Card,
        data: dict[str, str],
        stored: Callable[[dict[str, Tensor]], Weights],
    ) -> None:
        self.folder, self._card, self._data, self._stored = folder, card, data, stored
        self._started, self._written = False, None

    def save(self, record: Record) -> None:
        """The resume state first, as one file that holds the best weights too; then the model."""
        carried = flatten(record.carried)[0]
        mine = {"random.cpu": torch.get_rng_state()}
        mine |= {
            f"carried.{i}": part.float().cpu() for i, part in enumerate(carried) if part is not None
        }
        device = next(record.network.parameters()).device
        if device.type == "cuda":
            mine["random.cuda"] = torch.cuda.get_rng_state(device)
        groups = {f"rank {rank}": own for rank, own in enumerate(team.gathered(mine))}
        if team.rank():
            return
        (self.folder.write_card if self._started else self.folder.start)(self._card)
        self._started = True
        groups |= {"weights": record.network.state_dict(), "best": record.best}
        groups["updater"] = record.updater.tensors()
        tensors = {f"{group}/{n}": v for group, own in groups.items() for n, v in own.items()}
        about = {"position": dataclasses.asdict(record.position), "data": self._data}
        files.write_arrays(self.folder.path / files.RESUME, to_arrays(tensors), about)
        self.publish(record)

    def publish(self, record: Record) -> None:
        if team.rank():
            return
        if record.best is not self._written:
            self.folder.write_weights(self._stored(record.best))
            self._written = record.best  # type: ignore[assignment]
        self.folder.write_history(record.position.history)

    def load(self, record: Record) -> dict[str, str]:
        """Takes up a stored run, and returns the names of the examples that it trained on."""
        path, device = self.folder.file(files.RESUME), next(record.network.parameters()).device
        arrays, about = files.read_arrays(path)
        self._started = True
        with files.blame(path):
            if about["data"] != self._data:
                return dict(about["data"])
            groups: dict[str, dict[str, Tensor]] = {"updater": {}}
            for key, value in to_tensors(arrays).items():
                group, name = key.split("/", 1)
                groups.setdefault(group, {})[name] = value
            record.network.load_state_dict(groups["best"])  # which checks them
            record.network.load_state_dict(groups["weights"])
            record.updater.load(groups["updater"])
            msgspec.convert(about["position"], Position)
            record.position, record.best = Position(**about["position"]), groups["best"]
            files.check_history(record.position.history, record.position.finished)
            mine = groups[f"rank {team.rank()}"]
            count = sum(name.startswith("carried") for name in mine)
            carried = tuple(mine[f"carried.{i}"].to(device) for i in range(count))
            record.carried = carried[0] if len(carried) == 1 else carried or None
            torch.set_rng_state(mine["random.cpu"])
            if device.type == "cuda" and "random.cuda" in mine:
                torch.cuda.set_rng_state(mine["random.cuda"], device)
        return self._data
