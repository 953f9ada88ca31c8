"""All GPU tests, each task and the benchmark, within a time limit, with logs written as they go."""

import argparse
import contextlib
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]
PYTEST = ["-m", "pytest", "--noconftest", "-vv", "--tb=short", "-p", "no:cacheprovider"]
TESTS_SHARE = 0.5


def run(jobs: dict[str, list[str]], seconds: float, out: Path) -> bool:
    """Side by side. Says whether all ended well, and in time."""
    end, running, passed = time.monotonic() + seconds, {}, True
    with contextlib.ExitStack() as stack:
        for name, arguments in jobs.items():
            log = stack.enter_context((out / f"{name}.txt").open("w"))
            command = [sys.executable, "-u", *arguments]
            running[name] = subprocess.Popen(command, cwd=ROOT, stdout=log, stderr=log)
            stack.callback(running[name].kill)
        for name, process in running.items():
            try:
                outcome = "failed" if process.wait(max(end - time.monotonic(), 0)) else "passed"
            except subprocess.TimeoutExpired:
                outcome = "ran out of time"
            print(f"{name}: {outcome}; see {out / name}.txt", flush=True)
            passed &= outcome == "passed"
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="a folder for the logs")
    parser.add_argument("--seconds", type=float, default=480, help="for all of it")
    parser.add_argument("--rehearse", action="store_true", help="on a CPU; see gpu.py")
    flags = parser.parse_args()
    flags.out.mkdir(parents=True, exist_ok=True)
    end = time.monotonic() + flags.seconds
    tests = {path.stem: [*PYTEST, str(path)] for path in sorted(ROOT.glob("tests/gpu/test_*.py"))}
    passed = run(tests, TESTS_SHARE * flags.seconds, flags.out)
    benchmark = {"benchmark": ["benchmarks/gpu.py", *["--rehearse"] * flags.rehearse]}
    passed &= run(benchmark, end - time.monotonic(), flags.out)
    print((flags.out / "benchmark.txt").read_text(errors="replace"))
    sys.exit(not passed)


if __name__ == "__main__":
    main()
