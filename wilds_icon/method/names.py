"""Classifies T by its classes' names, as far as that works on S."""

from scipy.optimize import minimize_scalar
from torch import Tensor
from torch.nn import functional

LEAST_SKILL = 0.25


def fitted_factor(scores: Tensor, labels: Tensor) -> float:
    """Find the factor that makes these scores the best logits for these labels."""

    def loss(power: float) -> float:
        return float(functional.cross_entropy(scores * 2**power, labels))

    return float(2 ** minimize_scalar(loss, bounds=(-6, 9), method="bounded").x)


def name_logits(
    names: Tensor, source: Tensor, labels: Tensor, target: Tensor
) -> tuple[Tensor, float]:
    """Return T's logits by the names' embeddings, and how far to trust them, from 0 to 1.

    Some names lie near everything, so each one's mean similarity to S's classes is taken off. The
    trust is the names' mean accuracy over S's classes, counted from chance, and 0 where it is low.
    """
    names = functional.normalize(names, dim=1)
    source, target = (functional.normalize(x, dim=1) @ names.T for x in (source, target))
    weights = functional.normalize(1 / labels.bincount()[labels], p=1, dim=0)
    usual = weights @ source
    accuracy, chance = float(weights[(source - usual).argmax(1) == labels].sum()), 1 / len(names)
    skill = (accuracy - chance) / (1 - chance)
    logits = (target - usual) * fitted_factor(source - usual, labels)
    return logits, skill if skill >= LEAST_SKILL else 0.0
