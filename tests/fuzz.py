"""Feeds damaged files to the readers and loaders. Only a result or a RondelError may come of it."""

import argparse
import faulthandler
import functools
import gzip
import json
import random
import shutil
import tempfile
import time
import traceback
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnx_models
import pandas as pd
import safetensors.numpy
import samples

import rondel
from rondel.data.readers import describe, read
from rondel.data.text.vectors import read_vectors
from rondel.options import Options
from rondel.runtime import Stream
from rondel.store.files import checksum, read_arrays, write_arrays
from rondel.tracing.onnx.graph import OPERATORS

HOME, INPUTS = samples.STORED / "v1", Path(__file__).parent / "inputs"
CONLLU = "# text = a b\n1-2\tab" + "\t_" * 8 + "\n" + "1\ta\ta\tX\t_\t_\t0\troot\t_\t_\n" * 2 + "\n"
MADE_UP = {
    "a.conllu": CONLLU * 3,
    "a.conllup": "# global.columns = ID FORM NE\n" + "1\ta\tB-A\n2\tb\tO\n\n" * 3,
    "a.ts": "@timeStamps true\n@classLabel true a\n@data\n" + "(0,1),(2,2):(1,5):a\n" * 3,
    "lists.csv": "words,tags\n" + "\"['a', 'b']\",['O' 'B-A']\n" * 3,
    "joined.csv": "text,label\n" + 'so good,"a,b"\nso so,\nnot good,"[\'b\']"\n' * 3,
    "ticks.csv": "text,a,b\n" + "so good,1,no\nso so,0,\nnot good,,yes\n" * 3,
    "pairs.jsonl": '["a b", {"entities": [[0, 1, "A"]]}]\n' * 3,
    "tasks.json": '[{"data": {"text": "a b"}, "annotations": [{"result": [{"value": '
    '{"start": 0, "end": 1, "text": "a", "labels": ["A"]}}]}]}]',
    "sets.txt": "__label__a __label__b so good\n__label__b not good\n" * 3,
}
READ_AS = {
    "joined.csv": ("classify", {"label_separator": ","}),
    "ticks.csv": ("classify", {"label": ["a", "b"]}),
    "sets.txt": ("classify", {}),
    "till_rows.csv": ("forecast", {"every": "week"}),
    "absent_is_zero.csv": ("forecast", {"absent": "zero"}),
    **dict.fromkeys(["fiscal_445.csv", "tuesdays_and_fridays.csv"], ("forecast", {})),
    "title_and_body.csv": ("classify", {"text": "body", "features": "title"}),
    "integer_tags.jsonl": ("tag", {"tag_names": "O,B-PER,I-PER,B-ORG,I-ORG,B-LOC,I-LOC"}),
    **dict.fromkeys(["offset_spans.jsonl", "pairs.jsonl", "tasks.json"], ("tag", {})),
}
PIECES = [
    *(bytes([own]) for own in b"\0\n\r\t\"',;:#@ -.%?\xff"),
    *(b"\n\n", b"\xef\xbb\xbf", b"NaN", b"1e999", b"9" * 30, b"0000-00-00", b"9999-12-31"),
    *(b"24:00", b"+25:00", "２①٣\u2028년".encode(), b"B-", b"@data\n", b"{", b"[" * 50),
]
VALUES = [None, True, -1, 0, 1, 3, 10**6, 10**30, 0.5, float("nan"), "", "x", "../x", [], [[]], {}]


def damaged_bytes(rng, content):
    for _ in range(rng.choice([1, 1, 2, 8])):
        at, other = (rng.randint(0, len(content)) for _ in range(2))
        at = min(at, rng.choice([at, 80]))
        new = rng.choice([b"", rng.choice(PIECES), rng.choice(PIECES), content[other:][:40]])
        content = content[:at] + new + content[at + rng.choice([0, 1, 1, 9, 10**6]) :]
    return content


def damaged_json(rng, value):
    if not value or not isinstance(value, dict | list) or rng.random() < 0.1:
        return rng.choice(VALUES)
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if rng.random() < 0.1:
        del value[key]
    else:
        value[key] = damaged_json(rng, value[key])
    return value


def damage(rng, path):
    if rng.random() < 0.2 or path.suffix == ".jsonl":
        path.write_bytes(damaged_bytes(rng, path.read_bytes()))
    elif path.suffix == ".json":
        path.write_text(json.dumps(damaged_json(rng, json.loads(path.read_bytes()))))
    else:
        arrays, about = read_arrays(path)
        if about and rng.random() < 0.5:
            if isinstance(about := damaged_json(rng, about), dict):  # under a checksum that fits
                return write_arrays(path, arrays, about)
            return safetensors.numpy.save_file(arrays, path, {"rondel": json.dumps(about)})
        own = np.atleast_1d(arrays[name := rng.choice(list(arrays))])
        changes = [own[:0], own[1:], own[None], own.ravel(), own.astype(np.int8), own * np.nan]
        if rng.random() < 0.15:
            del arrays[name]
            return write_arrays(path, arrays | rng.choice([{}, {f"{name}.x": own}]), about)
        changes += [own.T, own[..., 1:]]
        write_arrays(path, arrays | {name: np.ascontiguousarray(rng.choice(changes))}, about)


def reader(rng, folder):
    source = rng.choice(
        [*sorted(INPUTS.iterdir()), *sorted(samples.DATA.glob("*.*")), *map(Path, MADE_UP)]
    )
    content = source.read_bytes() if source.exists() else MADE_UP[source.name].encode()
    (path := folder / source.name).write_bytes(damaged_bytes(rng, content))
    task = rng.choice(
        ["lm", "classify", "regress", "tag", "forecast", "forecast", "translate", "caption"]
    )
    options = {"features": samples.DATA / "features.csv"} if task == "caption" else {}
    if source.name == "stores.csv" and task == "forecast":
        model, whole = rondel.load(samples.STORED / "v2/stores"), samples.data_of("stores")
        return rng.choice(
            [partial(model.backtest, path), partial(model.predict, whole, future=path)]
        )()
    options |= {"per_frame": True} if task == "regress" and rng.random() < 0.5 else {}
    task, options = READ_AS.get(source.name, (task, options))
    data = read(task, path, Options.checked(task, options))
    json.dumps([data.preview(), describe(data)], allow_nan=False)
    if task in ("classify", "tag") and rng.random() < 0.3:
        model = rondel.load(HOME / task)
        rng.choice([model.evaluate, model.predict])(path)


def parquet(rng, folder):
    table = pd.read_csv(samples.data_of("forecast"), index_col=0, parse_dates=True)[:40]
    content = bytearray(table.tz_localize("Asia/Seoul").to_parquet(compression=None))
    for _ in range(rng.choice([1, 4])):
        content[rng.randrange(len(content))] = rng.choice([rng.randrange(256), *b"019 "])
    (folder / "a.parquet").write_bytes(content)
    json.dumps(read("forecast", folder / "a.parquet", Options()).preview(), allow_nan=False)


def base_model(rng, folder):
    """Fine-tunes a damaged model, of a released format or of today's."""
    name = rng.choice(["texts", "topics", "crf", "signals", "stores"])
    task, data = samples.ALL[name][0], samples.data_of(name)
    tune = partial(rondel.train, task, data, epochs=1, quiet=True, callback=lambda line: True)
    base = shutil.copytree(samples.STORED / "v2" / name, folder / "m")
    if rng.random() < 0.5:
        tune(start_from=base, out=(base := folder / "tuned"))
    config = json.loads((base / "config.json").read_bytes())
    key = rng.choice(sorted(config.keys() & {"learnt", "parent", "facts"}))
    config[key] = damaged_json(rng, config[key])
    (base / "config.json").write_text(json.dumps(config))
    tune(start_from=base)


def vectors(rng, folder):
    floats = np.float32([0.5, -1]).tobytes()
    text, binary = b"warm 1 2\ndull .5 -1\nx 0 1e-3\n", b"warm %b\ndull %b\n" % (floats, floats)
    content, zipped = b"3 2\n" + rng.choice([text, binary]), rng.choice([bytes, gzip.compress])
    ways = [zipped(damaged_bytes(rng, content)), damaged_bytes(rng, zipped(content))]
    (folder / "v.txt").write_bytes(rng.choice(ways))
    read_vectors(folder / "v.txt", None)


def step_with_zeros(stream):
    several = tuple(np.zeros(size, int) for size in stream.input_sizes)
    stream.step(several if several[1:] else np.zeros(stream._in, int))


def layer_file(rng, folder):
    stored = rng.choice(sorted(samples.STORED.glob("v*/*.safetensors")))
    damage(rng, path := Path(shutil.copy(stored, folder)))
    if rng.random() < 0.3:
        return rondel.to_c(path, folder / "net.h")
    stream = Stream.load(path)
    step_with_zeros(stream)


def model_folder(rng, folder):
    name = (stored := rng.choice(samples.stored())).name
    folder, data = shutil.copytree(stored, folder / "m"), samples.data_of(name)
    damage(rng, path := rng.choice([*sorted(folder.iterdir()), *[folder / "config.json"] * 3]))
    options = {"features": samples.DATA / "features.csv"} if name == "caption" else {}
    if path.name == "resume.safetensors":
        samples.resume(name, folder)
    elif name in ("lm", "own_lm", "frames") and rng.random() < 0.5:
        Stream.load(folder).step([1, 2] if name == "frames" else "a")
    elif name in ("two_signals", "two_labels") and rng.random() < 0.5:
        Stream.load(folder).step([1, 2] if name == "two_signals" else [1])
    elif (model := rondel.load(folder)).task == "lm":
        model.sample("a", length=3)
    else:
        rng.choice([model.evaluate, model.predict])(data, **options)


@functools.cache
def forecaster_of_counts():
    table = pd.read_csv(INPUTS / "absent_is_zero.csv")
    options = {"absent": "zero", "horizon": 3, "hidden": 4, "lookback": 14, "epochs": 1}
    return rondel.train("forecast", table, quiet=True, **options), table


def series_of_a_folder(rng, folder):
    model, table = forecaster_of_counts()
    model.save(folder := folder / "m")
    damage(rng, path := folder / rng.choice(["series.safetensors", "config.json"]))
    if path.name != "config.json":  # with a checksum that fits
        config = json.loads((folder / "config.json").read_bytes())
        config["series"] = checksum(read_arrays(path)[0], {})
        (folder / "config.json").write_text(json.dumps(config))
    rondel.load(folder).predict(table[-9:], **rng.choice([{}, {"total_by": "all"}]))


def program(rng, folder):
    """Small changes to its numbers, which are the ones that could get past a check."""
    folder = shutil.copytree(samples.STORED / "v2/own_lm", folder / "m")
    arrays, about = read_arrays(path := folder / "model.safetensors")
    change_a_number(rng, rng.choice(list(about["programs"].values())))
    write_arrays(path, arrays, about)
    if rng.random() < 0.7:
        Stream.load(folder).run("abc")
    else:
        rondel.load(folder).evaluate(samples.data_of("lm"))


def whole_model(rng, folder):
    name = rng.choice(["characters", "wake_word"])
    arrays, about = read_arrays(samples.STORED / f"v2/{name}.safetensors")
    change_a_number(rng, about["network"]["step"])
    write_arrays(path := folder / "model", arrays, about)
    stream = Stream.load(path)
    step_with_zeros(stream)
    rng.choice([rondel.to_c, rondel.to_onnx])(path, folder / "out")


@functools.cache
def model_with_a_stream(name):
    return rondel.load(samples.STORED / name)


def stream_of_a_folder(rng, folder):
    model_with_a_stream(rng.choice(["v1/lm", "v1/frames", "v2/two_signals"])).save(folder / "m")
    arrays, about = read_arrays(path := folder / "m/model.safetensors")
    if rng.random() < 0.3:
        change_a_number(rng, about["stream"]["network"]["step"])
    else:
        part = rng.choice([about["stream"]["tensors"], *[about["stream"]["network"]] * 4])
        part[key] = damaged_json(rng, part[key := rng.choice(list(part))])
    write_arrays(path, arrays, about)
    stream = Stream.load(folder / "m")
    step_with_zeros(stream)
    rondel.to_c(folder / "m", folder / "out")


@functools.cache
def onnx_files():
    """Returns each one's bytes, and the options with which it exports."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        files = [(onnx_models.detector(path).read_bytes(), onnx_models.DETECTOR_OPTIONS)]
        files.append((onnx_models.stateful_keras(path).read_bytes(), {}))
        for name in ("dilated", "activity", "denoiser", "attention"):
            state = onnx_models.from_torch(name, path)[1]
            files.append((path.read_bytes(), {"state": state}))
    return files


def onnx_file(rng, folder):
    content, options = rng.choice(onnx_files())
    if rng.random() < 0.2:
        content = damaged_bytes(rng, content)
    else:
        model = onnx.load_model_from_string(content)
        for _ in range(rng.choice([1, 1, 3])):
            change_a_graph(rng, model.graph)
        content = model.SerializeToString()
    (path := folder / "model.onnx").write_bytes(content)
    options = options if rng.random() < 0.9 else {"fixed": options.get("fixed")}
    rng.choice([rondel.save, rondel.to_c, rondel.to_onnx])(path, folder / "out", **options)


def change_a_graph(rng, graph):
    node, number = (
        rng.choice(graph.node),
        rng.choice([0, 1, -1, 2, 3, 7, -9, 10**5, 2**40, -(2**62)]),
    )
    attributes = [each for node in graph.node for each in node.attribute]
    integers = [each.t for each in attributes if each.t.data_type == onnx.TensorProto.INT64]
    match rng.randrange(7):
        case 0:
            node.op_type = rng.choice(sorted(OPERATORS))
        case 1 if node.input:
            node.input[rng.randrange(len(node.input))] = rng.choice(
                ["", *rng.choice(graph.node).output, *rng.choice(graph.node).input]
            )
        case 2:
            sizes = rng.choice(graph.input).type.tensor_type.shape.dim
            (rng.choice(sizes) if sizes else sizes.add()).dim_value = number
        case 3:
            tensor = rng.choice(graph.initializer)
            tensor.dims[:] = rng.choice([tensor.dims[::-1], [*tensor.dims, 1], [number]])
            tensor.data_type = rng.choice([tensor.data_type] * 3 + [rng.randrange(30)])
        case 4 if integers:
            tensor = rng.choice(integers)
            tensor.raw_data = np.int64(number).tobytes() + tensor.raw_data[8:]
        case _:
            own = rng.choice([each for each in attributes if each.name != "value"])
            own.i, own.s = number, rng.choice([own.s, b"SAME_UPPER", b"reverse", b"\xff"])
            own.ints[:] = rng.choice([own.ints[1:], [*own.ints[1:], number], own.ints[::-1]])


def change_a_number(rng, holder):
    values = holder["values"]
    key = rng.choice(["values"] * 9 + list(holder))
    while isinstance(holder[key], list) and holder[key] and rng.random() < 0.95:
        holder, key = holder[key], rng.randrange(len(holder[key]))
    if isinstance(old := holder[key], int):
        holder[key] = rng.choice([old + 1, old - 1, 2 * old, 0, rng.randrange(len(values))])
    else:
        holder[key] = rng.choice([rng.choice(values)[0], *VALUES[:3]])


def attempt(seed, only=None):
    rng = random.Random(seed)
    target = only or rng.choice(
        [*[reader] * 3, vectors, layer_file, *[model_folder] * 2, program, whole_model, parquet] * 8
        + [base_model, *[stream_of_a_folder] * 4, *[onnx_file] * 12, *[series_of_a_folder] * 4]
    )
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        try:
            target(rng, Path(folder))
        except rondel.RondelError:
            return "refused"
    return "read"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--seed", type=int, default=0, help="the first; a failure names its own")
    parser.add_argument("--only", help="one function, such as onnx_file")
    flags = parser.parse_args()
    seed, end, failures = flags.seed, time.perf_counter() + 60 * flags.minutes, set()
    faulthandler.enable()
    while time.perf_counter() < end:
        faulthandler.dump_traceback_later(120, exit=True)
        try:
            attempt(seed, flags.only and globals()[flags.only])
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            place = [
                own for own in frames if "rondel" in Path(own.filename).parts or own is frames[0]
            ][-1]
            if (place.filename, place.lineno) not in failures:
                print(f"seed {seed}: {place.filename}:{place.lineno}: {error!r:.150}", flush=True)
            failures.add((place.filename, place.lineno))
        seed += 1
    print(f"{seed - flags.seed:,} cases, {len(failures)} kinds of failure")
    raise SystemExit(bool(failures))


if __name__ == "__main__":
    main()
