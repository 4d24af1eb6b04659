"""Finds the columns of a table that differ most between the domains, for the report."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

COMPARED_ROWS, KEPT_COLUMNS, NAMED_CELLS = 2000, 10, 8
Column = Mapping[str, Any]


def column_gaps(
    source: Sequence[np.ndarray], target: Sequence[np.ndarray], columns: Sequence[Column]
) -> list[dict[str, Any]]:
    """Describe the columns with the largest `gap`, from 0 for alike to 1 for no overlap.

    The gap of numbers is Kolmogorov and Smirnov's distance, and that of categories the total
    variation. A missing cell counts as a value of its own. Each pair of figures is S's and T's.
    """
    first, second = (
        np.stack(rows[:: -(-len(rows) // COMPARED_ROWS)]).T for rows in (source, target)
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


def _gap(column: Column, source: np.ndarray, target: np.ndarray) -> float:
    if "categories" in column:
        return float(np.abs(_shares(column, source) - _shares(column, target)).sum() / 2)
    values = np.concatenate([source, target])
    first, second = (np.sort(x).searchsorted(values, "right") / len(x) for x in (source, target))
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
