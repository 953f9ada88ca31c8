"""Adds the named samples to the current format version. They are then never written again."""

import json
import sys
import warnings

import samples
import torch

import rondel
from rondel.store.files import FORMAT_VERSION


def answers(folder, name):
    """A model's figures on its data, and its first predictions."""
    model, data = rondel.load(folder), samples.data_of(name)
    options = {"features": samples.DATA / "features.csv"} if name == "caption" else {}
    figures = model.evaluate(data, **options)
    found = {key: own for key, own in figures.items() if isinstance(own, int | float)}
    if model.task == "lm":
        return found | {"sample": model.sample("The", length=30, temperature=0)}
    rows = model.predict(data, **options)[:6].filter(regex="prediction|probability|lower|upper")
    return found | {f"{column} {i}": own for column in rows for i, own in enumerate(rows[column])}


def layer_answers(path):
    x = torch.linspace(-2, 2, 12).view(4, 3).numpy()
    return {"output": rondel.runtime.Stream.load(path).run(x).ravel().tolist()}


def main():
    warnings.simplefilter("ignore", rondel.RondelWarning)
    (home := samples.STORED / f"v{FORMAT_VERSION}").mkdir(exist_ok=True)
    record = home / "expected.json"
    expected = json.loads(record.read_bytes()) if record.exists() else {}
    if "layer" not in expected:
        layer = rondel.LSTM(3, 5, 2, proj_size=2, skip="concat", layer_norm=True)
        rondel.save(layer, home / "layer.safetensors")
        expected["layer"] = layer_answers(home / "layer.safetensors")
    for name in sys.argv[1:]:
        samples.train(name, out=home / name)
        (home / name / ".lock").unlink(missing_ok=True)
        config = home / name / "config.json"
        text = config.read_text("utf-8").replace(f"{samples.DATA}/", "")
        config.write_text(text.replace(f"{samples.STORED}/", ""), "utf-8")
        expected[name] = answers(home / name, name)
    record.write_text(json.dumps(expected, indent=1, ensure_ascii=False), "utf-8")


if __name__ == "__main__":
    main()
