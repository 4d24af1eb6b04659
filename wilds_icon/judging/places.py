"""Tells from a backbone's features which place a row comes from: the old, the new, or neither.

Features are (rows, width). What is fitted is returned as JSON, for a model's description.
"""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from torch import Tensor

from wilds_icon.method.alignment import FLOOR, LEAST_SAMPLES, Alignment, align

Record = Mapping[str, Any]
FITTED_ROWS, FOLDS, RIDGE = 1500, 3, 0.1
# The new data mixes two places if each has this share of it, one lies so many of the labelled
# data's spreads beyond every class, and a linear score with this AUC cannot tell the other apart.
LEAST_SHARE, EDGE, WELL_BEYOND, ALIKE_AUC = 0.05, 3.0, 1.0, 0.8
STRAY_SHARE, LEAST_FEATURES, MANY = 0.003, 3, 0.25
# A row that could be from either place is taken for new data, which the model was adapted for.
# The gate is then made steeper, since even a little of a sure and wrong answer spoils a mix.
ODDS_OF_NEW, STEEPNESS = 4, 3
ROUTED_ROWS, LEAST_ROUTED, NEVER = 3000, 200, -1e9  # in all, and of each place; a logit
USUAL_SHARE, LEAST_ROWS = 0.95, 4


def fit_gate(old: Tensor, new: Tensor) -> dict[str, Any]:
    """Fit the logistic regression that `chance_of_new` applies.

    It also reads each feature's distance from its mean, and so notices a change of spread.
    """
    old, new = _some(old), _some(new)
    both = torch.cat([old, new])
    centre, spread = old.mean(0), (both.var(0) + FLOOR).sqrt()
    scaled = (both - centre) / spread
    terms = torch.cat([scaled, scaled.abs()], dim=1)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        fitted = LogisticRegression(C=3, class_weight="balanced", tol=1e-5).fit(
            (terms - terms.mean(0)).numpy(), np.arange(len(both)) >= len(old)
        )
    weights = torch.from_numpy(fitted.coef_[0]).float()
    bias = fitted.intercept_[0] - terms.mean(0) @ weights + np.log(ODDS_OF_NEW)
    return {
        "centre": centre.tolist(),
        "weights": (STEEPNESS * weights.view(2, -1) / spread).tolist(),
        "bias": STEEPNESS * float(bias),
    }


def fit_router(places: Sequence[Tensor]) -> dict[str, Any] | None:
    """Fit what `chances_of_places` applies: a gate among several places, of which the last is new.

    A place that has no rows gets no chance. With only the last left, there is nothing to fit.
    """
    samples = [_some(rows)[: max(ROUTED_ROWS // len(places), LEAST_ROUTED)] for rows in places]
    numbers = np.repeat(range(len(places)), [*map(len, samples)])
    if len(live := np.unique(numbers)) < 2:
        return None
    both = torch.cat(samples)
    centre, spread = both[numbers == live[0]].mean(0), (both.var(0) + FLOOR).sqrt()
    scaled = (both - centre) / spread
    terms = torch.cat([scaled, scaled.abs()], dim=1)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        fitted = LogisticRegression(C=3, class_weight="balanced").fit(
            (terms - terms.mean(0)).numpy(), numbers
        )
    weights, bias = np.zeros((len(places), terms.shape[1])), np.full(len(places), NEVER)
    bias[live], found = 0, live[-len(fitted.coef_) :]  # of two, only the second has weights
    weights[found], bias[found] = fitted.coef_, fitted.intercept_
    bias -= weights @ terms.mean(0).numpy()
    bias[-1] += np.log(ODDS_OF_NEW)
    return {
        "centre": centre.tolist(),
        "weights": (STEEPNESS * weights / spread.repeat(2).numpy()).tolist(),
        "bias": (STEEPNESS * bias).tolist(),
    }


def rows_from_elsewhere(old: Tensor, labels: Tensor, new: Tensor) -> Tensor:
    """Mark the rows of the new data that are from another place than the labelled data.

    That is all of them, unless they fall into two groups: one like the labelled data, and one far
    beyond each of its classes. A group that the labelled data also has, or that differs in only a
    few features, is taken for other people and not for another machine.
    """
    every = torch.ones(len(new), dtype=torch.bool)
    if min(len(old), len(new)) < LEAST_SAMPLES:
        return every
    old_scores, scores = _held_out_scores(old, new)
    means = torch.stack([old_scores[labels == x].mean() for x in labels.unique()])
    spread = old_scores.std()
    edge = means.max() + EDGE * spread
    far = scores > edge
    least = LEAST_SHARE * len(new)
    if far.sum() < max(least, LEAST_SAMPLES) or (~far).sum() < max(least, 3 * FOLDS):
        return every
    if scores[far].median() < edge + WELL_BEYOND * spread:
        return every
    if scores[~far].mean() > old_scores.mean() + spread:
        return every
    is_known = (old_scores > scores[far].quantile(0.1)).float().mean() > STRAY_SHARE
    gaps = ((new[far].mean(0) - old.mean(0)) / (old.var(0) + FLOOR).sqrt()).abs()
    if is_known or (gaps > 1).sum() < LEAST_FEATURES or (gaps > 0.5).float().mean() < MANY:
        return every
    again = _held_out_scores(old, new[~far])
    is_new = np.arange(sum(map(len, again))) >= len(old)
    return far if roc_auc_score(is_new, torch.cat(again).numpy()) < ALIKE_AUC else every


def can_tell_apart(old: Tensor, new: Tensor) -> bool:
    """Say whether a linear score tells the new rows from the old better than chance allows."""
    scores = torch.cat(_held_out_scores(old, new)).numpy()
    by_chance = np.sqrt((1 / len(old) + 1 / len(new)) / 12)
    return bool(roc_auc_score(np.arange(len(scores)) >= len(old), scores) > 0.5 + 4 * by_chance)


class PartialAlignment(NamedTuple):
    """An alignment, and the rows of the new data that it is for."""

    alignment: Alignment
    moved: Tensor

    def __call__(self, features: Tensor) -> Tensor:
        return self.alignment(features).where(self.moved[:, None], features)

    @classmethod
    def of(
        cls, source: Tensor, labels: Tensor, target: Tensor, moves: Tensor | None = None
    ) -> "PartialAlignment":
        """Align only the rows that are from elsewhere. Features are (views, rows, width)."""
        moved = rows_from_elsewhere(source[0], labels, target[0])
        return cls(align(source, labels, target[:, moved], moves=moves), moved)


def outline(features: Tensor) -> dict[str, Any] | None:
    """Describe where a place's rows lie: their mean and spread, and how far most are from it."""
    if len(features) < LEAST_ROWS:
        return None
    features = _some(features)
    first, second = features[::2], features[1::2]
    held_out = [_distance(first, *_moments(second)), _distance(second, *_moments(first))]
    mean, spread = _moments(features)
    reach = float(torch.cat(held_out).quantile(USUAL_SHARE))
    return {"mean": mean.tolist(), "spread": spread.tolist(), "reach": reach}


def is_outside(features: Tensor, outlines: Sequence[Record]) -> Tensor:
    """Mark the rows that are further from each of these places than nearly all of its own."""
    beyond = [
        _distance(features, *(features.new_tensor(it[key]) for key in ("mean", "spread")))
        > it["reach"]
        for it in outlines
    ]
    return torch.stack(beyond).all(0)


def _moments(features: Tensor) -> tuple[Tensor, Tensor]:
    """A feature that hardly varies is given some of the others' spread."""
    variance = features.var(0)
    return features.mean(0), (variance + 0.05 * variance.mean() + 1e-12).sqrt()


def _distance(features: Tensor, mean: Tensor, spread: Tensor) -> Tensor:
    return ((features - mean) / spread).square().mean(1)


def _some(features: Tensor) -> Tensor:
    order = torch.randperm(len(features), generator=torch.Generator().manual_seed(0))
    return features[order[:FITTED_ROWS]]


def _held_out_scores(old: Tensor, new: Tensor) -> tuple[Tensor, Tensor]:
    """Score each row by a linear discriminant between the places that was fitted without it."""
    scores = old.new_empty(len(old)), new.new_empty(len(new))
    folds = [torch.arange(len(x)) % FOLDS for x in (old, new)]
    for fold in range(FOLDS):
        first, second = (_some(x[at != fold]) for x, at in zip((old, new), folds, strict=True))
        spread = (torch.cat([first, second]).var(0) + FLOOR).sqrt()
        gap = (second.mean(0) - first.mean(0)) / spread
        weights = _whitened(gap, (first - first.mean(0)) / spread) / spread
        for found, features, at in zip(scores, (old, new), folds, strict=True):
            found[at == fold] = (features[at == fold] - first.mean(0)) @ weights
    return scores


def _whitened(gap: Tensor, centred: Tensor) -> Tensor:
    """Divide a direction by the covariance of these rows, which is shrunk towards a sphere."""
    gap, rows = gap.double(), centred.double() / len(centred) ** 0.5
    ridge = RIDGE * torch.eye(min(rows.shape))
    if rows.shape[1] <= len(rows):
        return torch.linalg.solve(rows.T @ rows + ridge, gap).float()
    # The same, through the smaller matrix.
    return ((gap - rows.T @ torch.linalg.solve(rows @ rows.T + ridge, rows @ gap)) / RIDGE).float()
