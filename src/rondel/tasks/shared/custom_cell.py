"""`--cell` beyond the built-in ones: finding its class, and its place in a model folder.

A folder has the cell's program, never its code. Only a flag that is given now imports a file.
"""

import copy
import hashlib
import sys
import traceback
import types
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from torch import Tensor, nn

from rondel import cells
from rondel.errors import FormatError, RondelError, is_out_of_memory
from rondel.ir.serialization import StoredCell
from rondel.nn.custom_cells.program_cell import ProgramCell, as_program, custom_cells, storable_copy
from rondel.options import cell_file
from rondel.store.folder import Weights
from rondel.store.paths import existing
from rondel.training.checkpoint import to_arrays, to_tensors

CellClass = Callable[[int, int], nn.Module]


def find_cell(name: str) -> CellClass:
    """Returns one of the catalogue, or `file.py:Class`."""
    if not (location := cell_file(name)):
        return getattr(cells, name)
    path, attribute = existing(location[0]), location[1]
    module = types.ModuleType(f"rondel_cell_{path.stem}")
    sys.modules[module.__name__] = module
    module.__file__ = str(path)

    def execute() -> None:
        """Runs the file, not through importlib, which would leave a cache beside the user's
        file."""
        exec(compile(path.read_bytes(), path, "exec"), vars(module))

    sys.path.insert(0, str(path.parent))  # it may import its neighbours, as a script may
    try:
        _reporting_errors(path, "importing it", execute)
    finally:
        sys.path.remove(str(path.parent))
    kinds = {
        key: member
        for key, member in vars(module).items()
        if isinstance(member, type) and issubclass(member, nn.Module)
    }
    if not callable(kind := getattr(module, attribute, None)):
        raise RondelError(
            f"--cell: {path} has no class {attribute}; it has: {', '.join(kinds) or 'none'}"
        )

    def build(input_size: int, hidden_size: int) -> nn.Module:
        call = f"{attribute}({input_size}, {hidden_size})"
        with torch.device("cpu"):  # even where the network is only measured, as it may compute
            cell = _reporting_errors(path, call, lambda: kind(input_size, hidden_size))
        if not isinstance(cell, nn.Module):
            raise RondelError(f"--cell: {call} is no torch.nn.Module")
        return cell

    return build


def _reporting_errors(path: Path, what: str, action: Callable[[], object]) -> object:
    """An error in the user's file is told in a line, with its place. A bug of ours is not."""
    try:
        return action()
    except RondelError:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f.lineno for f in frames if Path(f.filename).resolve() == path.resolve()]
        # rondel refuses a cell's results with the first two, and Python its file with the last.
        refusal = isinstance(error, ValueError | TypeError | SyntaxError)
        ours = Path(frames[-1].filename).is_relative_to(Path(__file__).parents[2])
        if is_out_of_memory(error) or (ours and not lines and not refusal):
            raise
        place = f"{path}, line {lines[-1]}" if lines else str(path)
        raise RondelError(
            f"--cell: {place}: {what} failed with {type(error).__name__}: {error}"
        ) from error


def fingerprint(name: str) -> str:
    """Hashes a cell's file, whatever its line ends."""
    if not (location := cell_file(name)):
        return name
    return hashlib.sha256(existing(location[0]).read_bytes().replace(b"\r\n", b"\n")).hexdigest()


class StoredForm:
    """Gives a network's weights as a folder holds them, with each custom cell as a program."""

    def __init__(self, network: nn.Module) -> None:
        self._network = network
        self._cells = [
            (name, storable_copy(layer.cell), width)
            for name, layer, width, _ in custom_cells(network)
        ]

    def __call__(self, state: Mapping[str, Tensor] | None = None) -> Weights:
        """Returns the weights of the network as it is, or with this state_dict."""
        tensors, programs = dict(state or self._network.state_dict()), {}
        for name, layer, width in self._cells:
            prefix = f"{name}."
            keys = [key for key in tensors if key.startswith(prefix)]
            layer.cell.load_state_dict({key.removeprefix(prefix): tensors.pop(key) for key in keys})
            program = as_program(layer, width)
            tensors |= program.state_dict(prefix=prefix)
            programs[name] = program.stored.to_json()
        return Weights(to_arrays(tensors), programs)

    def check(self, cell: str) -> None:
        """Refuses before training what could not be stored after it."""
        path = Path((cell_file(cell) or [cell])[0])
        _reporting_errors(
            path, "a step", lambda: put_programs(copy.deepcopy(self._network), self())
        )


def put_programs(network: nn.Module, weights: Weights) -> None:
    """Gives the network's custom cells their stored programs."""
    for name, layer, width, units in custom_cells(network):
        stored = StoredCell.from_json(weights.programs[name])
        sizes = stored.program.inputs[0], stored.program.outputs[0].width
        if sizes != (width, units):
            raise FormatError(
                f"expected a cell from {width} to {units} numbers, "
                f"got one from {sizes[0]} to {sizes[1]}"
            )
        arrays = {key: weights.arrays[f"{name}.{key}"] for key in stored.sizes()}
        layer.cell = ProgramCell(stored, to_tensors(arrays))


class Absent(nn.Module):
    """Holds the place of a cell until `put_programs` fills it."""

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__()
