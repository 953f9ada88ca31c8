"""The columns that tell series apart, and the one key that they give each series."""

import re
from collections.abc import Sequence

import numpy as np

from rondel.arrays import Integers
from rondel.data.tables.table import Column


def keys_of(columns: Sequence[Column], rows: int) -> tuple[list[str], Integers]:
    """The sorted keys, and each row's place among them. Without columns, the one key is ""."""
    if not columns:
        return [""], np.zeros(rows, np.int64)
    cells = list(zip(*(column.cells for column in columns), strict=True))
    spelt = {own: _key([cell.strip() for cell in own]) for own in set(cells)}
    keys = sorted(set(spelt.values()))
    places = {key: place for place, key in enumerate(keys)}
    return keys, np.array([places[spelt[own]] for own in cells], np.int64)


def _key(cells: list[str]) -> str:
    """Such as A/x, with a backslash before any slash or backslash of the cells' own."""
    if len(cells) == 1:
        return cells[0]
    return "/".join(re.sub(r"[\\/]", r"\\\g<0>", cell) for cell in cells)


def cells_of(key: str) -> list[str]:
    """Of a key that several columns gave."""
    cells = re.findall(r"((?:\\.|[^\\/])*)/", key + "/", re.DOTALL)
    return [re.sub(r"\\(.)", r"\1", cell) for cell in cells]
