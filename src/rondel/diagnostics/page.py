"""The report as one HTML file, with its plots, data and font inside."""

import base64
import io
import re

import jinja2
import numpy as np
from fontTools import subset

from rondel.data.output.plots import korean_font
from rondel.diagnostics.activity import Activity, Array, is_sigmoid
from rondel.diagnostics.figures import ReportFigures
from rondel.diagnostics.findings import TRACKED
from rondel.tasks import AnyTask
from rondel.tasks.shared.specimen import Alignment, Specimen

_MOST_VALUES = 4_200_000  # of a byte each, which keeps the file under 8 MB
_STEPS_SHOWN, _MOST_ROWS, _CHANNELS = 1600, 24, 4
_HANGUL = re.compile("[ㄱ-ㆎ가-힣]")


def render(
    task: AnyTask,
    name: str,
    figures: ReportFigures,
    plots: dict[str, bytes],
    viewed: dict[str, object],
    attention: list[Alignment],
) -> str:
    loader = jinja2.PackageLoader("rondel.diagnostics", "")
    environment = jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.filters["base64"] = _base64
    shown = {
        "name": name,
        "viewer": viewed,
        "attention": attention,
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


def viewer(
    figures: ReportFigures, found: Specimen, masks: dict[str, Array], activity: Activity
) -> dict[str, object]:
    """Some rows, and for each layer the values of as many units as fit, the liveliest first."""
    lengths, names = activity.live.sum(0), [layer["name"] for layer in figures["layers"]]
    room = _MOST_VALUES // (len(names) * len(activity.values))
    most = min(_STEPS_SHOWN, room // 8)
    rows = _telling_rows(masks, lengths, most)
    lengths = lengths[rows].clip(max=most)
    times, places = np.concatenate(list(map(np.arange, lengths))), np.repeat(rows, lengths)
    layers = []
    for i, name in enumerate(names):
        values = {
            signal: recorded[i, times, places] for signal, recorded in activity.values.items()
        }
        spreads = values["hidden"].std(0)
        spreads[[best["unit"] for best in figures["units"].values() if best["layer"] == name]] = (
            np.inf
        )
        units = np.argsort(-spreads, kind="stable")[: room // len(times)]
        kept = np.sort(units)
        signals = {
            signal: _quantised(signal, recorded.T[kept]) for signal, recorded in values.items()
        }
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


def _telling_rows(masks: dict[str, Array], lengths: Array, steps: int) -> list[int]:
    """From the half that did not choose the units, those with the most to track first."""
    rows = np.arange(len(lengths) // 2, len(lengths))
    marks = [mask[:, rows] for mask in masks.values() if mask.dtype == bool]
    changes = sum((np.diff(mark, axis=0).sum(0).clip(max=4) for mark in marks), np.zeros(len(rows)))
    rows = rows[np.argsort(-changes, kind="stable")][:_MOST_ROWS]
    return rows[: max(lengths[rows].cumsum().searchsorted(steps, "right"), 1)].tolist()


def _quantised(signal: str, values: Array) -> dict[str, object]:
    """[units, steps] as signed bytes, each unit's in units of its own `scale` / 127."""
    values = np.nan_to_num(values).astype(float)
    scales = np.ones(len(values)) if is_sigmoid(signal) else abs(values).max(1).clip(1e-6)
    codes = (127 * values / scales[:, None]).round().astype(np.int8)
    return {"codes": _base64(codes.tobytes()), "scales": [float(f"{s:.3g}") for s in scales]}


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
