"""Makes up rows from a model's summary, which stand in for its labelled data."""

from typing import Any

import numpy as np
import torch
from scipy.stats import rankdata
from torch import Tensor

from wilds_icon.adapting.result import head_of
from wilds_icon.data.dataset import Dataset
from wilds_icon.judging.data_summary import DataSummary, values_at
from wilds_icon.judging.instruments import MOVED
from wilds_icon.models.model import Model


def stand_ins(model: Model, new: Dataset, seed: int) -> Dataset:
    """Draw the labelled data's features and, for a table, its cells, in the form of `new`."""
    summary = DataSummary.of(model.description)
    assert summary is not None
    features, labels = _drawn_rows(model, summary, seed)
    contents = list(features)
    if summary.columns is not None:
        contents = list(_cells(features, summary, new.description["columns"], seed))
    return _dataset(new, contents, features, labels.numpy())


def no_stand_ins(new: Dataset) -> Dataset:
    """Return the labelled data of a model that has no summary: no rows."""
    return _dataset(new, [], new.features[0, :0], np.zeros(0, int))


def _dataset(new: Dataset, contents: list[Any], features: Tensor, labels: np.ndarray) -> Dataset:
    rows, views = np.arange(len(labels)), features.expand(len(new.features), -1, -1)
    about = new.modality, new.task, new.classes, new.description
    return Dataset(
        *about, [*range(len(rows))], rows, contents, [], labels, features=views, is_drawn=True
    )


def settled_columns(taught: Model, labelled: Dataset, new: Dataset) -> tuple[str, ...]:
    """Name a table's columns that were aligned where labels were given, and still lie as there."""
    columns = (x for x in new.description.get("columns", ()) if "categories" not in x)
    old, mean = labelled.features[0].mean(0), new.features[0].mean(0)
    is_settled = (taught.as_in_the_old_place(mean) - old).abs() < (mean - old).abs() / 2
    is_settled &= (mean - old).abs() > MOVED * labelled.features[0].std(0)
    return tuple(x["name"] for x, settled in zip(columns, is_settled, strict=False) if settled)


def _drawn_rows(model: Model, summary: DataSummary, seed: int) -> tuple[Tensor, Tensor]:
    """Draw rows of every class. Among classes that are pooled, the model says which is which."""
    features, labels = summary._replace(shares=summary.shares.clamp_min(1e-9)).draw(seed=seed)
    logits = head_of(model, features).outputs
    for group in (summary.groups.bincount() > 1).nonzero()[:, 0]:
        rows = (summary.groups[labels] == group).nonzero()[:, 0]
        members = labels[rows].unique(return_counts=True)
        likeliest = logits[rows][:, members[0]].log_softmax(1)
        for column, (label, count) in enumerate(zip(*members, strict=True)):
            taken = likeliest[:, column].topk(int(count)).indices
            labels[rows[taken]], likeliest[taken] = label, -torch.inf
    return features, labels


def _cells(
    features: Tensor, summary: DataSummary, columns: list[dict[str, Any]], seed: int
) -> np.ndarray:
    """Give each column the values that the summary has for it, in the order of its feature."""
    rng, ranks = np.random.default_rng(seed), iter(features.T.numpy())
    cells = np.full((len(features), len(columns)), np.nan)
    for values, column, record in zip(cells.T, columns, summary.columns or (), strict=True):
        if "categories" not in column:
            values[:] = values_at((rankdata(next(ranks), "ordinal") - 0.5) / len(values), record)
        elif (shares := np.array(record["shares"])).any():
            values[:] = rng.choice(len(shares), len(values), p=shares / shares.sum())
        values[rng.random(len(values)) < record["missing"]] = np.nan
    return cells
