"""Fits a table's logistic regression and boosted trees, and weighs them against its network."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from scipy.special import log_softmax
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression
from threadpoolctl import threadpool_limits
from torch import Tensor

from wilds_icon.data.sampling import hold_out
from wilds_icon.method.alignment import sampled_rows
from wilds_icon.models.stack import DEPTH, Stack
from wilds_icon.models.tables import Column, columns_of_features

STRENGTHS = (0.003, 0.03, 0.3, 3.0, 30.0)  # scikit-learn's C, from the strongest penalty on
SHARES = np.linspace(0, 1, 5)
# Rows that choose the settings, as several draws of a share of the data if one has too few.
CHECKED_ROWS, CHECKED_SHARE, MOST_DRAWS = 600, 0.2, 4
# Boosting's work is about its rows, plus a tree's fixed cost in rows, times features times trees.
WORK, ROWS_A_TREE, LEAST_ROUNDS, MOST_ROUNDS = 2.5e8, 5000, 10, 300
LEAST_ROWS = 100  # for trees
TRIED_CELLS = 2_000_000  # of a larger table, trees are first tried on a few thousand rows
# The trees or the network must lower the summed log loss by so much, for a share of 1.
PRICE = 2.0


def fit_stack(
    features: Tensor,
    labels: Tensor,
    groups: np.ndarray | None,
    columns: Sequence[Column],
    seed: int,
) -> Stack:
    """Fit both models, with settings and a mix that have the least log loss on rows left out."""
    x, y = features.numpy(), labels.numpy()
    splits = list(_splits(y, groups, seed))
    checked = np.concatenate([y[:0], *(y[rows] for _, rows in splits)])
    # One thread is quicker on a small table, and gives the same model on any machine.
    # The warnings are of slow convergence, and of many small classes.
    with (
        threadpool_limits(1),
        warnings.catch_warnings(action="ignore", category=UserWarning),
    ):
        regression, linear = _regression(x, y, splits, checked)
        trees, share = _trees(x, y, splits, linear, checked, seed)
    weight, bias = (_for_each_class(part) for part in (regression.coef_, regression.intercept_))
    importance = (1 - share) * _shares(np.square(weight - weight.mean(0)).sum(0) * x.var(0))
    if trees is not None:
        nodes = np.concatenate(_node_tables(trees))
        splitting = nodes[nodes["is_leaf"] == 0]
        gains = np.bincount(splitting["feature_idx"], splitting["gain"], x.shape[1])
        importance += share * _shares(gains)
    arrays = {"weight": weight, "bias": bias, "tree_share": np.array(share)}
    arrays |= _by_column(importance, x, columns)
    return Stack(_tensors(arrays) | tree_tensors(trees, len(weight)))


def best_share(first: np.ndarray, second: np.ndarray, labels: np.ndarray) -> float:
    """Return the share of the second logits, in the mix that fits these labels best."""
    losses = [_loss(first + x * (second - first), labels) + PRICE * x for x in SHARES]
    return float(SHARES[np.argmin(losses)])


Splits = list[tuple[np.ndarray, np.ndarray]]


def _splits(
    labels: np.ndarray, groups: np.ndarray | None, seed: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield rows to fit and rows to check. Every class is among the first."""
    draws = min(-(-CHECKED_ROWS // max(int(CHECKED_SHARE * len(labels)), 1)), MOST_DRAWS)
    for draw in range(draws):
        rows = hold_out(labels, CHECKED_SHARE, seed + draw, stratify=True, groups=groups)
        if len(rows):
            yield np.delete(np.arange(len(labels)), rows), rows


def _regression(
    x: np.ndarray, y: np.ndarray, splits: Splits, checked: np.ndarray
) -> tuple[LogisticRegression, np.ndarray]:
    """Weaken the penalty while that helps. Return the model, and its logits for checked rows."""
    models = [LogisticRegression(warm_start=True, tol=1e-3) for _ in splits]
    strength, best, least = 1.0, np.zeros((0, y.max() + 1)), np.inf
    for each in STRENGTHS if splits else ():
        logits = np.concatenate([
            _logits(model.set_params(C=each).fit(x[fitted], y[fitted]), x[rows])
            for model, (fitted, rows) in zip(models, splits, strict=True)
        ])  # fmt: skip
        if (loss := _loss(logits, checked)) > least:
            break
        strength, best, least = each, logits, loss
    return LogisticRegression(C=strength, max_iter=200).fit(x, y), best


def _trees(
    x: np.ndarray, y: np.ndarray, splits: Splits, linear: np.ndarray, checked: np.ndarray, seed: int
) -> tuple[Any, float]:
    """Return boosted trees and their share beside the regression, or None and 0.

    A large table gets fewer rounds, at a higher rate. One that is too large gets none.
    """
    trees_a_round = 1 if y.max() == 1 else y.max() + 1
    work = (len(x) + ROWS_A_TREE) * x.shape[1] * trees_a_round * max(len(splits), 1)
    rounds = min(int(WORK / work), MOST_ROUNDS)
    if len(x) < LEAST_ROWS or rounds < LEAST_ROUNDS or not splits:
        return None, 0.0
    if _loss(linear, checked) < PRICE * SHARES[1]:  # even perfect trees would not earn a share
        return None, 0.0
    settings = {
        "learning_rate": float(np.clip(10 / rounds, 0.1, 0.4)),
        "max_depth": DEPTH,
        "l2_regularization": 1.0,
        "max_features": 0.5,
        "random_state": seed,
    }
    if x.size > TRIED_CELLS:
        splits = [(fitted[sampled_rows(y[fitted])], rows) for fitted, rows in splits]
    models = [
        HistGradientBoostingClassifier(max_iter=rounds, early_stopping=True, **settings).fit(
            x[fitted], y[fitted], X_val=x[rows], y_val=y[rows]
        )
        for fitted, rows in splits
    ]
    logits = [_logits(model, x[rows]) for model, (_, rows) in zip(models, splits, strict=True)]
    if not (share := best_share(linear, np.concatenate(logits), checked)):
        return None, 0.0
    rounds = round(np.mean([model.n_iter_ for model in models]))
    trees = HistGradientBoostingClassifier(max_iter=rounds, early_stopping=False, **settings)
    return trees.fit(x, y), share


def _node_tables(trees: Any) -> list[np.ndarray]:
    """scikit-learn has no public way to its trees. A test compares our logits with its own."""
    return [tree.nodes for each_round in trees._predictors for tree in each_round]


def tree_tensors(trees: Any, n_classes: int) -> dict[str, Tensor]:
    """Return the part of a `Stack` that holds these boosted trees. They may be None."""
    if trees is None:
        places = dict.fromkeys(("roots", "feature", "left", "right"), np.zeros(0, int))
        numbers = dict.fromkeys(("tree_bias", "classes", "threshold", "value"), np.zeros(0))
        return _tensors(places | numbers)
    tables = _node_tables(trees)
    nodes, sizes = np.concatenate(tables), np.array([*map(len, tables)])
    roots, is_leaf = sizes.cumsum() - sizes, nodes["is_leaf"].astype(bool)
    left, right = (
        np.where(is_leaf, np.arange(len(nodes)), nodes[side] + roots.repeat(sizes))
        for side in ("left", "right")
    )
    own_class = np.eye(n_classes)[n_classes - trees.n_trees_per_iteration_ :]
    arrays = {
        "tree_bias": _for_each_class(trees._baseline_prediction[0]),
        "classes": np.tile(own_class, (trees.n_iter_, 1)),
        "roots": roots,
        "feature": nodes["feature_idx"],
        "threshold": nodes["num_threshold"],
        "left": left,
        "right": right,
        "value": nodes["value"],
    }
    return _tensors(arrays)


def _by_column(
    importance: np.ndarray, x: np.ndarray, columns: Sequence[Column]
) -> dict[str, np.ndarray]:
    """Give each feature its whole column's importance, or 0 if that column was ever empty."""
    column_of = np.array(columns_of_features(columns), int)
    filled = np.bincount(column_of, np.count_nonzero(x, axis=0))
    by_column = np.bincount(column_of, importance) * (filled == len(x))
    return {"importance": by_column[column_of], "total_importance": np.array(by_column.sum())}


def _for_each_class(values: np.ndarray) -> np.ndarray:
    """For two classes scikit-learn has one logit, the second's. The first's is 0."""
    return np.concatenate([0 * values, values]) if len(values) == 1 else values


def _logits(model: Any, x: np.ndarray) -> np.ndarray:
    return _for_each_class(np.atleast_2d(model.decision_function(x).T)).T


def _loss(logits: np.ndarray, labels: np.ndarray) -> float:
    return float(-log_softmax(logits, axis=1)[np.arange(len(labels)), labels].sum())


def _shares(values: np.ndarray) -> np.ndarray:
    return values / max(values.sum(), 1e-12)


def _tensors(arrays: Mapping[str, np.ndarray]) -> dict[str, Tensor]:
    return {
        name: torch.tensor(x.astype(np.float32 if x.dtype.kind == "f" else np.int64))
        for name, x in arrays.items()
    }
