"""Classifiers that learn from the labelled data alone, and what they make of a model's answers.

A model that trained on its own predictions cannot check them. These owe nothing to adapting.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from scipy.stats import chi2_contingency
from torch import Tensor
from torch.nn import functional

from wilds_icon.method.names import fitted_factor
from wilds_icon.method.space import FeatureSpace

RIDGE, SMOOTHING = 0.1, 0.01
SHARE_STEPS, SHARE_PULL = 100, 0.02
BY_CHANCE = 0.01  # the level at which a difference in shares is real
# Other class shares leave a reference about as sure as usual, and spread its logits no further.
LESS_SURE, WIDER = 0.05, 1.25


class RidgeReference:
    """A ridge classifier. Its probabilities are calibrated on rows that a fit has left out.

    `logits` are for the new rows, and `left_out` for the labelled ones.
    """

    def __init__(self, space: FeatureSpace) -> None:
        source, target = (
            functional.pad(x - space.source.mean(0), (0, 1), value=1).double()
            for x in (space.source, space.target)
        )
        gram = source.T @ source
        ridge = RIDGE * gram.diagonal()[:-1].mean() + 1e-9
        inverse = torch.linalg.inv(gram + ridge * torch.eye(len(gram)))
        wanted = functional.one_hot(space.labels, space.n_classes).double()
        weights, leverage = inverse @ source.T @ wanted, ((source @ inverse) * source).sum(1)
        left_out = (source @ weights - leverage[:, None] * wanted) / (1 - leverage[:, None])
        factor = fitted_factor(left_out, space.labels)
        self.left_out, self.logits = (
            (left_out * factor).float(),
            (target @ weights * factor).float(),
        )
        self.space = space

    @property
    def shares_differ(self) -> bool:
        """Whether it puts the new rows in the classes in other shares than the labelled ones."""
        count = self.space.n_classes
        table = np.stack(
            [x.argmax(1).bincount(minlength=count) for x in (self.left_out, self.logits)]
        )
        return bool(chi2_contingency(table[:, table.any(0)]).pvalue < BY_CHANCE)

    @property
    def is_as_sure(self) -> bool:
        """Whether it is about as sure of the new rows as of the labelled ones."""
        usual, now = (x.softmax(1).amax(1).mean() for x in (self.left_out, self.logits))
        return bool(now > usual - LESS_SURE)

    @property
    def spreads_wider(self) -> bool:
        """Whether its logits for the new rows spread further than other shares could make them."""
        old, new = (
            (x - x.mean(1, keepdim=True)).var(0).sum() for x in (self.left_out, self.logits)
        )
        return bool(new > WIDER * old)

    @property
    def cohesion(self) -> float:
        """How far neighbours in the new data get one class from it: 0 by chance, 1 always."""
        return neighbours_agree(self.space, self.logits.argmax(1))


def neighbours_agree(space: FeatureSpace, classes: Tensor) -> float:
    """Return how often neighbouring new rows share a class, from 0 for chance to 1 for always."""
    first, second = space.graph.indices()
    by_chance = float((classes.bincount() / len(classes)).square().sum())
    agree = float((classes[first] == classes[second]).float().mean())
    return (agree - by_chance) / (1 - by_chance + 1e-3)


def likeliest_shares(logits: Tensor, prior: Tensor) -> Tensor:
    """Estimate the classes' shares by EM (Saerens et al., 2002), for a shift of those alone."""
    shares = prior
    for _ in range(SHARE_STEPS):
        found = (logits + (shares / prior).log()).softmax(1).mean(0)
        shares = (found + SHARE_PULL * prior) / (1 + SHARE_PULL)
    return shares


@dataclass(frozen=True)
class Reading:
    """One account of the shift, as the logits that some references then give the new rows."""

    logits: Sequence[Tensor]

    def shifted(self, logits: Tensor) -> "Reading":
        """Return the account in which the classes' shares have changed by these logarithms."""
        return Reading([x + logits for x in self.logits])

    def in_its_own_shares(self, prior: Tensor, trust: float) -> "Reading":
        """Believe the shares in which it puts the new rows, as far as `trust` says, from 0 to 1."""
        return self.shifted(trust * ((self.shares + SMOOTHING) / (prior + SMOOTHING)).log())

    @property
    def shares(self) -> Tensor:
        """The share of the new rows that it puts in each class."""
        rows, count = self.probabilities.shape
        return self.probabilities.argmax(1).bincount(minlength=count) / rows

    def chances(self, classes: Tensor) -> Tensor:
        """Return each row's chance that its class is right, if this account is."""
        return self.probabilities.gather(1, classes[:, None])[:, 0]

    def agreement(self, classes: Tensor) -> float:
        """Return the accuracy that these classes have, if this account is right."""
        return float(self.chances(classes).mean())

    @cached_property
    def probabilities(self) -> Tensor:
        return torch.stack([x.softmax(1) for x in self.logits]).mean(0)
