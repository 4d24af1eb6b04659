"""Finds the leaves that many rows reach in many small trees, without walking down each tree.

As in QuickScorer (Lucchese et al., 2015), a tree's leaves are bits, from left to right. Each split
at which a row goes right rules out the leaves on its left, and the row ends in the first that is
left. What a feature rules out in all trees is looked up at once, by its place among the thresholds.
"""

import numpy as np

BITS, ROWS_AT_ONCE = 32, 128  # so many rows' bits stay in the processor's cache
ALL = np.uint32(2**BITS - 1)


class LeafFinder:
    """The arrays are those of `Stack`. Each tree's nodes must be in preorder, as `fits` checks."""

    def __init__(
        self,
        roots: np.ndarray,
        left: np.ndarray,
        right: np.ndarray,
        feature: np.ndarray,
        threshold: np.ndarray,
    ) -> None:
        is_leaf = left == np.arange(len(left))
        splits, before = np.flatnonzero(~is_leaf), is_leaf.cumsum() - is_leaf
        trees = roots.searchsorted(splits, "right") - 1
        self.leaves, self.first = np.flatnonzero(is_leaf), before[roots]
        start, end = (before[side[splits]] - self.first[trees] for side in (left, right))
        kept = ~((1 << end) - (1 << start)).astype(np.uint32)
        self.tables = []
        for column in np.unique(feature[splits]):
            own = feature[splits] == column
            cuts, places = np.unique(threshold[splits[own]], return_inverse=True)
            table = np.full((len(cuts) + 1, len(roots)), ALL)
            np.bitwise_and.at(table, (places + 1, trees[own]), kept[own])
            self.tables.append((column, cuts, np.bitwise_and.accumulate(table)))

    @staticmethod
    def fits(roots: np.ndarray, left: np.ndarray) -> bool:
        """Say whether each tree has few enough leaves, and each left child follows its parent."""
        steps = left - np.arange(len(left))
        return bool(
            np.diff(roots, append=len(left)).max() < 2 * BITS and np.isin(steps, (0, 1)).all()
        )

    def __call__(self, features: np.ndarray, value: np.ndarray) -> np.ndarray:
        """Return the `value` of each row's leaf in each tree, as (rows, trees)."""
        places = [cuts.searchsorted(features[:, column]) for column, cuts, _ in self.tables]
        found, value = np.empty((len(features), len(self.first)), value.dtype), value[self.leaves]
        for start in range(0, len(features), ROWS_AT_ONCE):
            rows = slice(start, start + ROWS_AT_ONCE)
            bits = np.full(found[rows].shape, ALL)
            for at, (_, _, table) in zip(places, self.tables, strict=True):
                bits &= table.take(at[rows], axis=0)
            found[rows] = value.take(self.first + np.bitwise_count(~bits & (bits - 1)))
        return found
