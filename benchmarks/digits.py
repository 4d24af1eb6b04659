"""Accuracy on digits' `test`, for docs/benchmarks.md. Other flags go on to `train`."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import mean


def run(algorithm: str, seed: int, flags: list[str]) -> tuple[float, float, float]:
    """The accuracy at the selected and at the last epoch, and the whole command's seconds."""
    with tempfile.TemporaryDirectory() as folder:
        ours = ["--dataset=digits", f"--algorithm={algorithm}", f"--seed={seed}"]
        command = [sys.executable, "-m", "wilds_icon", "train", *ours, "--log_dir", folder, *flags]
        start = time.perf_counter()
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        seconds = time.perf_counter() - start
        if done.returncode:
            sys.exit(done.stderr)
        summary = json.loads(Path(folder, "summary.json").read_text(encoding="utf-8"))
    selected, last = (summary[epoch]["test"]["acc_avg"] for epoch in ("metrics", "last_metrics"))
    return selected, last, seconds


def cell(scores: tuple[float, ...]) -> str:
    return f"{100 * mean(scores):.1f} ({100 * min(scores):.1f} to {100 * max(scores):.1f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--algorithms", nargs="+", default=["ERM", "FixMatch", "ICON"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    arguments, flags = parser.parse_known_args()
    print("| Algorithm | Selected on `val` | Last epoch | Slowest run |\n|---|---|---|---|")
    for algorithm in arguments.algorithms:
        runs = [run(algorithm, seed, flags) for seed in arguments.seeds]
        selected, last, seconds = zip(*runs, strict=True)
        print(
            f"| {algorithm} | {cell(selected)} | {cell(last)} | {max(seconds):.0f} s |", flush=True
        )


if __name__ == "__main__":
    main()
