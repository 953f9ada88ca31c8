"""From a model's figures to plain words: what is wrong, by how much, and which flag to try."""

import statistics
from collections.abc import Iterator

from rondel.diagnostics.figures import Finding, Measurements
from rondel.options import Options
from rondel.store.folder import History

TRACKED = {
    "quotes": "being inside quotation marks",
    "if": "being inside the condition of an if",
    "comment": "being inside a comment",
    "depth": "the depth of brackets",
    "position": "the position in the line",
    "pattern": "your pattern",
}
# Steps of gradient that are too few. A vanilla RNN has a ready remedy; gates that have learnt to
# keep nothing, and stay at 1/2, reach 1% after 7 steps.
_SHORT_VANILLA, _SHORT = 16, 8
_GROWTH = 100
_CUT_OFF = 0.5
_RISE = 1.05

_Found = tuple[str, float, str, str]  # a Finding's values


def findings(figures: Measurements, options: Options, history: History) -> list[Finding]:
    found = [*_gradients(figures, options), *_training(history, options), *_units(figures, options)]
    return [Finding(name=n, figure=figure, text=text, flag=flag) for n, figure, text, flag in found]


def summary(figures: Measurements, faults: list[Finding]) -> list[str]:
    """What is worth knowing of a healthy model too."""
    lines = [] if faults else ["No fault stands out."]
    horizon, step = _horizon(figures), figures["step"]
    if horizon is None:
        lines.append(f"Gradients stay above 1% over all {_reach(figures):,} {step}s examined.")
    elif not any(fault["name"] == "vanishing" for fault in faults):
        lines.append(f"Gradients reach back {horizon:,} {step}s before they fall to 1%.")
    return lines + [
        f"Unit {unit['unit']} of {unit['layer']} ({unit['state']}) is the best at tracking "
        f"{TRACKED[name]}: correlation {unit['held_out']:.2f} on held-out text."
        for name, unit in figures["units"].items()
    ]


def _horizon(figures: Measurements) -> int | None:
    horizons = [layer["horizon"] for layer in figures["layers"]]
    return None if None in horizons else max(steps or 0 for steps in horizons)


def _reach(figures: Measurements) -> int:
    return max(len(layer["gradient_norms"]) for layer in figures["layers"])


def _gradients(figures: Measurements, options: Options) -> Iterator[_Found]:
    horizon, step = _horizon(figures), figures["step"]
    short = _SHORT_VANILLA if options.cell == "rnn" else _SHORT
    if horizon is not None and horizon <= min(short, _reach(figures) / 4):
        text = (
            f"Gradients die after {horizon} {step}s: there they have fallen to 1%. If the answer "
            "rests on anything further back, the model is not learning it."
        )
        other = "--layer-norm" if _lacks_norm(options) else "--minutes, with more"
        yield "vanishing", horizon, text, "--cell lstm" if options.cell == "rnn" else other
    curves = [layer["gradient_norms"] for layer in figures["layers"]]
    growth = max((max(curve) / curve[0] for curve in curves if curve and curve[0]), default=0)
    if growth > _GROWTH:
        text = f"Gradients explode: going back in time they grow {growth:.3g} times."
        yield "exploding", growth, text, _slower(options) if options.clip else "--clip 1"
    error = figures["truncation"].get(str(options.bptt), 0)
    if options.bptt and error > _CUT_OFF:
        text = (
            f"The window of {options.bptt} {step}s cuts off gradient that matters: the truncated "
            f"gradient is {error:.0%} off the full one."
        )
        enough = [int(k) for k, missed in figures["truncation"].items() if missed < _CUT_OFF / 2]
        yield "truncation", error, text, f"--bptt {max(min(enough, default=0), 2 * options.bptt)}"


def _training(history: History, options: Options) -> Iterator[_Found]:
    if not history:
        return
    steps = [line["step"] for line in history]
    weights = [max(after - before, 1) for before, after in zip([0, *steps], steps, strict=False)]
    clipped = statistics.fmean([line["clipped"] for line in history], weights)
    if clipped > 0.5:
        norm = statistics.median(line["grad_norm"] for line in history)
        text = (
            f"Clipping acts on {clipped:.0%} of the steps: "
            f"the gradient's usual norm is {norm:.2g}, "
            f"and the limit {options.clip:g}. It rescales every step instead of catching rare ones."
        )
        yield "clipping", clipped, text, f"--clip {float(f'{2 * norm:.1g}'):g}"
    best, last = min(history, key=lambda line: line["valid_loss"]), history[-1]
    rise = last["valid_loss"] - best["valid_loss"]
    if rise > max((_RISE - 1) * best["valid_loss"], 0.01):
        learning = last["train_loss"] < best["train_loss"]
        text = (
            f"Validation loss is rising, from {best['valid_loss']:.3g} at step {best['step']:,} to "
            f"{last['valid_loss']:.3g}, "
        ) + (
            "while training loss falls: the model overfits, and the best weights were kept."
            if learning
            else "and training too."
        )
        dropout = f"--dropout {min((options.dropout or 0) + 0.2, 0.7):.2g}"
        yield "rising", rise, text, dropout if learning else _slower(options)


def _units(figures: Measurements, options: Options) -> Iterator[_Found]:
    layers = figures["layers"]
    dead = max(layers, key=lambda layer: layer["dead"])
    if dead["dead"] > 0.25:
        text = f"{dead['dead']:.0%} of the units of {dead['name']} are dead: they never change."
        yield "dead", dead["dead"], text, _slower(options)
    stuck = max(layers, key=lambda layer: layer["saturation"].get("hidden", 0))
    if (share := stuck["saturation"].get("hidden", 0)) > 0.7:
        text = f"The state of {stuck['name']} is saturated {share:.0%} of the time, near -1 or 1."
        yield "saturated", share, text, "--layer-norm" if _lacks_norm(options) else _slower(options)


def _lacks_norm(options: Options) -> bool:
    return not (options.layer_norm or options.own_cell)


def _slower(options: Options) -> str:
    return f"--lr {(options.lr or 0) / 3:.1g}"
