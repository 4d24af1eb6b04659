"""ERM, FixMatch and ICON under `wilds-icon adapt` on real shifts, for docs/own-data-results.md.

    python benchmarks/shifts.py DATA LOG_DIR [--shifts NAME ...] [FLAG ...]

DATA holds office31/DOMAIN/images, wbc/{jiangxi,cellavision} and reviews/{books,kitchen}.csv.gz.
Other flags go on to `adapt`. Finished runs are kept. T's labels only score the results.
"""

import argparse
from contextlib import redirect_stdout
from io import StringIO
from itertools import product
from pathlib import Path
from typing import get_args

import pandas as pd

from wilds_icon.adapting.config import AdaptConfig, Selection
from wilds_icon.adapting.selection import chosen_epoch
from wilds_icon.cli.main import main

SHIFTS = {
    "amazon-webcam": ("office31/amazon", "office31/webcam"),
    "webcam-amazon": ("office31/webcam", "office31/amazon"),
    "jiangxi-cellavision": ("wbc/jiangxi", "wbc/cellavision"),
    "cellavision-jiangxi": ("wbc/cellavision", "wbc/jiangxi"),
    "books-kitchen": ("reviews/books.csv.gz", "reviews/kitchen.csv.gz"),
    "kitchen-books": ("reviews/kitchen.csv.gz", "reviews/books.csv.gz"),
}
RULES = list(get_args(Selection))


def run(data: Path, folder: Path, shift: str, flags: list[str]) -> dict[str, float]:
    """Accuracy on T at the epoch that each rule chooses, and at the oracle's."""
    source, target = (str(data / domain) for domain in SHIFTS[shift])
    where = ["--source", source, "--target", target, "--log_dir", str(folder)]
    with redirect_stdout(StringIO()):
        if main(["adapt", *where, "--resume", *flags]):
            raise SystemExit(f"The run in {folder} failed.")
    epochs = pd.read_csv(folder / "epochs.csv")
    history = epochs.drop(columns="target").to_dict("records")
    chosen = {rule: epochs["target"][chosen_epoch(history, rule)] for rule in RULES}
    return chosen | {"oracle": epochs["target"].max()}


def tables(results: pd.DataFrame) -> str:
    by_run = results.groupby(["shift", "algorithm"], sort=False)
    chosen = (
        by_run[AdaptConfig.select]
        .agg(["mean", "min", "max"])
        .assign(oracle=by_run["oracle"].mean())
    )
    gaps = (
        results[RULES]
        .rsub(results["oracle"], axis=0)
        .groupby(results["algorithm"], sort=False)
        .mean()
    )
    gaps.loc["all"] = gaps.mean()
    return (
        f"Accuracy on T, chosen by {AdaptConfig.select}:\n{(100 * chosen).round(1)}\n\n"
        f"Points below the oracle:\n{(100 * gaps).round(1)}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("data", type=Path)
    parser.add_argument("log_dir", type=Path)
    parser.add_argument("--shifts", nargs="+", choices=SHIFTS, default=list(SHIFTS))
    parser.add_argument("--algorithms", nargs="+", default=["ERM", "FixMatch", "ICON"])
    parser.add_argument("--seeds", nargs="+", default=["0", "1", "2"])
    given, flags = parser.parse_known_args()
    rows = []
    for shift, algorithm, seed in product(given.shifts, given.algorithms, given.seeds):
        own = [
            "--cache_dir",
            str(given.log_dir / "cache"),
            "--algorithm",
            algorithm,
            "--seed",
            seed,
        ]
        scores = run(given.data, given.log_dir / f"{shift}_{algorithm}_{seed}", shift, own + flags)
        rows.append({"shift": shift, "algorithm": algorithm, **scores})
    print(tables(pd.DataFrame(rows)))
