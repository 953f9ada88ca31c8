"""`rondel inspect`: a model's figures, and the page that shows them."""

import html
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from rondel.data.folder import write_whole
from rondel.data.readers import Data
from rondel.diagnostics.activity import Activity
from rondel.diagnostics.charts import charts
from rondel.diagnostics.findings import TRACKED, findings, summary
from rondel.diagnostics.page import render
from rondel.diagnostics.specimens import Specimen, probe_of, specimen
from rondel.diagnostics.units import find_units
from rondel.errors import RondelError
from rondel.tasks import Task


@dataclass(frozen=True, repr=False)
class Report:
    """Attributes:
    figures: What `rondel inspect --json` prints.
    html: The page, which needs no other file.
    """

    figures: dict[str, Any]
    html: str

    def save(self, path: str | Path) -> None:
        write_whole(Path(path).expanduser(), self.html.encode(errors="replace"))

    def _repr_html_(self) -> str:
        """In a frame, so that its styles and its script stay out of the notebook's."""
        frame = '<iframe sandbox="allow-scripts" width="100%" height="900" style="border:0"'
        return f'{frame} srcdoc="{html.escape(self.html)}"></iframe>'


def make_report(
    task: Task, data: Data, history: list[dict[str, Any]], pattern: str | None
) -> Report:
    options, wide = task.options, specimen(task, data, True, pattern)
    activity = probe_of(task, wide).activity()
    probe = probe_of(task, specimen(task, data, False))
    flow, steps = probe.gradient_flow(), len(activity.live)
    ways = [" forwards", " backwards"] if task.network.rnn.bidirectional else [""]  # type: ignore[union-attr]
    names = [f"layer {layer + 1}{way}" for layer in range(options.layers) for way in ways]
    layers = [
        {
            "name": name,
            "horizon": int(flow.horizons[i]) if np.isfinite(flow.horizons[i]) else None,
            "gradient_norms": flow.norms[i][~np.isnan(flow.norms[i])].clip(max=1e300).tolist(),
            "dead": float(activity.dead[i].mean()),
            "saturation": {n: float(own[i].mean()) for n, own in activity.saturation.items()},
            "memory": None if activity.memory is None else float(np.median(activity.memory[i])),
        }
        for i, name in enumerate(names)
    ]
    windows = {2**i for i in range(12) if 2**i < min(steps, flow.norms.shape[1])}
    shares = probe.contributions(norms=True)
    figures = {
        "task": task.card.task,
        "sample": wide.source,
        "step": wide.step,
        "layers": layers,
        "truncation": {
            str(k): probe.truncation_error(k) for k in sorted(windows | {options.bptt or 1})
        },
        "contributions": {name: own.tolist() for name, own in shares.items()},
        "units": _best_units(activity, wide, names),
    }
    figures["findings"] = findings(figures, options, history)
    figures["summary"] = summary(figures)
    plots = charts(figures, history, activity.memory, options.bptt)
    return Report(
        figures, render(task, Path(data.reading.name).name, figures, plots, wide, activity)
    )


def _best_units(activity: Activity, found: Specimen, layers: list[str]) -> dict[str, Any]:
    """For each mask that varies in the text, the best of the hidden and the cell states."""
    best = {}
    states = [name for name in ("hidden", "cell") if name in activity.values]
    for name in (name for name in TRACKED if name in found.masks):
        try:
            ranked = {
                s: find_units(activity.values[s], found.masks[name], activity.live) for s in states
            }
        except ValueError:
            if name == "pattern":
                raise RondelError(
                    f"--pattern matches nothing, or everything, in a half of {found.source}"
                ) from None
            continue
        state = max(ranked, key=lambda own: abs(ranked[own].chosen[0]))
        layer, unit, chosen, held_out = (own[0].item() for own in ranked[state])
        best[name] = {"layer": layers[layer], "unit": unit, "state": state}
        best[name] |= {"chosen": chosen, "held_out": held_out}
    return best
