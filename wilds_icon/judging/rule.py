"""The one fitted rule: from signs that need no labels to an accuracy, a gain, and their doubt.

Each is a linear function of a few terms. `benchmarks/fit_rule.py` fits the weights in rule.json on
many shifts, and docs/trust.md says how they hold on others.
"""

import json
import math
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

RULE_FILE = Path(__file__).with_name("rule.json")


class Signs(NamedTuple):
    """What can be seen of one model on the new data, without labels.

    `agreement` is its accuracy by the references, and `usual` theirs on the labelled data.
    `overlap` says how the two data sets mingle, and `cohesion` how the references' classes follow
    the new data's neighbourhoods. `changed` is the share of the baseline's predictions that it
    changes, and `gained` what that adds to `agreement`. `noise` is the variance of sampling.
    """

    agreement: float
    usual: float
    chance: float
    overlap: float
    cohesion: float
    noise: float
    changed: float = 0.0
    gained: float = 0.0

    @property
    def terms(self) -> dict[str, list[float]]:
        """The terms of each part of the rule."""
        far, fall = 1 - self.overlap, max(self.usual - self.agreement, 0)
        above_chance = max(self.agreement - self.chance, 0)
        scatter = (1 - max(self.cohesion, 0)) ** 2
        return {
            "accuracy": [far * above_chance],
            "accuracy_doubt": [1, far**3 * above_chance, far * fall, far * scatter * above_chance],
            "gain": [self.gained, self.changed * max(self.cohesion, 0)],
            "gain_doubt": [1, self.changed],
        }


class Forecast(NamedTuple):
    """A figure, and the scale of its error."""

    value: float
    doubt: float


@cache
def fitted_rule() -> dict[str, Any]:
    return json.loads(RULE_FILE.read_text(encoding="utf-8"))


def forecast_accuracy(signs: Signs, rule: Mapping[str, Sequence[float]]) -> Forecast:
    """Forecast a model's accuracy on the new data."""
    correction, doubt = (np.dot(signs.terms[x], rule[x]) for x in ("accuracy", "accuracy_doubt"))
    return Forecast(float(signs.agreement + correction), math.sqrt(signs.noise + doubt**2))


def forecast_gain(signs: Signs, rule: Mapping[str, Sequence[float]]) -> Forecast:
    """Forecast what a model gains on the baseline."""
    return Forecast(*(float(np.dot(signs.terms[x], rule[x])) for x in ("gain", "gain_doubt")))
