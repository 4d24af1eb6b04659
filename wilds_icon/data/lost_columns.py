"""Warns of columns that a model learnt from, and that other data leaves empty or codes anew."""

import warnings
from collections.abc import Sequence

import numpy as np
from scipy.special import bdtrc

from wilds_icon.errors import DataWarning, listed

LOST_SHARE = 0.2  # of the cells that the labelled data had filled
CHANCE = 0.001  # that a small batch has so many gaps, though nothing has changed
SHOWN_CATEGORIES = 3


def with_missing_shares(columns: Sequence[dict], rows: np.ndarray) -> list[dict]:
    """Give each column that has gaps in the labelled data their share, as `missing`."""
    shares = np.isnan(rows).mean(0).tolist()
    return [
        x | {"missing": share} if share else x for x, share in zip(columns, shares, strict=True)
    ]


def warn_of_lost_columns(
    rows: np.ndarray, columns: Sequence[dict], unknown: dict[int, list[str]], where: str
) -> None:
    """Name the encoded columns with far more gaps than the labelled data had.

    `unknown` has, by a column's place, its categories that the labelled data lacks.
    """
    gaps, usual = np.isnan(rows).sum(0), np.array([x.get("missing", 0.0) for x in columns])
    shares = gaps / len(rows)
    chance = bdtrc(gaps - 1, len(rows), np.maximum(usual, CHANCE / 2))
    lost = []
    is_lost = (shares - usual > LOST_SHARE * (1 - usual)) & (chance < CHANCE)
    for place in np.flatnonzero(is_lost).tolist():
        column, what = columns[place], "empty"
        if column.get("spread") == 0:  # it never varied, so the model does not read it
            continue
        if others := unknown.get(place):
            what = f"empty or of new categories, such as {listed(others[:SHOWN_CATEGORIES])}"
        lost.append(f"{column['name']} ({shares[place]:.0%} {what})")
    if lost:
        warnings.warn(
            f"In {where}, the model cannot use these columns of your labelled data: "
            f"{listed(lost)}. Its predictions may be much worse. Fill them in as the labelled data "
            f"has them, or train without them with --feature_columns.",
            DataWarning,
            stacklevel=2,
        )
