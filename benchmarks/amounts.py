"""Regression on shifts of real tables: the error with and without adapting, and its estimate.

A column of each table becomes the amount to predict. Errors are in percent of its spread in the
labelled data.
"""

import warnings
from functools import partial
from itertools import product
from tempfile import TemporaryDirectory

import pandas as pd
from markdown_tables import show, with_mean
from places_data import Place, table_of
from runs import Panel, panel_parser
from shifts import Shift, drifted, halves, one_unit, split_1, tilted

from wilds_icon import api

AMOUNTS = {"white": "quality", "referral": "time_in_hospital", "month_26": "nswdemand"}
SHIFTS = [
    Shift("white", "red"),
    Shift("referral", "transfer"),
    Shift("month_26", "month_14"),
    *(
        Shift(x, x, change)
        for x in AMOUNTS
        for change in (halves, split_1, tilted, one_unit, drifted)
    ),
]
ROWS = 3000


def _place(name: str, column: str, panel: Panel) -> Place:
    features, labels = table_of(name, panel.data)
    table = features.assign(quality=labels) if column == "quality" else features
    table = table.sample(min(ROWS, len(table)), random_state=0)
    return Place(table.drop(columns=column), table[column].to_numpy(float))


def scored(panel: Panel, shift: Shift, seed: int) -> dict[str, float]:
    pair = [_place(name, AMOUNTS[shift.source], panel) for name in shift[:2]]
    with warnings.catch_warnings(action="ignore"), TemporaryDirectory() as folder:
        old, new = shift.change(*pair) if shift.change else pair
        summary = api.adapt(old[:2], new[:2], folder, task="regression", seed=seed)
    unit, found = float(old.labels.std()) / 100, summary.get("error_estimate")
    row = {
        "not adapting": summary["source_only"]["metrics"]["target"]["rmse"] / unit,
        "default": summary["metrics"]["target"]["rmse"] / unit,
    }
    if found is not None:
        row |= {key: found[key] / unit for key in ("value", "low", "high")}
        row["held"] = 100 * (row["low"] <= row["default"] <= row["high"])
    return row


def main() -> None:
    given = panel_parser(__doc__).parse_args()
    panel = Panel(given.data, given.work)
    runs = pd.DataFrame(
        {"shift": shift.name}
        | panel.kept(shift, f"amounts_{seed}", partial(scored, panel, shift, seed))
        for shift, seed in product(SHIFTS, given.seeds)
    )
    show("Root mean squared error", with_mean(runs.groupby("shift", sort=False).mean()))


if __name__ == "__main__":
    main()
