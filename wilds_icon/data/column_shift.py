"""Compares a table's columns between the labelled data and the new data.

A warning names the columns that the new data has lost, and the report those that differ most.
"""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy.special import bdtrc

from wilds_icon.errors import DataWarning, listed

LOST_SHARE = 0.2  # of the cells that the labelled data had filled
CHANCE = 0.001  # more gaps than usual count only if luck explains them less often than this
SHOWN_CATEGORIES = 3


COMPARED_ROWS, KEPT_COLUMNS, NAMED_CELLS = 2000, 10, 8
Column = Mapping[str, Any]


def with_missing_shares(columns: Sequence[dict], rows: np.ndarray) -> list[dict]:
    """Add `missing`, the share of its empty cells, to each column that has any."""
    shares = np.isnan(rows).mean(0).tolist()
    return [
        x | {"missing": share} if share else x for x, share in zip(columns, shares, strict=True)
    ]


def warn_of_lost_columns(
    rows: np.ndarray, columns: Sequence[dict], unknown: dict[int, list[str]], where: str
) -> None:
    """Warn of the encoded columns that have far more gaps than the labelled data had.

    `unknown` has, by a column's position, its categories that the labelled data lacks.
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


def column_gaps(
    labelled: Sequence[np.ndarray], new: Sequence[np.ndarray], columns: Sequence[Column]
) -> list[dict[str, Any]]:
    """Describe the columns with the largest `gap`, from 0 for alike to 1 for no overlap.

    The gap of numbers is the Kolmogorov-Smirnov distance, and that of categories the total
    variation. A missing cell counts as a value of its own. In each pair of figures, the first is
    the labelled data's and the second the new data's.
    """
    first, second = (
        np.stack(rows[:: -(-len(rows) // COMPARED_ROWS)]).T for rows in (labelled, new)
    )
    compared = list(zip(columns, first, second, strict=True))
    gaps = np.array([_gap(*each) for each in compared])
    return [
        {"gap": float(gaps[place])} | _described(*compared[place])
        for place in np.argsort(-gaps, kind="stable")[:KEPT_COLUMNS]
    ]


def named_cells(row: np.ndarray, columns: Sequence[Column]) -> str:
    """Write the first cells of an encoded row, each with its column's name."""

    def written(cell: float, column: Column) -> str:
        if np.isnan(cell):
            return "missing"
        return column["categories"][int(cell)] if "categories" in column else f"{cell:.5g}"

    pairs = zip(row[:NAMED_CELLS], columns, strict=False)
    cells = ", ".join(f"{column['name']}: {written(cell, column)}" for cell, column in pairs)
    return cells + ", ..." * (len(row) > NAMED_CELLS)


def _gap(column: Column, labelled: np.ndarray, new: np.ndarray) -> float:
    if "categories" in column:
        return float(np.abs(_shares(column, labelled) - _shares(column, new)).sum() / 2)
    values = np.concatenate([labelled, new])
    first, second = (np.sort(x).searchsorted(values, "right") / len(x) for x in (labelled, new))
    return float(np.abs(first - second).max())


def _shares(column: Column, cells: np.ndarray) -> np.ndarray:
    """Return each category's share of the cells, and last that of the missing ones."""
    count = len(column["categories"])
    return np.bincount(np.nan_to_num(cells, nan=count).astype(int), minlength=count + 1) / len(
        cells
    )


def _described(column: Column, *domains: np.ndarray) -> dict[str, Any]:
    """Give numbers their quartiles, and categories the one whose share changed most."""
    found = {"name": column["name"], "missing": [float(np.isnan(x).mean()) for x in domains]}
    if column.get("categories"):
        shares = np.stack([_shares(column, cells)[:-1] for cells in domains])
        place = np.ptp(shares, axis=0).argmax()
        return found | {
            "category": column["categories"][place],
            "shares": shares[:, place].tolist(),
        }
    known = (cells[~np.isnan(cells)].astype(float) for cells in domains)
    quartiles = [np.quantile(x, [0.25, 0.5, 0.75]).tolist() if len(x) else None for x in known]
    return found | {"quartiles": quartiles}
