"""The report as one HTML file, with its plots, data and font inside."""

import base64
import io
import re
from typing import Any

import jinja2
import numpy as np
from fontTools import subset

from rondel.data.plots import korean_font
from rondel.data.subwords import SPACE
from rondel.diagnostics.activity import Activity, Array, is_sigmoid
from rondel.diagnostics.findings import TRACKED
from rondel.diagnostics.specimens import Specimen
from rondel.tasks import Task

_MOST_VALUES = 4_200_000  # of a byte each, which keeps the file under 8 MB
_STEPS_SHOWN, _MOST_ROWS, _CHANNELS = 1600, 24, 4
_HANGUL = re.compile("[ㄱ-ㆎ가-힣]")


def render(
    task: Task,
    name: str,
    figures: dict[str, Any],
    plots: dict[str, bytes],
    found: Specimen,
    activity: Activity,
) -> str:
    loader = jinja2.PackageLoader("rondel.diagnostics", "")
    environment = jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.filters["base64"] = _base64
    shown = {
        "name": name,
        "viewer": _viewer(figures, found, activity),
        "attention": _attention(task, found) if task.options.attention else [],
    }
    return environment.get_template("report.html").render(
        **shown,
        figures=figures,
        plots=plots,
        tracked=TRACKED,
        network=str(task.network.rnn),
        font=_font(str(shown)),
    )


def _base64(content: bytes) -> str:
    return base64.b64encode(content).decode()


def _viewer(figures: dict[str, Any], found: Specimen, activity: Activity) -> dict[str, Any]:
    """Some rows, and for each layer the values of as many units as fit, the liveliest first."""
    lengths, names = activity.live.sum(0), [layer["name"] for layer in figures["layers"]]
    room = _MOST_VALUES // (len(names) * len(activity.values))
    most = min(_STEPS_SHOWN, room // 8)
    rows = _telling_rows(found, lengths, most)
    lengths = lengths[rows].clip(max=most)
    times, places = np.concatenate(list(map(np.arange, lengths))), np.repeat(rows, lengths)
    layers = []
    for i, name in enumerate(names):
        values = {signal: own[i, times, places] for signal, own in activity.values.items()}
        spreads = values["hidden"].std(0)
        spreads[[own["unit"] for own in figures["units"].values() if own["layer"] == name]] = np.inf
        units = np.argsort(-spreads, kind="stable")[: room // len(times)]
        kept = np.sort(units)
        signals = {signal: _quantised(signal, own.T[kept]) for signal, own in values.items()}
        memory = None if activity.memory is None else activity.memory[i, kept].round(1).tolist()
        layers.append(
            {"name": name, "units": kept.tolist(), "first": int(units[0]), "memory": memory}
            | {"signals": signals, "size": len(spreads)}
        )
    shown = []
    for row, length in zip(rows, lengths.tolist(), strict=True):
        title, tokens, series = found.rows[row]
        if series is not None:
            series = series[:: -(-len(series) // 1000), :_CHANNELS].T.astype(float).round(3)
        lines = None if series is None else np.where(np.isnan(series), None, series).tolist()  # type: ignore[call-overload]
        tokens = tokens and [token[:100] for token in tokens[:length]]
        shown.append({"title": title[:300], "steps": length, "tokens": tokens, "series": lines})
    return {"rows": shown, "layers": layers, "signals": list(activity.values), "steps": len(times)}


def _telling_rows(found: Specimen, lengths: Array, steps: int) -> list[int]:
    """From the half that did not choose the units, those with the most to track first."""
    rows = np.arange(len(lengths) // 2, len(lengths))
    marks = [mask[:, rows] for mask in found.masks.values() if mask.dtype == bool]
    changes = sum((np.diff(own, axis=0).sum(0).clip(max=4) for own in marks), np.zeros(len(rows)))
    rows = rows[np.argsort(-changes, kind="stable")][:_MOST_ROWS]
    return rows[: max(lengths[rows].cumsum().searchsorted(steps, "right"), 1)].tolist()


def _quantised(signal: str, values: Array) -> dict[str, Any]:
    """[units, steps] as signed bytes, each unit's in units of its own `scale` / 127."""
    values = np.nan_to_num(values).astype(float)
    scales = np.ones(len(values)) if is_sigmoid(signal) else abs(values).max(1).clip(1e-6)
    codes = (127 * values / scales[:, None]).round().astype(np.int8)
    return {"codes": _base64(codes.tobytes()), "scales": [float(f"{s:.3g}") for s in scales]}


def _attention(task: Any, found: Specimen) -> list[dict[str, Any]]:
    """Where the decoder looks while it is fed the true output, for a few short sentences."""
    ((sources, sizes), targets, lengths) = batch = next(task.placed([found.batch]))
    weights = task.network.teach(*batch).attention.cpu()

    def words(side: str, numbers: Any) -> list[str]:
        known = task.card.vocabularies[side].tokens
        return [known[n].replace(SPACE, "").replace("\n", "⏎") or "␣" for n in numbers.tolist()]

    return [
        {
            "source": words("source", sources[: min(sizes[i], 40), i]),
            "target": words("target", targets[: min(lengths[i], 40), i]),
            "weights": weights[i, :40, : min(sizes[i], 40)].double().round(decimals=2).tolist(),
        }
        for i in (sizes - 11).abs().argsort(stable=True)[:4].tolist()
    ]


def _font(text: str) -> bytes:
    """The Hangul that the page uses, for machines that have no Korean font."""
    if not (letters := "".join(set(_HANGUL.findall(text)))):
        return b""
    options = subset.Options(
        flavor="woff", hinting=False, drop_tables=["TSI0", "TSI1", "TSI2", "TSI3", "TSI5", "DSIG"]
    )
    font, subsetter = subset.load_font(korean_font(), options), subset.Subsetter(options)
    subsetter.populate(text=letters)
    subsetter.subset(font)
    subset.save_font(font, content := io.BytesIO(), options)
    font.close()
    return content.getvalue()
