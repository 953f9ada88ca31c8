"""What --from is worth: a classifier, a tagger and a forecaster go on from their parents."""

import argparse
import statistics
import time
import warnings
from pathlib import Path

import pandas as pd
from tasks import SCRATCH, parts

import rondel


def classifier(data: Path) -> None:
    old, new = parts(data / "nsmc/train_sample.txt", [35_000, 40_000], header=1)
    parent = rondel.train("classify", old, minutes=1.25, quiet=True)
    models = {
        "the parent, of 35,000 rows": parent,
        "its child, 15 s on 5,000 others": rondel.train(
            "classify", new, start_from=parent, minutes=0.25, quiet=True
        ),
        "a new model, 15 s on those": rondel.train("classify", new, minutes=0.25, quiet=True),
    }
    for name, model in models.items():
        accuracy = model.evaluate(data / "nsmc/ratings_test_small.txt")["accuracy"]
        print(f"nsmc, {name}: accuracy {accuracy:.3f}", flush=True)


def tagger(data: Path) -> None:
    """The parent knows no proper nouns: its data calls them nouns."""
    folder = data / "ud_english_ewt"
    sentences = (folder / "en_ewt-ud-train.upos.tsv").read_text("utf-8").strip().split("\n\n")
    old, new = (Path(SCRATCH.name, f"{name}.tsv") for name in ("old", "new"))
    others = [own for i, own in enumerate(sentences) if i % 10]
    old.write_text("\n\n".join(others).replace("\tPROPN", "\tNOUN"), "utf-8")
    new.write_text("\n\n".join(sentences[::10]), "utf-8")
    parent = rondel.train("tag", old, epochs=3, quiet=True)
    models = {
        "the parent": parent,
        "its child, on a tenth": rondel.train("tag", new, start_from=parent, quiet=True),
    }
    for name, model in models.items():
        tags = model.evaluate(folder / "en_ewt-ud-test.conllu")["per_class"]
        added, noun = tags.pop("PROPN"), tags.pop("NOUN")
        total = sum(own["support"] for own in tags.values())
        rest = sum(own["f1"] * own["support"] for own in tags.values()) / total
        print(
            f"ewt, {name}: F1 of PROPN {added['f1']:.3f}, of NOUN {noun['f1']:.3f}, "
            f"of the other {len(tags)} tags {rest:.3f}",
            flush=True,
        )


def several_labels(data: Path) -> None:
    """The new file has columns for one old label and a new one, and says nothing of the others."""
    train, test = (
        pd.concat([table["text"], table["labels"].str.get_dummies(",")], axis=1)
        for table in (pd.read_csv(data / f"goemotions/{name}.csv") for name in ("train", "test"))
    )
    old, new = [name for name in train.columns[1:] if name != "surprise"], ["fear", "surprise"]
    base = rondel.train("classify", train[:8000][["text", *old]], label=old, epochs=3, quiet=True)
    tuned = rondel.train(
        "classify", train[8000:12_000][["text", *new]], label=new, start_from=base, quiet=True
    )
    for name, model in {"the base model": base, "fine-tuned": tuned}.items():
        labels = model.evaluate(test, label=[*old, "surprise"])["per_class"]
        lacking = statistics.mean(labels[label]["f1"] for label in old if label not in new)
        added = labels["surprise"]["f1"]
        print(f"goemotions, {name}: F1 of the new label {added:.3f}, of the lacking {lacking:.3f}")


def forecaster(data: Path) -> None:
    """The new month is September 2012, and the test part November and December."""
    whole = data / "bike_sharing/train.csv"
    old, month = parts(whole, [14_491, 1.0], header=1)
    test = parts(data / "bike_sharing/test.csv", [720, 1.0], header=1)[1]
    flags = {"target": "rentals", "horizon": 24, "quiet": True}
    parent = rondel.train("forecast", old, **flags)
    print(f"bikes, the parent: MAE {parent.evaluate(test)['mae']:.2f}", flush=True)
    for name, rows, start in [
        ("a new run on all rows", whole, None),
        ("its child, on the month", month, parent),
        ("its child, on all rows", whole, parent),
    ]:
        began = time.perf_counter()
        model = rondel.train("forecast", rows, start_from=start, **flags)
        seconds, figures = time.perf_counter() - began, model.evaluate(test)
        print(
            f"bikes, {name}: {seconds:.1f} s, MAE {figures['mae']:.2f}, "
            f"coverage {figures['coverage']:.2f}",
            flush=True,
        )


if __name__ == "__main__":
    cases = {"nsmc": classifier, "ewt": tagger, "goemotions": several_labels, "bikes": forecaster}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of the data sets")
    parser.add_argument("--cases", nargs="+", choices=cases, default=list(cases))
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", rondel.RondelWarning)
    for case in arguments.cases:
        cases[case](arguments.data)
