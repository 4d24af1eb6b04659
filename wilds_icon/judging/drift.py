"""Measures how a batch differs from a place that a model has a summary of.

The summary holds no rows, so made-up ones with its means and covariance stand in for them.
Features are the backbone's, (rows, width), and `cells` are a table's encoded rows.
"""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from wilds_icon.data.column_shift import LOST_SHARE
from wilds_icon.judging.data_summary import DataSummary, column_shares, values_at
from wilds_icon.judging.instruments import Cells, Relations, compare_columns
from wilds_icon.method.alignment import FEW_FEATURES, SHRINKAGE, Alignment, estimate_shares
from wilds_icon.models.tables import Column, columns_of_features

STAND_INS, SPHERE, SPREAD_FLOOR = 600, 0.2, 0.05
BY_CHANCE = 2.5  # standard errors
LEAST_GAP = 0.1  # of a column, beyond what chance gives
# Other people move a table's means by so many standard deviations, and leave at most this share of
# that unexplained. Beyond the last, `adapt` too takes the instrument to have changed.
PEOPLE_FROM, LEFT_BY_PEOPLE, ALIGN_GAP = 1.0, 0.75, 3.0
STANDS_OUT = 20  # what the choosing column explains, over what is left for each other one


class Place:
    """A summary, its made-up `rows` with their `labels`, and a Gaussian classifier from it."""

    def __init__(self, summary: DataSummary, columns: Sequence[Column] = ()) -> None:
        self.summary, self.columns = summary, columns if summary.columns else ()
        self.rows, self.labels = summary.draw(STAND_INS)
        variance = summary.spread.square()
        self.spread = (variance + SPREAD_FLOOR * variance.mean() + 1e-12).sqrt()
        scale = summary.spread / self.spread
        axes, rest = summary.axes * scale, (summary.rest * scale).square()
        sphere = SPHERE * (axes.square().sum(0) + rest).mean() + 1e-6
        self._axes, self._diagonal = (1 - SPHERE) ** 0.5 * axes, (1 - SPHERE) * rest + sphere
        self._means = self._standard(summary.class_means)
        self._weights = self._whitened(self._means)

    def logits(self, features: Tensor) -> Tensor:
        bias = (self.summary.shares + 1e-4).log() - (self._weights * self._means).sum(1) / 2
        return self._standard(features) @ self._weights.T + bias

    def distances(self, features: Tensor) -> Tensor:
        """Return each row's squared Mahalanobis distance from its likeliest class."""
        apart = self._standard(features) - self._means[self.logits(features).argmax(1)]
        return (self._whitened(apart) * apart).sum(1)

    def _standard(self, features: Tensor) -> Tensor:
        return (features - self.summary.centre) / self.spread

    def _whitened(self, rows: Tensor) -> Tensor:
        """Divide rows by the covariance, through the small matrix of its axes."""
        rows, scaled = rows / self._diagonal, self._axes / self._diagonal
        inner = torch.eye(len(scaled)) + scaled @ self._axes.T
        return rows - rows @ self._axes.T @ torch.linalg.solve(inner, scaled)


class Shift:
    """Compares a batch with a place, as that would be in the batch's class shares.

    `weights` give the place's made-up rows those shares, and sum to 1.
    """

    def __init__(self, place: Place, features: Tensor, cells: np.ndarray | None) -> None:
        self.place, self.features, self.cells = place, features, cells
        # Among a table's few features, a drift passes more easily for a change of shares.
        caution = max(SHRINKAGE, FEW_FEATURES / features.shape[1])
        shares = estimate_shares(place.rows, place.labels, features, caution)
        self.weights = (shares / place.labels.bincount().clamp_min(1))[place.labels]
        self.mean = self.weights @ place.rows
        self.spread = (self.weights @ (place.rows - self.mean).square()).sqrt()
        self.noise = 1 / len(features) + 1 / place.summary.rows  # of a standardised mean, squared
        self.numeric = [i for i, x in enumerate(place.columns) if "categories" not in x]

    @cached_property
    def gap(self) -> float:
        """How far the features' means have moved, in standard deviations, beyond chance."""
        return self._beyond_chance(self.features.mean(0) - self.mean, self.noise)

    @cached_property
    def drift(self) -> float:
        """The same for their means and their spreads together."""
        squares = (self.features - self.features.mean(0)).square()
        tails = (squares.square().mean(0) / squares.mean(0).square()).nan_to_num(3, 3)
        noise = (tails - 1) / 4 * self.noise + 1 / (2 * len(self.place.rows))
        spreads = self._beyond_chance(self.features.std(0) - self.spread, noise)
        return float(np.hypot(self.gap, spreads))

    def _beyond_chance(self, change: Tensor, noise: Tensor | float) -> float:
        excess = (change.square() - noise * self.spread.square()) / self.place.spread.square()
        return float(excess.mean().clamp_min(0).sqrt())

    def alignment(self, only: Sequence[int] | None = None) -> Alignment:
        """Give the batch's features the place's mean and spread, where they have really moved.

        Of a table, only the columns of numbers move, and of those `only` these.
        """
        floor, mean, spread = 1e-4 * self.place.spread, self.features.mean(0), self.features.std(0)
        scale, reach = (self.spread + floor) / (spread + floor), BY_CHANCE * self.noise**0.5
        moves = ((mean - self.mean).abs() > reach * self.spread) | (scale.log().abs() > reach)
        if self.place.columns:
            chosen = [x for x in self.numeric if only is None or x in only]
            moves &= torch.from_numpy(np.isin(columns_of_features(self.place.columns), chosen))
        return Alignment(scale.where(moves, 1), (self.mean - scale * mean).where(moves, 0))

    def moved_rows(self, only: Sequence[int] | None = None) -> Tensor:
        """Move the made-up rows as the batch has moved, and empty the cells that it has lost."""
        lost = np.where(self.lost > LOST_SHARE, self.lost, 0)
        scaled = [x for x in self.numeric if not lost[x] and (only is None or x in only)]
        scale, offset = self.alignment(scaled)
        rows = (self.place.rows - offset) / scale
        if not lost.any():
            return rows
        is_empty = np.random.default_rng(0).random((len(rows), len(lost))) < lost
        return rows.masked_fill(
            torch.from_numpy(is_empty.take(columns_of_features(self.place.columns), axis=1)), 0
        )

    def moved_in(self, column: int) -> Tensor:
        """Do the same to one column alone."""
        is_own = torch.tensor(columns_of_features(self.place.columns)) == column
        return self.moved_rows().where(is_own, self.place.rows)

    @cached_property
    def lost(self) -> np.ndarray:
        """Each column's share of the cells that were filled, and are empty or of new categories."""
        if self.cells is None or not self.place.columns:
            return np.zeros(0)
        usual = np.array([x["missing"] for x in self.place.summary.columns or ()])
        excess = np.isnan(self.cells).mean(0) - usual
        is_real = excess > BY_CHANCE * np.sqrt(usual * (1 - usual) * self.noise)
        return is_real * excess / np.maximum(1 - usual, 1e-3)

    @cached_property
    def column_gaps(self) -> dict[int, float]:
        """The columns that have moved beyond chance, furthest first, with gaps from 0 to 1.

        As in a report, that of numbers is the Kolmogorov-Smirnov distance, and that of categories
        the total variation. A missing cell counts as a value of its own.
        """
        gaps, records = {}, self.place.summary.columns if self.place.columns else None
        for at, record in enumerate(records or ()):
            assert self.cells is not None
            cells, usual = self.cells[:, at], record["missing"]
            missing = np.isnan(cells).mean()
            old = np.r_[(1 - usual) * np.array(record["shares"]), usual]
            change = np.r_[(1 - missing) * column_shares(cells, record), missing] - old
            gap, chance = np.abs(change.cumsum()).max(), np.sqrt(self.noise)
            if "quantiles" not in record:
                gap, chance = np.abs(change).sum() / 2, max(np.sqrt(old).sum() / 2, 1) * chance
            if gap > LEAST_GAP + 1.5 * chance:
                gaps[at] = float(gap)
        return dict(sorted(gaps.items(), key=lambda pair: -pair[1]))

    @cached_property
    def measured(self) -> list[int]:
        """The columns of numbers that show the signs of another instrument."""
        if self.cells is None or not self.column_gaps.keys() & self.numeric:
            return []
        old, new = self._numbers
        records = self.place.summary.columns or ()
        levels = (np.arange(len(old)) + 0.5) / len(old)
        raw = np.stack([values_at(levels, records[at]) for at in self.numeric], axis=1)
        found = compare_columns(Cells(raw, old), Cells(self.cells[:, self.numeric], new), ALIGN_GAP)
        return [at for at, is_so in zip(self.numeric, found.measured, strict=True) if is_so]

    @cached_property
    def may_be_people(self) -> bool:
        """Whether rows that were chosen by one column, such as older patients, would look so."""
        if not self.numeric or self.measured:
            return False
        old, new = self._numbers
        relations = Relations(old, len(new))
        gap = relations.standardised(new.mean(0))
        whole, left = relations.distance(gap), relations.left_by_other_people(gap, 1)
        # Among few columns, some column explains most of any shift.
        stands_out = (whole**2 - left**2) * max(len(gap) - 1, 1) > STANDS_OUT * left**2
        return whole > PEOPLE_FROM and left < LEFT_BY_PEOPLE * whole and stands_out

    @property
    def _numbers(self) -> list[np.ndarray]:
        count = len(self.numeric)
        return [x[:, :count].double().numpy() for x in (self.place.rows, self.features)]
