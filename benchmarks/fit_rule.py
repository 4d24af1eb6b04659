"""Fits the rule that turns a run's signs into its estimate and its verdict: judging/rule.json.

It reads runs on the data sets that are not held out, with seeds that panel.py does not use. Its
cuts come from errors on data sets that a fit has left out. The runs are kept in WORK, so a fit
takes seconds. --write replaces the package's rule.
"""

import json
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from markdown_tables import show
from runs import Panel, panel_parser, right
from scipy.optimize import minimize
from shifts import IMAGES_AND_TEXTS, SHIFTS

from wilds_icon.judging.rule import RULE_FILE, Signs, forecast_accuracy, forecast_gain

FORECASTS = {"accuracy": forecast_accuracy, "gain": forecast_gain}
NUMBERED = 0.72  # the share of runs that get a number
HELD = 0.92  # the share of those whose range is to hold: a little more than is promised
LEAST_HELPED_FROM = 1.3


def observed(panel: Panel, seeds: list[int]) -> pd.DataFrame:
    """Return a row for each run. Those of `paper` add adapted models that do harm."""
    jobs = [*product(SHIFTS, ["default"], seeds), *product(IMAGES_AND_TEXTS, ["paper"], seeds)]
    rows = []
    for shift, method, seed in jobs:
        if shift.is_held_out:
            continue
        run, labels = panel.run(shift, method, seed), panel.pair(shift, seed)[1].labels
        if not run["signs"]:
            continue
        found = {name: right(run[name], labels) / 100 for name in ("baseline", "adapted")}
        used = "baseline" if run["shift"] in ("none", "people") else "adapted"
        row = {"data set": shift.data_set, "method": method, "rivals": run["rivals"][used]}
        row |= {"accuracy": found[used], "accuracy signs": Signs(**run["signs"][used])}
        row["gain"] = found["adapted"] - found["baseline"]
        rows.append(row | {"gain signs": Signs(**run["signs"]["adapted"])})
    return pd.DataFrame(rows)


def errors(runs: pd.DataFrame, part: str, rule: dict[str, Any]) -> tuple[np.ndarray, np.ndarray]:
    """Return by how much each forecast is too low, and its doubt."""
    value, doubt = np.array([FORECASTS[part](signs, rule) for signs in runs[f"{part} signs"]]).T
    return runs[part].to_numpy() - value, doubt


def fitted(runs: pd.DataFrame, part: str) -> dict[str, Any]:
    """Fit a part's weights by the likelihood of Student's t, which a few wild runs cannot sway."""
    terms = runs[f"{part} signs"].iloc[0].terms
    count, doubts = len(terms[part]), len(terms[f"{part}_doubt"])

    def rule_of(weights: np.ndarray) -> dict[str, Any]:
        return {part: weights[:count].tolist(), f"{part}_doubt": weights[count:].tolist()}

    def loss(weights: np.ndarray) -> float:
        error, doubt = errors(runs, part, rule_of(weights))
        return (2.5 * np.log1p((error / doubt) ** 2 / 4) + np.log(doubt)).sum() + weights @ weights

    bounds = [(None, None)] * count + [(0.003, None)] * doubts
    return rule_of(minimize(loss, np.r_[np.zeros(count), np.full(doubts, 0.05)], bounds=bounds).x)


def left_out(runs: pd.DataFrame, part: str) -> pd.DataFrame:
    """Forecast each data set's runs by a fit to the others."""
    found = []
    for name, own in runs.groupby("data set"):
        error, doubt = errors(own, part, fitted(runs[runs["data set"] != name], part))
        found.append(own.assign(error=error, doubt=doubt))
    return pd.concat(found)


def main() -> None:
    parser = panel_parser(__doc__)
    parser.add_argument("--write", action="store_true")
    parser.set_defaults(seeds=[10])
    given = parser.parse_args()
    runs = observed(Panel(given.data, given.work, with_rule=False), given.seeds)
    defaults = runs[runs["method"] == "default"]
    rule = fitted(defaults, "accuracy") | fitted(runs, "gain")

    rule["most_doubt"] = float(np.quantile(errors(defaults, "accuracy", rule)[1], NUMBERED))
    tested = left_out(defaults, "accuracy")
    tested = tested[tested["doubt"] <= rule["most_doubt"]]
    rule["reach"] = float((tested["error"].abs() / tested["doubt"]).quantile(HELD))
    gains = left_out(runs, "gain")
    harmful = gains[gains["gain"] < -0.01]
    surest = ((harmful["gain"] - harmful["error"]) / harmful["doubt"]).max()
    rule["helped_from"] = max(float(surest) + 0.1, LEAST_HELPED_FROM)

    rule = {name: np.round(x, 4).tolist() for name, x in rule.items()}
    by_data = tested.assign(error=100 * tested["error"].abs()).groupby("data set")["error"]
    show("The estimate's error on data sets that the fit left out", by_data.agg(["mean", "size"]))
    print(json.dumps(rule))
    if given.write:
        lines = (f"  {json.dumps(name)}: {json.dumps(x)}" for name, x in rule.items())
        RULE_FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
