"""What a model's summary of its data holds, and what it must never hold."""

import json

import numpy as np
import pandas as pd
import pytest
import torch

from wilds_icon.estimators import ICONClassifier, ICONRegressor
from wilds_icon.judging.data_summary import (
    LEAST_GROUP,
    DataSummary,
    column_shares,
    summarise_columns,
    summarise_features,
)


def rows_of(sizes, width, seed=0):
    torch.manual_seed(seed)
    classes = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    mixed = torch.randn(len(classes), width) @ torch.randn(width, width) / width**0.5
    return 5 + mixed + torch.randn(len(sizes), width)[classes], classes


def summary_of(features, classes):
    record = summarise_features(features, classes, int(classes.max()) + 1)
    return DataSummary.read(json.loads(json.dumps(record, allow_nan=False)))


def test_drawn_rows_have_the_shares_the_means_and_the_covariance():
    features, classes = rows_of([300, 100, 200], 12)
    drawn, labels = summary_of(features, classes).draw()
    assert labels.bincount().tolist() == [300, 100, 200]
    for each in range(3):
        assert (
            drawn[labels == each].mean(0) - features[classes == each].mean(0)
        ).abs().max() < 0.02
    assert (drawn.T.cov() - features.T.cov()).abs().max() < 0.05


@pytest.mark.parametrize("seed", range(20))
def test_no_mean_is_of_fewer_rows_than_a_group_needs(seed):
    sizes = np.random.default_rng(seed).choice([1, 1, 2, 4, 5, 9, 40], 5).tolist()
    features, classes = rows_of(sizes, 40, seed)
    summary = summary_of(features, classes)
    assert summary.groups[classes].bincount().min() >= LEAST_GROUP
    assert torch.cdist(summary.class_means, features).min() > 2
    assert summary.shares.sum() == pytest.approx(1, abs=1e-4)


def test_copies_of_one_row_are_no_group():
    features, classes = rows_of([50, 50, 50], 8)
    features[classes == 2] = features[-1].clone()
    assert torch.cdist(summary_of(features, classes).class_means, features[-1:]).min() > 0.5
    assert summarise_features(features[-50:], classes[-50:], 3) is None


@pytest.mark.parametrize("how", ["rare category", "outlier", "lone disagreement"])
def test_the_covariance_does_not_give_away_a_row_that_stands_alone(how):
    def covariance(secret):
        features, classes = rows_of([200, 200], 10)
        features[:, 0] = features[:, 1] if how == "lone disagreement" else features[:, 0]
        features[:, 0] *= how != "rare category"
        features[7, 0] += 100 if how == "outlier" else 1
        features[7, 5] = secret
        summary = summary_of(features, classes)
        axes = summary.axes * summary.spread
        return (axes[:, 0] - axes[:, 1] * (how == "lone disagreement")) @ axes[:, 5]

    # In a plain covariance, 400 times this difference would be that of the secrets, or more.
    assert abs(covariance(10) - covariance(0)) * 400 < (100 if how == "outlier" else 2)


def test_a_column_is_described_by_groups_and_never_by_a_cell():
    rng = np.random.default_rng(0)
    cells = np.c_[rng.lognormal(size=200), np.r_[0, 0, 0, 1, np.full(196, 2)]]
    cells[:20, 0] = np.nan
    numbers, kinds = summarise_columns(cells, [{}, {"categories": ["a", "b", "c", "d"]}])
    assert numbers["missing"] == 0.1
    assert not np.isin(numbers["quantiles"], cells).any()
    assert min(numbers["shares"]) * 180 >= LEAST_GROUP
    assert column_shares(cells[:, 0], numbers) == pytest.approx(numbers["shares"], abs=1e-4)
    assert kinds["shares"] == [0.01, 0.01, 0.98, 0]
    cells[np.nanargmax(cells[:, 0]), 0] = 1e9
    assert summarise_columns(cells[:, :1], [{}]) == [numbers]


@pytest.mark.parametrize("kind", [ICONClassifier, ICONRegressor])
def test_a_fitted_model_carries_a_summary_of_each_place(kind):
    features, classes = rows_of([150, 50], 4)
    table = pd.DataFrame(features.numpy(), columns=list("abcd"))
    model = kind(n_epochs=1, settings={"fall_back": False})
    about = model.fit(table, classes.numpy(), X_target=table[:120] * 3).model_.description
    old, new = (DataSummary.of(about, place) for place in ("source", "target"))
    assert (old.rows, new.rows, old.held_out["rows"], len(new.columns)) == (200, 120, 20, 4)
    assert old.shares.tolist() == [0.75, 0.25]
