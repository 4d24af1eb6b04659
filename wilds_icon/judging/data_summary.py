"""The summary of a place's data that a model carries: statistics over groups, and no sample.

docs/own-data.md says what it holds. A model's description has one under `summaries` for the
"source", and one for the "target", whose classes are the model's own predictions.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from wilds_icon.judging.reference import RidgeReference
from wilds_icon.method.space import DIRECTIONS, FeatureSpace

LEAST_GROUP = 5  # the different samples behind any figure
MOST_AXES, ROWS_AN_AXIS = 64, 10
MOST_LEVERAGE = 0.5  # a row with more has a direction of the covariance nearly to itself
MOST_RANGES, CONFIDENCE_RANGES = 20, 10
SMOOTH_FROM = 13  # different quantiles, from which a column's values are taken to lie between them
WIDE_OVERLAP = 0.8  # of two summaries of one place, whose axes miss much of its covariance
DRAWN_APART = 2**31 - 1  # a seed, other than that of the labelled rows
Record = dict[str, Any]


class DataSummary(NamedTuple):
    """Describes a backbone's features in one place, as a Gaussian for each group of classes.

    `shares` has each class's share of the `rows`, and `groups` its row in `means`. Classes that are
    too small have one group together, and equal shares. For a task without classes, they are the
    `strata` of the labels.

    The `means`, the `axes` (rank, width) and the `rest` are in units of `spread` from `centre`. In
    every group the covariance is `axes.T @ axes`, plus the squares of `rest` on its diagonal.

    A table has `columns`, as `summarise_columns` gives them. The labelled data has `held_out`, as
    `summarise_scores` gives it, if it had enough such rows. `n_given` counts the labels that the
    user gave for a new place. A place that a run chose the model for has what is `expected` there:
    the run's estimate of the `error`, with its range, and the `confidence` as in `held_out`.
    """

    rows: int
    shares: Tensor
    groups: Tensor
    centre: Tensor
    spread: Tensor
    means: Tensor
    axes: Tensor
    rest: Tensor
    columns: Sequence[Record] | None = None
    held_out: Record | None = None
    n_given: int = 0
    expected: Record | None = None

    @classmethod
    def of(cls, description: Mapping[str, Any], place: str = "source") -> Self | None:
        """Read a model's summary of the "source" or the "target", or None if it has none."""
        record = description.get("summaries", {}).get(place)
        return None if record is None else cls.read(record)

    @classmethod
    def read(cls, record: Mapping[str, Any]) -> Self:
        """Read what `summarise_features` wrote."""
        names = "shares", "groups", "centre", "spread", "means", "axes", "rest"
        fields: Record = {**record, **{name: torch.tensor(record[name]) for name in names}}
        return cls(**fields | {"axes": fields["axes"].view(-1, len(fields["centre"]))})

    @property
    def class_means(self) -> Tensor:
        """Each class's mean features, as (classes, width)."""
        return self.centre + self.spread * self.means[self.groups]

    def draw(self, count: int | None = None, seed: int = 0) -> tuple[Tensor, Tensor]:
        """Make up about `count` rows of features, or as many as there were, and their classes.

        Each class that occurs has two or more, with exactly its mean. Beyond their means and their
        covariance they are unlike real rows, so a test that is not linear can tell the two apart.
        """
        generator = torch.Generator().manual_seed(seed)
        sizes = (self.shares * (count or self.rows)).round().clamp_min(2) * (self.shares > 0)
        labels = torch.arange(len(sizes)).repeat_interleave(sizes.long())
        labels = labels[torch.randperm(len(labels), generator=generator)]
        noise = torch.randn(len(labels), len(self.axes) + len(self.rest), generator=generator)
        noise -= _means(noise, labels, len(sizes))[labels]
        along, apart = noise.split([len(self.axes), len(self.rest)], dim=1)
        if len(labels) - len(sizes) > 2 * len(self.axes) > 0:  # so that their covariance is exact
            along = torch.linalg.qr(along).Q * len(labels) ** 0.5
        standard = self.means[self.groups[labels]] + along @ self.axes + apart * self.rest
        return self.centre + self.spread * standard, labels


def summarise_features(features: Tensor, classes: Tensor, n_classes: int) -> Record | None:
    """Summarise features (rows, width) as JSON, or return None if they are too few to hide in."""
    features = features.double()
    usual = features.median(0).values
    # Such a feature, as for a rare category, would single out its rows.
    features = features.where((features != usual).sum(0) >= LEAST_GROUP, usual)
    groups = _groups(features, classes, n_classes)
    if groups is None:
        return None
    counts, of_rows = classes.bincount(minlength=n_classes).double(), groups[classes]
    occurs = counts > 0
    shares = _means(counts[occurs, None], groups[occurs], n_classes)[groups, 0] * occurs
    centre, spread = features.mean(0), features.std(0)
    standard = ((features - centre) / spread.clamp_min(1e-12)).float()
    means = _means(standard, of_rows, int(groups.max()) + 1)
    axes, rest = _covariance(standard - means[of_rows])
    # Rounding keeps the file small, and blurs what a difference of two means would give away.
    unit = 10 ** (spread.clamp_min(1e-12).log10().floor() - 2)
    return {
        "rows": len(features),
        "shares": _rounded(shares / len(features), 6),
        "groups": groups.tolist(),
        "centre": [float(f"{x:.12g}") for x in ((centre / unit).round() * unit).tolist()],
        "spread": [float(f"{x:.4g}") for x in spread.tolist()],
        "means": _rounded(means, 2),
        "axes": _rounded(axes, 3),
        "rest": _rounded(rest, 3),
    }


def _groups(features: Tensor, classes: Tensor, n_classes: int) -> Tensor | None:
    """Number each class's group. The small ones share one, with the next largest if need be.

    Copies of a row count once.
    """
    direction = torch.randn(features.shape[1], generator=torch.Generator().manual_seed(0))
    rows = (features * direction).sum(1).unique(return_inverse=True)[1]
    sizes = torch.stack([classes, rows]).unique(dim=1)[0].bincount(minlength=n_classes)
    if int(rows.max()) + 1 < LEAST_GROUP:
        return None
    is_pooled = sizes < LEAST_GROUP
    if len(rows[is_pooled[classes]].unique()) < LEAST_GROUP:  # an absent class joins any group
        next_largest = sizes.where(~is_pooled, len(classes) + 1).argmin()
        is_pooled[next_largest] = True
    return torch.arange(n_classes).where(~is_pooled, -1).unique(return_inverse=True)[1]


def _covariance(centred: Tensor) -> tuple[Tensor, Tensor]:
    """Find the main axes, and each feature's spread beyond them, without rows that stand alone."""
    while rank := min(MOST_AXES, centred.shape[1], len(centred) // ROWS_AN_AXIS):
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            of_rows, sizes, axes = torch.svd_lowrank(centred, rank, niter=2)
        is_real = sizes > 1e-3 * sizes[0]
        stands_alone = of_rows[:, is_real].square().sum(1) > MOST_LEVERAGE
        if not stands_alone.any():
            axes = (axes * sizes).T[is_real] / len(centred) ** 0.5
            return axes, (centred.square().mean(0) - axes.square().sum(0)).clamp_min(0).sqrt()
        centred = centred[~stands_alone]
    return centred[:0], centred.square().mean(0).sqrt()


def space_of(
    source: Tensor, labels: Tensor, target: Tensor, n_classes: int, *, is_drawn: bool
) -> FeatureSpace:
    """Do what `FeatureSpace.of` does, for labelled rows that may be drawn from a summary.

    Drawn rows and real ones never mingle well, so the new rows are drawn too for the overlap.
    """
    space = FeatureSpace.of(source, labels, target, n_classes)
    if not is_drawn:
        return space
    record = summarise_features(target[0], RidgeReference(space).logits.argmax(1), n_classes)
    if record is None:
        return space
    alike = DataSummary.read(record).draw(seed=DRAWN_APART)[0]
    overlap = FeatureSpace.of(source, labels, alike[None], n_classes).overlap
    # Few features are summarised nearly whole, but for their shape, by which real rows differ too.
    overlap = overlap / WIDE_OVERLAP if source.shape[2] > DIRECTIONS else overlap**2
    return replace(space, known_overlap=min(overlap, 1))


def summarise_columns(cells: np.ndarray, columns: Sequence[Mapping[str, Any]]) -> list[Record]:
    """Describe each column of some encoded rows, with NaN for gaps, in coarse groups.

    Each has its share of `missing` cells, and the `shares` of its other cells: by category, where
    rare ones share equally, or by the ranges that `column_shares` counts. Those are cut at the
    `quantiles`, which lie at even steps and leave out the ends. Each is a mean of several cells.
    """
    found = []
    for column, values in zip(columns, cells.astype(float).T, strict=True):
        known = np.sort(values[~np.isnan(values)])
        record: Record = {"missing": round(1 - len(known) / len(values), 4)}
        if "categories" in column:
            counts = np.bincount(known.astype(int), minlength=len(column["categories"]))
            is_rare = (counts > 0) & (counts < LEAST_GROUP)
            shares = np.where(is_rare, counts[is_rare].sum() / max(is_rare.sum(), 1), counts)
            shares = shares / max(len(known), 1)
        else:
            ranges = min(MOST_RANGES, len(known) // (2 * LEAST_GROUP))
            cuts = (len(known) * step // ranges for step in range(1, ranges))
            record["quantiles"] = [float(known[at - 3 : at + 3].mean()) for at in cuts]
            shares = column_shares(known, record)
        found.append(record | {"shares": shares.round(4).tolist()})
    return found


def column_shares(cells: np.ndarray, record: Mapping[str, Any]) -> np.ndarray:
    """Count a column's cells, but for gaps, in the groups of its `record`, and return the shares.

    A range of numbers ends at a quantile, and includes it. Equal quantiles make one end.
    """
    known = cells[~np.isnan(cells)]
    if "quantiles" in record:
        ends = np.unique(record["quantiles"])
        places, count = ends.searchsorted(known.astype(float)), len(ends) + 1
    else:
        places, count = known.astype(int), len(record["shares"])
    return np.bincount(places, minlength=count) / max(len(known), 1)


def values_at(levels: np.ndarray, record: Mapping[str, Any]) -> np.ndarray:
    """Return a column's values at these levels, from 0 to 1. Its tails go on as they began."""
    known = np.array(record["quantiles"])
    if not len(known):
        return np.full(len(levels), np.nan)
    steps = levels * (len(known) + 1)
    if len(np.unique(known)) < SMOOTH_FROM:
        return known[(steps.round().astype(int) - 1).clip(0, len(known) - 1)]
    ends = known[0] - 2 * (known[1] - known[0]), known[-1] + 2 * (known[-1] - known[-2])
    return np.interp(steps, np.arange(len(known) + 2), [ends[0], *known, ends[1]])


def summarise_scores(
    scores: Tensor, labels: np.ndarray, metrics: Mapping[str, float], task: str
) -> Record | None:
    """Say how a model, as it is set for the labelled data, does on the held-out `rows`.

    That is its `metrics` and, for classes, its `temperature`, and its mean `confidence` and its
    `accuracy` in some equal groups of rows, from the least sure to the surest.
    """
    if len(labels) < LEAST_GROUP:
        return None
    record: Record = {"rows": len(labels), "metrics": dict(metrics)}
    if task != "classification":
        return record
    record["temperature"] = temperature(scores.clamp_min(1e-30).log(), torch.from_numpy(labels))
    confidence, classes = (x.numpy() for x in scores.max(1))
    count = np.clip(len(labels) // (2 * LEAST_GROUP), 1, CONFIDENCE_RANGES)
    groups = np.array_split(confidence.argsort(kind="stable"), count)
    figures = {"confidence": confidence, "accuracy": classes == labels}
    return record | {
        name: [round(float(x[rows].mean()), 4) for rows in groups] for name, x in figures.items()
    }


def temperature(logits: Tensor, labels: Tensor) -> float:
    """Find the factor that calibrates these logits. A few rows cannot move it far from 1."""
    factors = torch.linspace(-2.5, 1, 36).exp()
    losses = [
        cross_entropy(logits * x, labels, reduction="sum") + 2 * x.log() ** 2 for x in factors
    ]
    return float(factors[torch.stack(losses).argmin()])


def stored_temperature(description: Mapping[str, Any]) -> float:
    """Return the `temperature` of a model's held-out rows, or 1 if it had too few."""
    return (description["summaries"]["source"].get("held_out") or {}).get("temperature", 1.0)


def _means(rows: Tensor, groups: Tensor, count: int) -> Tensor:
    sums = rows.new_zeros(count, rows.shape[1]).index_add_(0, groups, rows)
    return sums / groups.bincount(minlength=count).clamp_min(1)[:, None]


def _rounded(values: Tensor, decimals: int) -> list[Any]:
    return values.double().numpy().round(decimals).tolist()
