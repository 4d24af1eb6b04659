"""The tables of docs/benchmarks.md and docs/trust.md: what `adapt` gains, and what it says.

Finished runs are kept in WORK and skipped, so the command can be stopped and started again, and
several can share the work.
"""

from itertools import product
from typing import Any

import numpy as np
import pandas as pd
import torch
from markdown_tables import show, with_mean
from runs import METHODS, Panel, accuracy, panel_parser, right
from shifts import HARD_TABLES, IMAGES_AND_TEXTS, MADE_TABLES, REAL_TABLES, Shift, halves
from tqdm import tqdm

KINDS = {
    "images and texts": IMAGES_AND_TEXTS,
    "real shifts of tables": REAL_TABLES,
    "shifts made from real tables": MADE_TABLES,
    "hard tables": HARD_TABLES,
}
BINS, ACCEPTED = 10, 0.95


def calibration_error(scores: torch.Tensor, labels: np.ndarray) -> float:
    """Return the mean gap between confidence and accuracy, in bins of equal width."""
    confidence, classes = (column.numpy() for column in scores.max(1))
    bins = np.minimum(confidence * BINS, BINS - 1).astype(int)
    return float(np.abs(np.bincount(bins, confidence - (classes == labels))).sum() / len(labels))


def scored(panel: Panel, shift: Shift, method: str, seed: int) -> dict[str, Any]:
    """Return a run's accuracy in percent, and how true what it says of itself is."""
    run, labels = panel.run(shift, method, seed), panel.pair(shift, seed)[1].labels
    row = {
        "part": "held out" if shift.is_held_out else "tuning",
        "kind": next(name for name, shifts in KINDS.items() if shift in shifts),
        "shift": shift.name,
        "has no shift": shift.change is halves or shift.source in ("rare_class", "row_numbers"),
        "method": method,
        "not adapting": right(run["baseline"], labels),
        "adapted": right(run["adapted"], labels),
        "accuracy": accuracy(run, labels),
        "verdict": run["verdict"],
        "calibration": 100 * calibration_error(run["scores"], labels),
        "new classes": 100 * run["new classes"],
        "has a number": 100 * (run["estimate"] is not None),
    }
    row["gain"] = row["accuracy"] - row["not adapting"]
    if run["estimate"] is not None:
        value, low, high = (100 * run["estimate"][key] for key in ("accuracy", "low", "high"))
        row |= {"estimate": value, "error": abs(value - row["accuracy"]), "width": high - low}
        row["held"] = 100 * (low <= row["accuracy"] <= high)
    for advice in run["accept"]:
        if advice["accuracy"] == ACCEPTED and advice["share"]:
            accepted = run["scores"].amax(1).numpy() >= advice["min_confidence"]
            row["accepted"] = accuracy(run, labels, accepted)
    return row


def trust(runs: pd.DataFrame) -> pd.Series:
    """Sum up the harm that some default runs do, and the truth of what they say."""
    gains, accepted = runs.groupby("shift")["gain"].mean(), runs["accepted"].dropna()
    means = ["has a number", "error", "held", "width", "calibration", "new classes"]
    return pd.Series({
        "shifts": len(gains),
        "mean gain": gains.mean(),
        "worst shift": gains.min(),
        "shifts over 2 under": (gains < -2).sum(),
        "gain with no shift": runs.loc[runs["has no shift"], "gain"].mean(),
        **runs[means].mean(),
        "runs that accept at 95%": len(accepted),
        "their accuracy": accepted.mean(),
        "of them under 93%": (accepted < 93).sum(),
    })  # fmt: skip


def tables(runs: pd.DataFrame) -> None:
    ours = runs[runs["method"] == "default"]
    for (kind, part), some in runs.groupby(["kind", "part"], sort=False):
        own = some[some["method"] == "default"].groupby("shift", sort=False)
        table = some.pivot_table("accuracy", "shift", "method", sort=False)
        table = own[["not adapting"]].mean().join(table).join(own["estimate"].mean())
        show(f"Accuracy: {kind}, {part}", with_mean(table))
    parts = {part: trust(some) for part, some in ours.groupby("part", sort=False)}
    show("The default", pd.DataFrame(parts | {"all": trust(ours)}))
    names = ["lost more than 1", "within 1", "gained more than 1"]
    gains = (runs["adapted"] - runs["not adapting"]).round(6)
    gains = pd.cut(gains, [-100, -1.000001, 1, 100], labels=names)
    show("Verdicts on the adapted model", pd.crosstab([runs["method"], gains], runs["verdict"]))


def main() -> None:
    parser = panel_parser(__doc__)
    about = "other methods to run on the images and texts"
    parser.add_argument("--methods", nargs="*", choices=METHODS, default=["paper"], help=about)
    given = parser.parse_args()
    panel, shifts = Panel(given.data, given.work), [x for kind in KINDS.values() for x in kind]
    jobs = [*product(shifts, ["default"], given.seeds)]
    jobs += product(IMAGES_AND_TEXTS, given.methods, given.seeds)
    tables(pd.DataFrame([scored(panel, *job) for job in tqdm(jobs, disable=None)]))


if __name__ == "__main__":
    main()
