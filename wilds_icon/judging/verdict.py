"""Judges without T's labels whether adapting helped. docs/trust.md says how often it is right."""

from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from wilds_icon.judging.estimate import Estimate, ReferenceClassifier
from wilds_icon.method.alignment import FLOOR, LEAST_SAMPLES, align, estimate_shares

NEAREST, RIDGE = 5, 0.1
Finding = Literal["helped", "hurt", "unclear"]
DISAGREE = "Adapting cannot be judged, as the checks are close or disagree."


class StartingFeatures(NamedTuple):
    """The features of S and of T's `rows`, from the backbone that adapting started with."""

    source: Tensor
    labels: Tensor
    target: Tensor
    rows: np.ndarray


class Verdict(NamedTuple):
    """`changed` is the share of T on which the models differ. `checks` has each model's scores."""

    outcome: Finding
    reason: str
    changed: float
    checks: dict[str, dict[str, float]]


class Checks:
    """Three scores from 0 to 1 for a model's classes of T. Higher is more plausible."""

    def __init__(self, start: StartingFeatures) -> None:
        source, self._labels, target, self._rows = start
        self._shares = estimate_shares(source, self._labels, target)
        directions = functional.normalize(target - target.mean(0), dim=1)
        self._nearest = (directions @ directions.T).fill_diagonal_(-torch.inf).topk(NEAREST).indices
        moved = align(source[None], self._labels, target[None])(target[None])[0]
        self._source, self._target = (
            (features - moved.mean(0)) / (moved.std(0) + FLOOR) for features in (source, moved)
        )

    def __call__(self, predictions: Tensor) -> dict[str, float]:
        classes = predictions[self._rows].long()
        shares = classes.bincount(minlength=len(self._shares)) / len(classes)
        return {
            "reverse": self._reverse(classes, shares),
            "shares": float(torch.minimum(shares[: len(self._shares)], self._shares).sum()),
            "neighbours": float((classes[self._nearest] == classes[:, None]).float().mean()),
        }

    def _reverse(self, classes: Tensor, shares: Tensor) -> float:
        """The accuracy on S, in T's estimated shares, of a ridge classifier that learns from T."""
        target, labels = self._target, self._labels
        wanted = functional.one_hot(classes, len(shares)) - shares
        ridge = RIDGE * len(target) * torch.eye(min(target.shape))
        if target.shape[1] <= len(target):
            weights = torch.linalg.solve(target.T @ target + ridge, target.T @ wanted)
        else:  # the same, through the smaller matrix
            weights = target.T @ torch.linalg.solve(target @ target.T + ridge, wanted)
        right = (self._source @ weights + shares).argmax(1) == labels
        return float((self._shares / labels.bincount())[labels][right].sum())


def judge(
    plain: Tensor,
    adapted: Tensor,
    start: StartingFeatures,
    reference: ReferenceClassifier | None = None,
) -> Verdict:
    """Compare the classes that the model of S alone and the adapted one give to T."""
    changed = float((plain != adapted).float().mean())
    if min(len(start.source), len(start.target)) < LEAST_SAMPLES:
        reason = f"Adapting cannot be judged with fewer than {LEAST_SAMPLES} samples in a domain."
        return Verdict("unclear", reason, changed, {})
    score = Checks(start)
    before, after = score(plain), score(adapted)
    points = {name: 100 * (after[name] - before[name]) for name in before}
    outcome, opening = weigh(100 * changed, **points)
    if reference is not None:
        estimates = [reference.estimate(classes[start.rows].long()) for classes in (plain, adapted)]
        outcome, opening = withdraw_if_contradicted(outcome, opening, changed, points, *estimates)
    reason = (
        f"{opening} It changed {changed:.1%} of T's predictions. In points, reverse validation "
        f"moved by {points['reverse']:+.1f}, the fit of the class shares by "
        f"{points['shares']:+.1f}, and the agreement of neighbours by {points['neighbours']:+.1f}."
    )
    return Verdict(outcome, reason, changed, {"source_only": before, "adapted": after})


def weigh(changed: float, reverse: float, shares: float, neighbours: float) -> tuple[Finding, str]:
    """Decide from the changes, in points. The cuts were set on the panel's tuning shifts."""
    if changed <= 5:
        return "unclear", "Adapting changed too little to be judged, or to matter much."
    all_against = reverse < -2 and shares < 0 and neighbours < 1
    if all_against or reverse < -10 or max(shares, neighbours) < -10:
        return "hurt", "Adapting seems to have hurt."
    if reverse + shares + neighbours > 5:
        return "helped", "Adapting seems to have helped."
    return "unclear", DISAGREE


def withdraw_if_contradicted(
    outcome: Finding,
    opening: str,
    changed: float,
    points: dict[str, float],
    before: Estimate,
    after: Estimate,
) -> tuple[Finding, str]:
    """Withdraw a finding that the estimates, or the agreement of neighbours, speak against."""
    gain = 100 * (after.accuracy - before.accuracy)
    if outcome == "hurt" and (points["neighbours"] > 10 or gain > 2):
        return "unclear", DISAGREE
    if outcome == "helped" and (after.near_chance or (changed > 0.5 and after.accuracy < 0.6)):
        return "unclear", "Adapting cannot be judged, as the model may be near chance either way."
    if outcome == "helped" and (points["neighbours"] < 0 or gain < -2):
        return "unclear", DISAGREE
    return outcome, opening
