"""Simulates a mass on a stiffening spring that a noisy force shakes, as train.csv and test.csv."""

from pathlib import Path

import numpy as np
import pandas as pd

RATE, SUBSTEPS = 100, 8  # frames a second, and steps of the simulation in each


def record(frames: int, seed: int) -> pd.DataFrame:
    """From rest. The spring resonates every 9 frames, and faster when it swings wide."""
    random = np.random.default_rng(seed)
    forces = np.convolve(random.normal(size=frames), [0.3, 0.6, 0.3], "same")
    position, speed, positions = 0.0, 0.0, []
    for force in forces.tolist():
        for _ in range(SUBSTEPS):
            speed += (0.25 * force - 0.08 * speed - 0.5 * position - 0.06 * position**3) / SUBSTEPS
            position += speed / SUBSTEPS
        positions.append(position)
    measured = 10 * np.array(positions) + random.normal(0, 0.01, frames)
    columns = {"seconds": np.arange(frames) / RATE, "force": forces, "position": measured}
    return pd.DataFrame(columns).round(5)


def write(folder: Path) -> None:
    record(100_000, seed=0).to_csv(folder / "train.csv", index=False)
    record(20_000, seed=1).to_csv(folder / "test.csv", index=False)


if __name__ == "__main__":
    write(Path())
