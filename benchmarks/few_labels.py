"""What a few labels from T gain, and whether those that `suggest` chooses gain more.

Each run gets three labels a class. All are scored on the rows that none of them was given.
"""

from functools import partial
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from markdown_tables import show, with_mean
from runs import Panel, accuracy, panel_parser, train
from shifts import ASIDE, TUNING, Shift

from wilds_icon.judging.worth_labelling import worth_labelling

EACH = 3


def choices(labels: np.ndarray, first: dict[str, Any], seed: int) -> dict[str, np.ndarray]:
    """Choose as many rows in each way. Only the first way needs to know the labels beforehand."""
    order = np.random.default_rng(seed).permutation(len(labels))
    by_class = np.concatenate([order[labels[order] == c][:EACH] for c in np.unique(labels)])
    outputs = first["features"].float().numpy(), first["scores"].numpy(), "classification"
    suggested = worth_labelling(*outputs, len(by_class), np.zeros(len(labels), bool))
    return {"3 a class": by_class, "random": order[: len(by_class)], "suggested": suggested}


def scored(panel: Panel, shift: Shift, seed: int) -> dict[str, Any]:
    pair, first = panel.pair(shift), panel.run(shift, "ensemble", seed)
    labels, chosen = pair[1].labels, choices(pair[1].labels, first, seed)
    rest = np.setdiff1d(np.arange(len(labels)), np.concatenate([*chosen.values()]))
    row = {"shift": shift.name, "none": accuracy(first, labels, rest)}
    for name, rows in chosen.items():
        # The run's own baseline is ERM on S and the given labels. One way of choosing shows it.
        flags = {"seed": seed, "verdict": name == "3 a class"}
        run = panel.kept(shift, f"{name}_{seed}", partial(train, pair, flags, rows))
        if "baseline" in run:
            row["ERM, 3 a class"] = 100 * (run["baseline"].numpy() == labels)[rest].mean()
        row[name], estimate = accuracy(run, labels, rest), run["estimate"]
        truth = accuracy(run, labels, np.setdiff1d(np.arange(len(labels)), rows)) / 100
        row[f"{name}: error"] = 100 * abs(estimate["accuracy"] - truth)
        row[f"{name}: held"] = 100 * (estimate["low"] <= truth <= estimate["high"])
        row[f"{name}: width"] = 100 * (estimate["high"] - estimate["low"])
    return row | {"none: width": 100 * (first["estimate"]["high"] - first["estimate"]["low"])}


def main() -> None:
    parser = panel_parser(__doc__)
    parser.add_argument("--aside", action="store_true", help="use the shifts that are set aside")
    given = parser.parse_args()
    panel, shifts = Panel(given.data, given.work), ASIDE if given.aside else TUNING
    runs = pd.DataFrame(
        [scored(panel, shift, seed) for seed, shift in product(given.seeds, shifts)]
    )
    table = runs.groupby("shift", sort=False).mean()
    show("Accuracy", with_mean(table[[name for name in table if ":" not in name]]))
    show("The estimate", table[[name for name in table if ":" in name]].mean().to_frame("mean"))


if __name__ == "__main__":
    main()
