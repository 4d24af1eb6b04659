"""Tells a change of instrument from a change of people, as far as a table can without labels.

A column that has moved may be measured differently, and must then be aligned. Or its rows really
differ, and aligning would erase what the model needs. So a column is taken to be measured
differently only on a sign that other people would not give. Arrays are (rows, numeric columns):
`raw` has the cells, with NaN for gaps, and `scaled` has them as the model reads them.
"""

from typing import NamedTuple

import numpy as np
from scipy.stats import ks_2samp

RIDGE, FLOOR = 0.05, 1e-3
MOVED, FAR = 0.5, 2.0  # standard deviations from which a column has moved, and has moved far
OUT_OF_REACH = 10.0  # standard deviations: values that none of the old people could have
LEAST_FACTOR, SAME_SHAPE = 1.3, 0.08  # of another unit, and the distance of its distribution
RESTORED = 1.5  # aligning must bring rows this much nearer to the columns' usual relations
EXPLAINED = 0.4  # an explanation leaves at most this share of the distance between the means
STANDS_OUT = 1.4  # times the usual column's gap
MANY_VALUES, LEAST_CELLS, MANY_COLUMNS = 12, 20, 9


class Cells(NamedTuple):
    raw: np.ndarray
    scaled: np.ndarray


class ColumnChanges(NamedTuple):
    """Marks the columns that are `measured` differently, and those moved by an `unknown` cause."""

    measured: np.ndarray
    unknown: np.ndarray


class Relations:
    """How the labelled data's columns vary together, and how far a gap of means departs from it."""

    def __init__(self, old: np.ndarray, n_new: int) -> None:
        self.mean, self.spread = old.mean(0), np.sqrt(old.var(0) + FLOOR)
        standard = self.standardised(old)
        variances, axes = np.linalg.eigh(standard.T @ standard / len(old))
        variances = variances.clip(0)
        self._whiten = axes / np.sqrt(variances + RIDGE)
        self._correlations = (axes * variances) @ axes.T
        self.sampling_error = np.sqrt(1 / len(old) + 1 / n_new)
        self._by_chance = (variances / (variances + RIDGE)).sum() * self.sampling_error**2

    def standardised(self, rows: np.ndarray) -> np.ndarray:
        return (rows - self.mean) / self.spread

    def distance(self, gap: np.ndarray) -> float:
        """Return the Mahalanobis length of a standardised gap, less what sampling alone gives."""
        return self._length(gap @ self._whiten)

    def typical_distance(self, standard: np.ndarray) -> float:
        """Return the median squared Mahalanobis distance of some standardised rows."""
        return float(np.median(np.square(standard @ self._whiten).sum(1)))

    def expected(self, gap: np.ndarray, known: np.ndarray) -> np.ndarray:
        """Return the gap that each column would have, to judge by the gaps of the `known` ones."""
        among = self._correlations[known][:, known] + RIDGE * np.eye(known.sum())
        return self._correlations[:, known] @ np.linalg.solve(among, gap[known])

    def left_by_other_people(self, gap: np.ndarray, count: int) -> float:
        """Return the distance that is left if the new rows were chosen by `count` columns.

        Choosing rows by one column moves the others too, by their correlations with it.
        """
        return self._left(gap, self._correlations, count)[0]

    def left_by_one_offset(self, gap: np.ndarray) -> tuple[float, int]:
        """Return the distance that is left if one column alone has moved, and that column."""
        return self._left(gap, np.eye(len(gap)), 1)

    def _left(self, gap: np.ndarray, directions: np.ndarray, count: int) -> tuple[float, int]:
        gap, directions, best = gap @ self._whiten, directions @ self._whiten, 0
        for _ in range(count):
            unit = directions / (np.linalg.norm(directions, axis=1, keepdims=True) + 1e-9)
            best = int(np.abs(unit @ gap).argmax())
            gap = gap - unit[best] * (unit[best] @ gap)
            directions = directions - np.outer(directions @ unit[best], unit[best])
        return self._length(gap), best

    def _length(self, whitened: np.ndarray) -> float:
        return float(np.sqrt(max(np.square(whitened).sum() - self._by_chance, 0)))


def compare_columns(old: Cells, new: Cells, least_gap: float) -> ColumnChanges:
    """Sort the columns that have moved. `least_gap` is the distance that people cannot explain."""
    columns = list(zip(map(_known, old.raw.T), map(_known, new.raw.T), strict=True))
    relations = Relations(old.scaled, len(new.scaled))
    standard = relations.standardised(new.scaled)
    gap = standard.mean(0)

    def rescaled(least: float) -> np.ndarray:
        has_moved = np.abs(gap) > least
        found = np.array(
            [x and _has_another_scale(*cells) for x, cells in zip(has_moved, columns, strict=True)]
        )
        # Other people would show in the columns that go with these.
        return found & (relations.expected(gap, ~found) / np.where(found, gap, 1) < EXPLAINED)

    measured = rescaled(FAR)
    if measured.sum() > 1:  # where several units have changed, a smaller change is believed too
        measured |= rescaled(MOVED)
    gap[measured] = 0

    # One column may have left the others behind, which other people would have brought along.
    by_offset, column = relations.left_by_one_offset(gap)
    by_people = relations.left_by_other_people(gap, 1)
    if by_people > least_gap and by_offset < EXPLAINED * by_people:
        measured[column], gap[column] = True, 0

    # Rows that were chosen by a cut lie apart in that column alone, furthest in it, and yet close
    # to the old ones' edge.
    voids = np.array([_void(*cells) for cells in columns])
    apart = np.flatnonzero((voids > 0) & ~measured)
    stands_out = np.abs(gap) > STANDS_OUT * np.median(np.abs(gap))
    is_cut = len(apart) == 1 and stands_out[apart[0]] and voids[apart[0]] < 1
    if (np.abs(standard.mean(0)) > FAR / 2).sum() > 2:
        least_gap *= min(np.sqrt(len(gap) / MANY_COLUMNS), 1)  # few columns, a shorter distance
    standard = np.where(measured, _realigned(standard), standard)
    if many_have_drifted(relations, standard, least_gap * (2 if is_cut else 1)):
        return ColumnChanges(np.ones_like(measured), np.zeros_like(measured))
    moved = np.abs(gap) > max(MOVED, 4 * relations.sampling_error)
    if measured.sum() > max(moved.sum(), 2):  # most of what has moved is the instrument's doing
        return ColumnChanges(measured | moved, np.zeros_like(measured))
    follow_one = relations.left_by_other_people(gap, 1) < EXPLAINED * relations.distance(gap)
    are_people = moved.sum() > 1 and follow_one
    return ColumnChanges(measured, moved & (not are_people))


def many_have_drifted(relations: Relations, standard: np.ndarray, least_gap: float) -> bool:
    """Say whether the columns' usual relations are broken, and aligning all of them mends that."""
    gap = standard.mean(0)
    if relations.left_by_other_people(gap, 2 if len(gap) > 6 else 1) <= least_gap:
        return False
    if (np.abs(gap) > MOVED).mean() < 1 / 4:
        return False
    aligned = relations.typical_distance(_realigned(standard))
    return relations.typical_distance(standard) > RESTORED * aligned


def _realigned(standard: np.ndarray) -> np.ndarray:
    return (standard - standard.mean(0)) / np.sqrt(standard.var(0) + FLOOR)


def _known(cells: np.ndarray) -> np.ndarray:
    return cells[~np.isnan(cells)].astype(float)


def _has_another_scale(old: np.ndarray, new: np.ndarray) -> bool:
    """Say whether a column is in another unit, far out of reach, or stuck at a value of its own."""
    if min(len(old), len(new)) < LEAST_CELLS or len(np.unique(old)) <= MANY_VALUES:
        return False
    if np.ptp(new) == 0:
        return not old.min() <= new[0] <= old.max()
    (old_low, old_middle, old_high), (low, middle, high) = (
        np.quantile(cells, [0.1, 0.5, 0.9]) for cells in (old, new)
    )
    if old_high == old_low or high == low:
        return False
    spreads = (high - low) / (old_high - old_low)
    tolerance = SAME_SHAPE + 1.4 * np.sqrt(1 / len(old) + 1 / len(new))

    def fits(factor: float, offset: float) -> bool:
        # Cells that were equal must not differ by rounding error once they are scaled back.
        back = (new - offset) / factor
        jitter = 0.1 * old.std() * np.random.default_rng(0).normal(size=len(old) + len(new))
        distance = ks_2samp(old + jitter[: len(old)], back + jitter[len(old) :], method="asymp")
        return bool(distance.statistic < tolerance)

    if abs(middle - old_middle) > OUT_OF_REACH * old.std():
        return fits(spreads, middle - spreads * old_middle)
    # In another unit, the size and the spread of a column change by one factor.
    sizes = np.abs(new).mean() / np.abs(old).mean()
    changes = np.log([sizes, spreads])
    is_one_factor = abs(changes[0] - changes[1]) < 0.25 * abs(changes[0]) + tolerance / 2
    return bool(np.abs(changes).min() > np.log(LEAST_FACTOR) and is_one_factor and fits(sizes, 0))


def _void(old: np.ndarray, new: np.ndarray) -> float:
    """Measure the room between nearly all old cells and nearly all new ones, in their spreads.

    Where they overlap it is 0 or less.
    """
    if min(len(old), len(new)) < LEAST_CELLS:
        return 0.0
    (old_low, old_high), (low, high) = (np.quantile(cells, [0.02, 0.98]) for cells in (old, new))
    return float(max(low - old_high, old_low - high) / (max(old.std(), new.std()) or 1e-9))


def only_shares_moved(old: np.ndarray, new: np.ndarray, mixed: np.ndarray) -> bool:
    """Say whether other class shares explain a table's shift, and better than other people do.

    `mixed` is the mean that the labelled rows would have in the shares that fit best.
    """
    relations = Relations(old, len(new))
    gap = relations.standardised(new.mean(0))
    whole, left = relations.distance(gap), relations.distance(gap - relations.standardised(mixed))
    is_best = left <= relations.left_by_other_people(gap, 1) + relations.sampling_error
    return bool(whole > 4 * relations.sampling_error and left < whole / 2 and is_best)
