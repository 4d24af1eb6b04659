"""Scores amazon's recipes on its stand-in, by measures that show a collapse to five stars.

amazon's own metric, the accuracy of the reviewer at the 10th percentile, moves in quarters
here. Finished runs are kept in WORK and skipped. Other flags go on to `train`: give each set of
them a WORK of its own.
"""

import argparse
from itertools import product
from pathlib import Path

import pandas as pd
from markdown_tables import show
from score_recipes import COLUMNS, Runs
from stand_ins import root_of

NAME, TEST_SPLIT, FIVE_STARS = "instruments", 3, 4


def reviews_of_test(root: Path) -> pd.DataFrame:
    """Read the reviews of `test`, in the order of a run's predictions."""
    folder = root / "amazon_v2.1"
    is_test = pd.read_csv(folder / "splits" / "user.csv")["split"] == TEST_SPLIT
    return pd.read_csv(folder / "reviews.csv")[is_test].reset_index()


def measures(reviews: pd.DataFrame, predictions: pd.Series) -> dict[str, float]:
    """Score the predicted classes, in percent. Class 0 is one star."""
    right = 100 * (predictions + 1 == reviews["overall"])
    return {
        "accuracy": right.mean(),
        "mean over the classes": right.groupby(reviews["overall"]).mean().mean(),
        "10th percentile": right.groupby(reviews["reviewerID"]).mean().quantile(0.1),
        "called five stars": 100 * (predictions == FIVE_STARS).mean(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("data", type=Path, metavar="DATA", help="see stand_ins.py")
    parser.add_argument("work", type=Path, metavar="WORK")
    parser.add_argument("--columns", nargs="+", choices=COLUMNS, default=["ERM", "ICON"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    given, flags = parser.parse_known_args()
    runs = Runs(given.data, given.work, flags)
    reviews = reviews_of_test(root_of(NAME, given.data, given.work))
    scores = {("always five stars", "any"): measures(reviews, pd.Series(FIVE_STARS, reviews.index))}
    for column, seed in product(given.columns, given.seeds):
        runs.score(NAME, column, seed)
        (path,) = runs.folder(NAME, column, seed).glob("*split?test*best_pred.csv")
        scores[column, str(seed)] = measures(reviews, pd.read_csv(path, header=None)[0])
    table = pd.DataFrame(scores).T.rename_axis(["run", "seed"])
    show("On `test`", table.groupby("run", sort=False).mean())
    show("Each seed", table)


if __name__ == "__main__":
    main()
