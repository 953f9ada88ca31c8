"""The GPU tests and benchmark, within a time limit, with logs that are written as they go."""

import argparse
import contextlib
import importlib.metadata
import importlib.util
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]
PARTS = ["tests", "benchmark", "threads"]
THREADS = [1, 4, 16]
MOST_WORKERS = 12  # each of which has a CUDA context


def unmet_requirements() -> list[str]:
    unmet = []
    for requirement in map(Requirement, importlib.metadata.requires("rondel") or []):
        if requirement.marker:
            continue
        try:
            version = importlib.metadata.version(requirement.name)
        except importlib.metadata.PackageNotFoundError:
            version = None
        if version is None or not requirement.specifier.contains(version, prereleases=True):
            unmet.append(str(requirement))
    return unmet


def commands(part: str, rehearse: bool) -> list[list[str]]:
    """Returns Python's arguments for each."""
    cores = len(os.sched_getaffinity(0))
    if part == "benchmark":
        return [["benchmarks/gpu.py", *["--rehearse"] * rehearse]]
    if part == "threads":
        layers = ["benchmarks/layers.py", "--peers", "torch", "--seconds", "0.2"]
        layers += ["--cells", "RNN", "--shapes", "sensor"] * rehearse
        return [[*layers, "--threads", str(count)] for count in THREADS if count <= cores]
    pytest = ["-m", "pytest", "--noconftest", "-vv", "-rfEs", "--tb=short", "-pno:cacheprovider"]
    if importlib.util.find_spec("xdist"):  # as most of the time goes to compiling
        pytest += ["--dist=worksteal", f"--numprocesses={min(cores, MOST_WORKERS)}"]
    return [[*pytest, "tests/gpu"]]


def run(part: str, rehearse: bool, end: float, path: Path) -> str:
    """Returns how the part ended."""
    settings = {"TRITON_INTERPRET": "1"} if rehearse else {}
    settings |= {"OMP_NUM_THREADS": "1"} if part == "tests" else {}
    outcome = "passed"
    with path.open("w") as log:
        for arguments in commands(part, rehearse):
            print("python", *arguments, file=log, flush=True)
            process = subprocess.Popen(
                [sys.executable, "-u", *arguments],
                cwd=ROOT,
                env=os.environ | settings,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
            try:
                outcome = "failed" if process.wait(end - time.monotonic()) else outcome
            except subprocess.TimeoutExpired:
                return "ran out of time"
            finally:
                stop(process)
    return outcome


def stop(process: subprocess.Popen[bytes]) -> None:
    """An interrupt lets pytest print its failures. No worker may stay on the card after that."""
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.send_signal(signal.SIGINT)
        process.wait(5)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="a folder for the logs")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS[:2])
    parser.add_argument("--seconds", type=float, default=480, help="for all of them")
    parser.add_argument("--rehearse", action="store_true", help="on a CPU, in Triton's interpreter")
    flags = parser.parse_args()
    if not (flags.rehearse or torch.cuda.is_available()):
        sys.exit("torch finds no GPU.")
    if unmet := unmet_requirements():
        print("Missing, so that tests which need them are skipped:", *unmet, flush=True)
    flags.out.mkdir(parents=True, exist_ok=True)
    end, outcomes = time.monotonic() + flags.seconds, []
    for k, part in enumerate(flags.parts):
        path, share = flags.out / f"{part}.txt", (end - time.monotonic()) / len(flags.parts[k:])
        outcomes.append(run(part, flags.rehearse, time.monotonic() + share, path))
        print(*path.read_text(errors="replace").splitlines()[-50:], sep="\n")
        print(f"{part}: {outcomes[-1]}; see {path}\n", flush=True)
    sys.exit(set(outcomes) != {"passed"})


if __name__ == "__main__":
    main()
