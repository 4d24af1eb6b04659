"""Judges without labels whether adapting helped. docs/trust.md says how often it is right."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from torch import Tensor

from wilds_icon.judging.reference import Reading, RidgeReference, neighbours_agree
from wilds_icon.judging.rule import Signs, fitted_rule, forecast_gain
from wilds_icon.method.alignment import LEAST_SAMPLES, MOST_CLASSES
from wilds_icon.method.space import FeatureSpace

Finding = Literal["helped", "hurt", "unclear"]
TOLERATED_LOSS = 0.02
# The rule was fitted on frozen backbones, which cannot be spoilt. A fine-tuned one is doubted more,
# unless its classes follow the neighbourhoods of the baseline's own features so much better.
FINE_TUNED_CAUTION, TIGHTER = 0.5, 0.05
CANNOT_TELL = "Whether adapting helped cannot be told without labels."
TOO_FEW = f"Adapting cannot be judged with under {LEAST_SAMPLES} samples in a data set."
TOO_MANY = f"Adapting cannot be judged with over {MOST_CLASSES:,} classes."


class Verdict(NamedTuple):
    """`changed` is the share of the new data on which the models differ.

    `checks` has each model's scores.
    """

    outcome: Finding
    reason: str
    changed: float
    checks: dict[str, dict[str, float]]


class Comparison:
    """Measures models' classes for the new rows against references.

    `reading` is the account of the shift that the run acts on, and `rivals` those that also stand.
    """

    def __init__(
        self, ridge: RidgeReference, reading: Reading | None = None, rivals: Sequence[Reading] = ()
    ) -> None:
        self.ridge, self.space, self.rivals = ridge, ridge.space, rivals
        prior, overlap = class_shares(ridge.space), ridge.space.overlap
        self.reading = reading or Reading([ridge.logits]).in_its_own_shares(prior, overlap)

    def signs(self, classes: Tensor, baseline: Tensor | None = None) -> Signs:
        """Gather what the rule reads of a model. Its gain is the least under any reading."""
        space, agreement = self.space, self.reading.agreement(classes)
        signs = Signs(
            agreement=agreement,
            usual=float(self.ridge.left_out.softmax(1).amax(1).mean()),
            chance=1 / space.n_classes,
            overlap=space.overlap,
            cohesion=self.ridge.cohesion,
            noise=agreement * (1 - agreement) * (1 / len(classes) + 1 / len(space.labels)),
        )
        if baseline is None:
            return signs
        readings = self.reading, *self.rivals
        gained = min(x.agreement(classes) - x.agreement(baseline) for x in readings)
        return signs._replace(changed=float((classes != baseline).float().mean()), gained=gained)

    def verdict(self, baseline: Tensor, adapted: Tensor, *, is_frozen: bool) -> Verdict:
        """Say whether the adapted model's classes seem better than the baseline's."""
        signs = self.signs(adapted, baseline)
        checks = {
            name: {
                "references": self.reading.agreement(classes),
                "neighbours": max(neighbours_agree(self.space, classes), 0),
            }
            for name, classes in (("source_only", baseline), ("adapted", adapted))
        }
        tighter = checks["adapted"]["neighbours"] - checks["source_only"]["neighbours"]
        caution = 0 if is_frozen or tighter > TIGHTER else FINE_TUNED_CAUTION
        outcome, opening = weigh(signs, fitted_rule(), caution)
        reason = f"{opening} It changed {signs.changed:.1%} of the predictions."
        return Verdict(outcome, reason, signs.changed, checks)


def class_shares(space: FeatureSpace) -> Tensor:
    """Return the labelled data's class shares, of which none is 0."""
    return (space.counts + 0.5) / (space.counts + 0.5).sum()


def weigh(signs: Signs, rule: Mapping[str, Any], caution: float = 0) -> tuple[Finding, str]:
    """Turn the rule's forecast of the gain into a finding. `caution` is in units of its doubt."""
    gain, doubt = forecast_gain(signs, rule)
    if gain > rule["helped_from"] * math.sqrt(doubt**2 + signs.noise):
        return "helped", "Adapting seems to have helped."
    if gain - caution * doubt < -TOLERATED_LOSS:
        return "hurt", "Adapting may well have hurt."
    if signs.changed <= TOLERATED_LOSS:
        return "unclear", "Adapting changed too little to matter."
    return "unclear", CANNOT_TELL


def unjudged(n_classes: int, changed: float) -> Verdict:
    """Return the verdict for data that is too small, or has too many classes, for references."""
    return Verdict("unclear", TOO_MANY if n_classes > MOST_CLASSES else TOO_FEW, changed, {})


def can_judge(n_labelled: int, n_new: int, n_classes: int) -> bool:
    return min(n_labelled, n_new) >= LEAST_SAMPLES and n_classes <= MOST_CLASSES
