"""Checks rondel's layers against torch.nn's, then times both over the CPU grid."""

import argparse
import statistics

import torch
from grid import GRID, check, inference, training
from timing import race, ratio

import rondel

ROWS = ["LSTM", "GRU", "RNN", "ragged LSTM"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=1.0, help="for each figure")
    parser.add_argument("--cells", nargs="+", choices=ROWS, default=ROWS)
    parser.add_argument("--shapes", nargs="+", choices=GRID, default=list(GRID))
    flags = parser.parse_args()
    torch.set_num_threads(flags.threads)
    print(rondel.LSTM(1, 1).explain(torch.zeros(1, 1)), f"\ntorch {torch.__version__}\n")
    print(
        "| Cell | Shape | Train ms | torch | ratio | Infer ms | torch | ratio |\n"
        + "| --- " * 8
        + "|"
    )
    for row in flags.cells:
        ratios: list[list[float]] = [[], []]
        for name in flags.shapes:
            shape = GRID[name]
            if row.startswith("ragged") and shape.rows == 1:
                continue
            torch.manual_seed(0)
            theirs = getattr(torch.nn, row.split()[-1])(shape.width, shape.hidden)
            ours = rondel.accelerate(theirs)
            x = shape.packed() if row.startswith("ragged") else shape.input()
            line = f"| {row} | {name} |"
            for mode, found in zip((training, inference), ratios, strict=True):
                steps = {"ours": mode(ours, x), "torch": mode(theirs, x)}
                check(*steps.values())
                times = race(steps, flags.seconds)
                found.append(ratio(times["torch"], times["ours"]))
                line += "".join(f" {statistics.median(ms):.2f} |" for ms in times.values())
                line += f" {found[-1]:.2f} |"
            print(line, flush=True)
        if ratios[0]:
            train, infer = map(statistics.geometric_mean, ratios)
            print(f"| {row} | geometric mean | | | **{train:.2f}** | | | **{infer:.2f}** |")


if __name__ == "__main__":
    main()
