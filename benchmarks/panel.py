"""The tables of docs/benchmarks.md and docs/trust.md: every method on every shift.

Finished runs are kept in WORK and skipped, so the command can be stopped and started again, and
several can share the work. It needs skada.
"""

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
import torch
from markdown_tables import show, with_mean
from peers import SKADA
from runs import HARMFUL, METHODS, Panel, accuracy, panel_parser, verdict_on
from shifts import ASIDE, LATER, TABLES, TUNING, Shift
from tqdm import tqdm

PARTS = {"images and texts": TUNING + LATER, "tables": TABLES, "set aside": ASIDE}
BINS = 10


def plan(seeds: Iterable[int]) -> Iterator[tuple[int, Shift, str]]:
    shifts = [shift for part in PARTS.values() for shift in part]
    yield from product(seeds, shifts, METHODS)
    yield from product([0], shifts, SKADA)
    yield from product(seeds, ASIDE, HARMFUL)


def calibration_error(scores: torch.Tensor, labels: np.ndarray) -> float:
    """Return the mean gap between confidence and accuracy, in bins of equal width."""
    confidence, classes = (column.numpy() for column in scores.max(1))
    bins = np.minimum(confidence * BINS, BINS - 1).astype(int)
    return float(np.abs(np.bincount(bins, confidence - (classes == labels))).sum() / len(labels))


def scored(panel: Panel, seed: int, shift: Shift, column: str) -> dict[str, Any]:
    """Return a run's accuracy in percent, and how true what it says of itself is."""
    pair, run = panel.pair(shift), panel.run(shift, column, seed)
    labels = pair[1].labels
    part = next(name for name, shifts in PARTS.items() if shift in shifts)
    row = {"part": part, "shift": shift.name, "column": column, "accuracy": accuracy(run, labels)}
    row["calibration"] = 100 * calibration_error(run["scores"], labels)
    if column == "ensemble":
        before, after = (
            100 * (run[key].numpy() == labels).mean() for key in ("baseline", "adapted")
        )
        estimate = {key: 100 * value for key, value in run["estimate"].items()}
        row |= {"verdict": run["verdict"], "gain": after - before, "estimate": estimate["accuracy"]}
        row["error"] = abs(estimate["accuracy"] - row["accuracy"])
        row["held"] = 100 * (estimate["low"] <= row["accuracy"] <= estimate["high"])
        row["width"] = estimate["high"] - estimate["low"]
    elif part == "set aside" and column not in ("ERM", *SKADA):
        plain = panel.run(shift, "ERM", seed)
        judged = partial(verdict_on, pair, plain["scores"], run["scores"])
        row |= panel.kept(shift, f"{column}_{seed}_verdict", judged)
        row["gain"] = row["accuracy"] - accuracy(plain, labels)
    return row


def tables(runs: pd.DataFrame) -> None:
    for part, some in runs.groupby("part", sort=False):
        table = some.pivot_table("accuracy", "shift", "column", sort=False)
        own = some[some.column == "ensemble"].groupby("shift", sort=False)
        table = table[[*SKADA, *METHODS]].join(own[["gain", "estimate"]].mean())
        show(f"Accuracy: {part}", with_mean(table))
    ours = runs[runs.column == "ensemble"].groupby("part", sort=False)
    show("The estimate", ours[["error", "held", "width", "calibration"]].mean())
    others = runs[runs.column.isin(METHODS)]
    show("Calibration error", others.pivot_table("calibration", "part", "column", sort=False))
    judged = runs.dropna(subset="verdict")
    names = ["lost more than 1", "within 1", "gained more than 1"]
    gains = pd.cut(judged.gain.round(6), [-100, -1.000001, 1, 100], labels=names)
    show("Verdicts", pd.crosstab([judged.part, gains], judged.verdict))
    show("Verdicts by method", pd.crosstab([judged.column, gains], judged.verdict))


def main() -> None:
    arguments = panel_parser(__doc__).parse_args()
    panel, jobs = Panel(arguments.data, arguments.work), list(plan(arguments.seeds))
    tables(pd.DataFrame([scored(panel, *job) for job in tqdm(jobs, disable=None)]))


if __name__ == "__main__":
    main()
