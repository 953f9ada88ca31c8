"""From arrays, through scikit-learn's grid search, to a saved model and its report."""

import argparse
from pathlib import Path

import numpy as np
from sklearn.model_selection import GridSearchCV, train_test_split

import rondel
from rondel.estimators import RecurrentClassifier


def recordings(count, steps=48):
    """A machine's vibration along two axes, [count, steps, 2], and its state."""
    random = np.random.default_rng(0)
    states = np.resize(["sound", "loose", "knocking"], count)
    angle = random.uniform(0.3, 0.5, (count, 1)) * np.arange(steps)
    angle += random.uniform(0, 2 * np.pi, (count, 1))
    x = np.stack([np.sin(angle), np.cos(angle)], -1) + random.normal(0, 0.3, (count, steps, 2))
    x[states == "loose", :, 0] += 0.7 * np.sin(3 * angle[states == "loose"])
    x[states == "knocking", :, 1] += 2 * (np.sin(angle[states == "knocking"]) > 0.95)
    return x, states


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="a new folder for the model and the report")
    parser.add_argument("--epochs", type=int, default=15)
    parser.add_argument("--jobs", type=int, default=2, help="processes that fit at once")
    arguments = parser.parse_args()

    X, y = recordings(240)
    X_train, X_test, y_train, y_test = train_test_split(X, y, stratify=y, random_state=0)
    search = GridSearchCV(
        RecurrentClassifier(hidden=16, lr=0.02, epochs=arguments.epochs, random_state=0),
        {"cell": ["gru", "lstm"]},
        cv=2,
        n_jobs=arguments.jobs,
    )
    search.fit(X_train, y_train)
    print(f"Chose {search.best_params_}; test accuracy {search.score(X_test, y_test):.3f}")

    search.best_estimator_.model_.save(arguments.out / "model")
    model = rondel.load(arguments.out / "model")
    model.inspect((X_test, y_test), out=arguments.out / "report.html")
    print(f"Wrote {arguments.out / 'model'} and {arguments.out / 'report.html'}")


if __name__ == "__main__":
    main()
