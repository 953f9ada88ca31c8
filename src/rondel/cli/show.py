"""Results on stdout."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text


def show_json(value: Any) -> None:
    print(json.dumps(value, ensure_ascii=False, indent=2))


def show_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """The first column names the row. Cells are plain text, whatever markup they seem to hold."""
    table = Table(box=None, pad_edge=False)
    for i, name in enumerate(header):
        table.add_column(Text(name), justify="right" if i else "left")
    for row in rows:
        table.add_row(*(Text(_cell(value)) for value in row))
    Console(width=10_000).print(table)


def show_figures(figures: dict[str, Any]) -> None:
    baseline = figures["baseline"]
    names = [name for name, value in baseline.items() if isinstance(value, float | None)]
    show_table(["", "model", baseline["method"]], [(n, figures[n], baseline[n]) for n in names])
    unknown = figures.get("unknown")
    print(
        f"\n{figures['examples']:,} examples"
        + (f", {unknown:,} unseen in training" if unknown else "")
    )


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:#.4g}" if abs(value) < 1000 else f"{value:,.0f}"
    return "–" if value is None else f"{value:,}" if isinstance(value, int) else str(value)
