"""Results on stdout."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from rondel.data.readers import Data, describe
from rondel.data.reading import counted

_WIDEST_MATRIX = 25  # classes; --json has the confusion matrix of any number


def show_json(value: object) -> None:
    print(json.dumps(value, ensure_ascii=False, indent=2))


def show_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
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
    if "coverage" in figures:
        print(f"\nThe 80% interval covers {figures['coverage']:.1%} of the values.")
    unknown = figures.get("unknown")
    print(
        f"\n{counted(figures['examples'], 'example')}"
        + (f", {unknown:,} unseen in training" if unknown else "")
    )
    if per_class := figures.get("per_class", {}):
        print()
        keys = ["precision", "recall", "f1", "support"]
        show_table(
            ["class", *keys], [(name, *map(scores.get, keys)) for name, scores in per_class.items()]
        )
    if 0 < len(per_class) <= _WIDEST_MATRIX:
        print()
        rows = zip(per_class, figures["confusion"], strict=True)
        show_table(["true \\ predicted", *per_class], [(name, *row) for name, row in rows])


def show_preview(data: Data) -> None:
    print(*describe(data), sep="\n")
    first = data.preview()["first"]
    print()
    examples = [item for item in first if isinstance(item, dict)] if isinstance(first, list) else []
    for example in examples or [{"first": first}]:
        print(
            *(
                f"{name}: {json.dumps(value, ensure_ascii=False)}"
                for name, value in example.items()
            ),
            sep="  ",
        )


def show_findings(figures: dict[str, Any], report: Path | None) -> None:
    for finding in figures["findings"]:
        print(f"- {finding['text']} Try {finding['flag']}.")
    print(*figures["summary"], f"The report is in {report}.", sep="\n")


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:#.4g}" if abs(value) < 1000 else f"{value:,.0f}"
    return "–" if value is None else f"{value:,}" if isinstance(value, int) else str(value)
