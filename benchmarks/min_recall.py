"""How often `--min_recall` reaches its recall on more data of the same kind, and what it costs.

Each seed draws its own labelled data, new data and 20,000 further rows, or all the rest of a real
table. A default `ICONClassifier` is fitted on the first two, and scored on the third.
"""

import argparse
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from markdown_tables import show
from places_data import table_of

from wilds_icon import ICONClassifier

RECALL, NEW_ROWS, SCORED_ROWS = 0.9, 300, 20_000
# The data, and how many of its rows are labelled. The class to find is 1.
CASES = (("two classes", 120), ("two classes", 1200), ("four classes", 600), ("white", 1000))


def drawn(name: str, data: Path, count: int, seed: int) -> tuple[pd.DataFrame, np.ndarray]:
    """Return shuffled rows, of which about a quarter are in class 1."""
    rng = np.random.default_rng(seed)
    if name == "white":
        table, quality = table_of(name, data)
        rows = rng.permutation(len(table))
        return table.iloc[rows], (quality.to_numpy(float) >= 7).astype(int)[rows]
    labels = rng.integers(4, size=count)
    labels = labels if name == "four classes" else (labels == 1).astype(int)
    rows = rng.normal(size=(count, 10)) + 1.6 * np.eye(4, 10)[labels]
    return pd.DataFrame(rows).add_prefix("x"), labels


def one_run(name: str, labelled: int, data: Path, seed: int) -> dict[str, float]:
    table, labels = drawn(name, data, labelled + NEW_ROWS + SCORED_ROWS, seed)
    end = labelled + NEW_ROWS
    model = ICONClassifier(min_recall={1: RECALL}, random_state=seed)
    model.fit(table[:labelled], labels[:labelled], X_target=table[labelled:end])
    is_member, threshold = labels[end:] == 1, model.threshold_
    probabilities, found = model.predict_proba(table[end:]), model.predict(table[end:]) == 1
    recall, odds = found[is_member].mean(), probabilities[:, 1]
    odds = odds / np.delete(probabilities, 1, 1).max(1)
    shares = {
        "reached": recall >= RECALL,
        "in its range": threshold["low"] <= recall <= threshold["high"],
        "recall": recall,
        "recall without": (odds > 1)[is_member].mean(),
        "specificity": 1 - found[~is_member].mean(),
        "oracle specificity": (odds < np.quantile(odds[is_member], 1 - RECALL))[~is_member].mean(),
    }
    return {"held out": threshold["rows"]} | {key: 100.0 * x for key, x in shares.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--seeds", type=int, default=40, help="how many")
    flags = parser.parse_args()
    rows = {}
    for name, labelled in CASES:
        with warnings.catch_warnings(action="ignore"):
            runs = pd.DataFrame(one_run(name, labelled, flags.data, x) for x in range(flags.seeds))
        rows[f"{name}, {labelled}"] = {**runs.mean(), "lowest recall": runs.recall.min()}
    show(f"For a recall of {RECALL:.0%}", pd.DataFrame(rows).T.rename_axis("data"))


if __name__ == "__main__":
    main()
