"""Adds the named samples to the current format version. They are then never written again."""

import json
import sys
import warnings

import samples
import torch
from whole_models import MODELS, frames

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
    stream = rondel.runtime.Stream.load(path)
    x = torch.linspace(-2, 2, 12).view(4, 3).numpy() if stream.input_size == 3 else [3, 1, 4, 1]
    return {"output": stream.run(x).ravel().tolist()}


def save_file(name, path):
    if name == "layer":
        rondel.save(rondel.LSTM(3, 5, 2, proj_size=2, skip="concat", layer_norm=True), path)
    elif name == "int8":
        rondel.save(rondel.freeze(rondel.GRU(3, 5), "int8"), path)
    else:
        make, axes = MODELS[name.replace("_", " ")]
        model = rondel.freeze(make(), "float16") if name == "wake_word" else make()
        rondel.save(model, path, example=frames(axes, 5, 2))


def main():
    warnings.simplefilter("ignore", rondel.RondelWarning)
    (home := samples.STORED / f"v{FORMAT_VERSION}").mkdir(exist_ok=True)
    record = home / "expected.json"
    expected = json.loads(record.read_bytes()) if record.exists() else {}
    for name in ("layer", "int8", "characters", "wake_word"):
        if name not in expected:
            save_file(name, path := home / f"{name}.safetensors")
            expected[name] = layer_answers(path)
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
