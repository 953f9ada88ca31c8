"""A header of several rows, as pandas writes columns with levels, joined into one name each."""

from collections.abc import Collection, Sequence

from rondel.data.tables import column_names


def repeats_a_name(cells: Sequence[str]) -> bool:
    names = [cell.strip() for cell in cells if cell.strip()]
    return len(set(names)) < len(names)


def joined_names(levels: Sequence[Sequence[str]]) -> list[str]:
    """Such as "Close AAA". Above the last level, an empty cell belongs to a merged one."""
    width = max(map(len, levels))
    *upper, last = ([cell.strip() for cell in own] + [""] * (width - len(own)) for own in levels)
    upper = [
        [
            own or (spread if below else "")
            for own, spread, below in zip(cells, unmerged(cells), last, strict=True)
        ]
        for cells in upper
    ]
    return [" ".join(dict.fromkeys(filter(None, own))) for own in zip(*upper, last, strict=True)]


def unmerged(cells: list[str]) -> list[str]:
    """A spreadsheet's merged cells leave all but the first of them empty."""
    filled = cells[:1]
    for cell in cells[1:]:
        filled.append(cell or filled[-1])
    return filled


def asked_for(name: str, others: Sequence[str], known: Collection[str]) -> str:
    """One of a column's `others` names, if an option or a model calls it that; else `name`."""
    return next((own for own in (name, *others) if column_names.key(own) in known), name)
