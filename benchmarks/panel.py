"""The tables of docs/robust.md and docs/own-data-results.md: every method on every shift.

Finished runs are kept in WORK and skipped, so the command can be stopped and started again.
It needs skada.
"""

import argparse
from collections.abc import Iterable, Iterator
from itertools import product
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from markdown_tables import show, with_mean
from runs import ABLATIONS, CAUSES, METHODS, SKADA, Panel
from shifts import ASIDE, DIAGNOSED, TUNING, Shift
from tqdm import tqdm

from wilds_icon.judging.selection import chosen_epoch
from wilds_icon.judging.verdict import Start, judge
from wilds_icon.method.alignment import sampled_rows

RULES = ["last", "source_val", "ami"]
JUDGED = ["FixMatch", "paper", "robust"]


def plan(seeds: Iterable[int]) -> Iterator[tuple[int, Shift, str]]:
    yield from product(seeds, TUNING + ASIDE, [*METHODS, *SKADA])
    yield from product(seeds, DIAGNOSED, CAUSES)
    yield from product(seeds, TUNING, ABLATIONS)


def scored(panel: Panel, seed: int, shift: Shift, column: str) -> dict[str, Any]:
    """A run's accuracy in percent, by each rule for choosing the epoch, and its verdict."""

    def chosen(run: dict[str, Any], rule: str = "ami") -> torch.Tensor:
        return run["predictions"][chosen_epoch(run["history"], rule)]

    def accuracy(predictions: torch.Tensor) -> float:
        return 100 * (predictions.numpy() == target.labels).mean()

    (source, target), run = panel.pair(shift), panel.run(shift, column, seed)
    row = {"part": "aside" if shift in ASIDE else "tuning", "shift": shift.name, "column": column}
    row |= {rule: accuracy(chosen(run, rule)) for rule in RULES}
    row["oracle"] = max(map(accuracy, run["predictions"]))
    if column in JUDGED:
        plain, rows = chosen(panel.run(shift, "ERM", seed)), sampled_rows(0 * target.labels)
        labels = torch.from_numpy(source.labels)
        start = Start(source.features[0], labels, target.features[0, rows], rows)
        row["verdict"] = judge(plain, chosen(run), start).outcome
        row["gain"] = row["ami"] - accuracy(plain)
        row["fall-back"] = accuracy(plain) if row["verdict"] == "hurt" else row["ami"]
    return row


def by_shift(runs: pd.DataFrame, columns: Iterable[str], value: str = "ami") -> pd.DataFrame:
    """The mean over the seeds, on the shifts that have all these columns."""
    return runs.pivot_table(value, "shift", "column", sort=False)[list(columns)].dropna()


def tables(runs: pd.DataFrame) -> None:
    for part, some in [*runs.groupby("part", sort=False), ("all", runs)]:
        table = by_shift(some, ["ERM", *SKADA, *JUDGED]).join(
            by_shift(some, JUDGED[1:], "fall-back").add_suffix(" + fall-back")
        )
        show(f"Accuracy: {part}", with_mean(table).tail(1 if part == "all" else len(table) + 1))
        rules = some[some.column.isin(METHODS)].groupby("column", sort=False)[[*RULES, "oracle"]]
        show(f"Choosing the epoch: {part}", with_mean(rules.mean()).rename_axis("column"))
    show("The oracle", by_shift(runs, METHODS, "oracle"))
    show("Causes", with_mean(by_shift(runs, ["ERM", "paper", *CAUSES])).T)
    ablated = by_shift(runs, ["ERM", "robust", *ABLATIONS])
    gains = ablated.sub(ablated.ERM, axis=0)
    show("Ablation", pd.DataFrame({"mean": ablated.mean(), "worst against ERM": gains.min()}))
    judged = runs.dropna(subset="verdict")
    names = ["lost more than 5", "lost up to 5, or tied", "gained"]
    gains = pd.cut(judged.gain.round(6), [-100, -5.000001, 0, 100], labels=names)
    show("Verdicts", pd.crosstab([judged.part, gains], judged.verdict))
    show("Verdicts by method", pd.crosstab([judged.column, gains], judged.verdict))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA", help="see shifts.py")
    parser.add_argument("work", type=Path, metavar="WORK")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    arguments = parser.parse_args()
    panel, jobs = Panel(arguments.data, arguments.work), list(plan(arguments.seeds))
    tables(pd.DataFrame([scored(panel, *job) for job in tqdm(jobs, disable=None)]))


if __name__ == "__main__":
    main()
