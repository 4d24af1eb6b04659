"""What a few labels from the new data gain, what they settle, and how well they measure a model."""

from functools import partial
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from markdown_tables import show, with_mean
from runs import Panel, accuracy, panel_parser, right, train
from scipy.stats import binomtest
from shifts import SHIFTS, Shift, imbalanced, lopsided, one_unit, split_1

from wilds_icon.judging.estimate import estimate_from_labels
from wilds_icon.judging.worth_labelling import worth_labelling
from wilds_icon.outputs.suggest import DISPUTED

RANDOM, DRAWS = 40, 50
RIVALS = [
    *map(Shift, ["older_patients", "age_with_an_offset", "age_in_months", "stronger_wine"]),
    Shift("month_26", "month_26", split_1),
    Shift("month_26", "month_26", one_unit),
]
TAUGHT = [
    Shift("webcam", "amazon"),
    Shift("kitchen", "books", imbalanced),
    Shift("english", "yoruba"),
    Shift("scale1", "scale3"),
    Shift("radboud_train", "utrecht_test"),
    Shift("batch1", "batch5"),
    Shift("switzerland", "hungary"),
    Shift("white", "red"),
    Shift("white", "white", lopsided),
    Shift("emergency_room", "transfer"),
    Shift("first_year", "month_26"),
]


def suggested(run: dict[str, Any], count: int) -> np.ndarray:
    """Choose rows as `suggest` does."""
    rows, known = run["disputed"][: min(count, DISPUTED)], np.zeros(len(run["scores"]), bool)
    known[rows] = True
    if len(rows) < count:
        outputs = run["features"].float().numpy(), run["scores"].numpy(), "classification"
        rows = [*rows, *worth_labelling(*outputs, count - len(rows), known)]
    return np.array(rows)


def settled(panel: Panel, shift: Shift, seed: int) -> dict[str, Any]:
    """Score a run with a dozen suggested labels beside each reading, on the other rows."""
    pair, first = panel.pair(shift, seed), panel.run(shift, "default", seed)
    labels, rows = pair[1].labels, suggested(first, DISPUTED)
    rest = np.setdiff1d(np.arange(len(labels)), rows)
    aligned = partial(train, pair, {"seed": seed, "align_gap": 0.0, "verdict": False})
    taught = partial(train, pair, {"seed": seed}, rows)
    return {
        "shift": shift.name,
        "nothing aligned": right(first["baseline"], labels, rest),
        "all aligned": accuracy(panel.kept(shift, f"aligned_{seed}", aligned), labels, rest),
        "no labels": accuracy(first, labels, rest),
        "12 labels": accuracy(panel.kept(shift, f"settled_{seed}", taught), labels, rest),
    }


def _judged(estimate: dict[str, float], truth: float, count: int) -> dict[str, float]:
    wilson = binomtest(round(estimate["accuracy"] * count), count).proportion_ci(0.9, "wilson")
    return {
        "error": abs(100 * estimate["accuracy"] - truth),
        "held": 100 * (100 * estimate["low"] <= truth <= 100 * estimate["high"]),
        "width": 100 * (estimate["high"] - estimate["low"]),
        "Wilson's width": 100 * (wilson.high - wilson.low),
    }


def taught(panel: Panel, shift: Shift, seed: int) -> dict[str, Any]:
    """Hand over random labels, and score the run and its estimate on the other rows."""
    pair, first = panel.pair(shift, seed), panel.run(shift, "default", seed)
    labels = pair[1].labels
    rows, rest = np.split(np.random.default_rng(seed).permutation(len(labels)), [RANDOM])
    run = panel.kept(shift, f"random_{seed}", partial(train, pair, {"seed": seed}, rows))
    row = {"shift": shift.name, "no labels": accuracy(first, labels, rest)}
    row["40 labels"] = accuracy(run, labels, rest)
    return row | _judged(run["estimate"], row["40 labels"], RANDOM)


def measured(panel: Panel, shift: Shift, seed: int) -> pd.DataFrame:
    """Score a run on random labels that it never learnt, many times over."""
    run, labels = panel.run(shift, "default", seed), panel.pair(shift, seed)[1].labels
    confidence, classes = (column.numpy() for column in run["scores"].max(1))
    rng, found = np.random.default_rng(seed), []
    for rows in rng.integers(len(labels), size=(DRAWS, RANDOM)):
        hits = (classes == labels)[rows]
        estimate = estimate_from_labels(hits, confidence[rows], confidence.mean(), 0)
        found.append(_judged(estimate._asdict(), accuracy(run, labels), RANDOM))
    return pd.DataFrame(found).assign(part="held out" if shift.is_held_out else "tuning")


def main() -> None:
    given = panel_parser(__doc__).parse_args()
    panel = Panel(given.data, given.work)
    for title, shifts, score in (("Suggested", RIVALS, settled), ("Random", TAUGHT, taught)):
        runs = pd.DataFrame([score(panel, *job) for job in product(shifts, given.seeds)])
        show(f"{title} labels, handed over", with_mean(runs.groupby("shift", sort=False).mean()))
    draws = pd.concat(measured(panel, shift, given.seeds[0]) for shift in SHIFTS)
    show("Random labels that only score", draws.groupby("part").mean())


if __name__ == "__main__":
    main()
