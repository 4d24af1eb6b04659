"""Decides which of a table's columns are aligned, and says what else has moved."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from sklearn.linear_model import Ridge
from torch import Tensor
from torch.nn.functional import one_hot

from wilds_icon.config.adapt import ReviewOptions
from wilds_icon.data.batches import TrainingData
from wilds_icon.data.dataset import Dataset
from wilds_icon.data.samples import class_key
from wilds_icon.errors import UserError, listed
from wilds_icon.judging.instruments import Cells, ColumnChanges, compare_columns, only_shares_moved
from wilds_icon.judging.places import PartialAlignment, rows_from_elsewhere
from wilds_icon.method.alignment import LEAST_SAMPLES, MOST_CLASSES, estimate_shares, sampled_rows
from wilds_icon.models.tables import ColumnScaler
from wilds_icon.tasks.classification import Classification

DECISIVE = 2.0  # the log of the odds that given labels must put on another reading
EMBEDDING_WIDTH = 256
TRIED_ALONE = 3  # of the columns that moved furthest


class ColumnReading(NamedTuple):
    """What a run takes a table's shift to be.

    `moves` marks the backbone's features that are aligned. `rival` marks those that would be if
    every column whose cause is unknown were measured differently, and is None if there is no such
    column. `aligned` names the columns, and `unknown` describes those others, furthest first. With
    `only_shares`, other class shares explain all that has moved. With `is_drift`, most columns
    are aligned.
    """

    moves: Tensor
    rival: Tensor | None = None
    aligned: Sequence[str] = ()
    unknown: Sequence[dict[str, Any]] = ()
    only_shares: bool = False
    is_drift: bool = False


def has_own_columns(options: ReviewOptions, data: Dataset) -> bool:
    """Say whether data has columns that mean something, and is not an embedding in a table."""
    columns = data.description.get("columns", ())
    is_embedding = len(columns) >= EMBEDDING_WIDTH and all("categories" not in x for x in columns)
    return bool(columns and (options.align_columns or not is_embedding))


def read_columns(
    options: ReviewOptions, labelled: Dataset, new: Dataset, data: TrainingData, *, by_column: bool
) -> ColumnReading:
    """Compare two tables. Unless the features go `by_column`, all of them are aligned or none."""
    columns = labelled.description["columns"]
    numeric = [place for place, column in enumerate(columns) if "categories" not in column]
    names = [columns[place]["name"] for place in numeric]
    chosen = _named(options.align_columns, names)
    rows = data.training_rows[sampled_rows(data.classes[data.training_rows].numpy())]
    new_rows = sampled_rows(np.zeros(len(new)))
    if data.given is not None:
        new_rows = np.union1d(new_rows, data.given.rows)
    if min(len(rows), len(new_rows)) < LEAST_SAMPLES or not numeric:
        return ColumnReading(torch.tensor(False))

    scaler = ColumnScaler(columns)
    raw = [np.stack([x.contents[i] for i in at]) for x, at in ((labelled, rows), (new, new_rows))]
    old, features = (scaler(torch.from_numpy(cells)) for cells in raw)
    if labelled.is_drawn:  # only its features vary together as the labelled data's did
        old = labelled.features[0, rows]
    elsewhere = rows_from_elsewhere(old, data.classes[rows], features).numpy()
    before = Cells(raw[0][:, numeric], old[:, : len(numeric)].double().numpy())
    after = Cells(
        raw[1][elsewhere][:, numeric], features[elsewhere, : len(numeric)].double().numpy()
    )
    changes = compare_columns(before, after, options.align_gap)
    furthest = np.argsort(-np.abs(after.scaled.mean(0) - before.scaled.mean(0)), kind="stable")

    def mask(of_columns: np.ndarray) -> Tensor:
        return torch.from_numpy(np.pad(of_columns, (0, old.shape[1] - len(numeric))))

    if options.align_columns or not options.align_gap:
        measured = chosen | changes.measured if options.align_columns else ~chosen
        changes = ColumnChanges(measured, changes.unknown & ~measured)
    elif data.given is not None:
        readings = _other_readings(changes, furthest)
        samples = old[None], data.classes[rows], features[None]
        aligned = [PartialAlignment.of(*samples, mask(x))(features[None])[0] for x in readings]
        at = np.searchsorted(new_rows, data.given.rows)
        fits = _fit_of_labels(
            old, data.source.labels[rows], [x[at] for x in aligned], data.given.labels
        )
        changes = _settled(changes, readings, fits)

    measured, unknown = changes
    if not measured.any() and _only_shares(old, data, rows, features):
        return ColumnReading(torch.tensor(False), only_shares=True)
    moves, rival = (
        mask(x) if by_column else torch.tensor(x.any()) for x in (measured, measured | unknown)
    )
    return ColumnReading(
        moves,
        rival if not torch.equal(moves, rival) else None,
        [names[i] for i in furthest if measured[i]],
        [_described(names[i], before.raw[:, i], after.raw[:, i]) for i in furthest if unknown[i]],
        is_drift=bool(measured.mean() > 0.5 if by_column else measured.any()),
    )


def _only_shares(old: Tensor, data: TrainingData, rows: np.ndarray, new: Tensor) -> bool:
    labels = data.classes[rows]
    if not isinstance(data.task, Classification) or data.task.n_classes > MOST_CLASSES:
        return False
    weights = (estimate_shares(old, labels, new, 0) / labels.bincount().clamp_min(1))[labels]
    return only_shares_moved(*(x.double().numpy() for x in (old, new, weights @ old)))


def _named(wanted: Sequence[str], names: list[str]) -> np.ndarray:
    """Mark the columns that `--align` names, or refuse one that is no column of numbers."""
    keys = [name if name in wanted else class_key(name) for name in names]
    wanted_keys = {name: name if name in names else class_key(name) for name in wanted}
    if absent := [name for name, key in wanted_keys.items() if key not in keys]:
        raise UserError(
            f"--align names {listed(absent)}, and the columns of numbers are: {listed(names)}."
        )
    return np.isin(keys, list(wanted_keys.values()))


def _other_readings(changes: ColumnChanges, furthest: np.ndarray) -> list[np.ndarray]:
    """List the sets of columns that may have been measured differently, our own guess first."""
    measured, unknown = changes
    alone = [np.arange(len(measured)) == i for i in furthest if unknown[i]][:TRIED_ALONE]
    return [measured, measured | unknown, np.zeros_like(measured), *(measured | x for x in alone)]


def _fit_of_labels(
    old: Tensor, labels: Tensor, readings: list[Tensor], given: Tensor
) -> np.ndarray:
    """Return the log likelihood of the given labels under each reading of their rows.

    A ridge regression serves every task: of the amounts, or of a 0 or 1 for each class or label.
    """
    if not labels.is_floating_point():
        labels, given = (one_hot(x, int(labels.max()) + 1) for x in (labels, given))
    cells, truth = (x.double().reshape(len(x), -1) for x in (labels, given))
    wanted = cells.where(~cells.isnan(), cells.nanmean(0)).numpy()
    model = Ridge(alpha=0.01 * len(old)).fit(old.double().numpy(), wanted)

    def errors(rows: Tensor, truth: np.ndarray) -> np.ndarray:
        found = model.predict(rows.double().numpy()).reshape(truth.shape)
        return np.nansum(np.square(found.clip(wanted.min(0), wanted.max(0)) - truth), axis=1)

    usual = max(errors(old, wanted).mean(), 0.25 * wanted.var(0).sum())
    return np.array([-errors(rows, truth.numpy()).sum() / (2 * usual) for rows in readings])


def _settled(changes: ColumnChanges, readings: list[np.ndarray], fits: np.ndarray) -> ColumnChanges:
    """Take the reading that the labels clearly prefer. What they cannot tell stays unknown."""
    best = int(fits.argmax()) if fits.max() - fits[0] > DECISIVE else 0
    is_open = fits[best] - fits[1] <= DECISIVE
    return ColumnChanges(readings[best], changes.unknown & ~readings[best] & is_open)


def _described(name: str, old: np.ndarray, new: np.ndarray) -> dict[str, Any]:
    return {"name": name, "labelled": float(np.nanmean(old)), "new": float(np.nanmean(new))}
