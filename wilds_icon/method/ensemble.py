"""Labels T by three methods whose errors differ: a network, a mixture, and a graph.

docs/method.md has the reasons for each part. Probabilities are (T's rows, classes).
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from wilds_icon.method.space import FeatureSpace

EM_STEPS = 8
SHRINKAGE, SOURCE_SHARE, JITTER_SHARE = 0.3, 0.4, 0.3  # of the mixture's covariance
SOURCE_SAMPLES = 2.0  # in EM, S's mean of a class counts for so many of T's samples
ANCHOR = 0.5  # how far each step of EM heeds the probabilities that it began with
NETWORK_SHARE = 0.35  # of the start; the rest is from a Gaussian for each class of S
NETWORK_VOTE, GRAPH_VOTE, SURENESS = 0.25, 0.5, 0.8
NAMES_WEIGHT = 0.5
TINY = 1e-4


class Hints(NamedTuple):
    """What else is known of T. `given` has the user's class for each row, or -1.

    `names` has the logits that the classes' names give, and `trust` their weight, from 0 to 1.
    """

    given: Tensor | None = None
    names: Tensor | None = None
    trust: float = 0.0


def ensemble(space: FeatureSpace, network: Tensor | None, hints: Hints) -> Tensor:
    """Return T's probabilities, starting from those of the `network`, if there is one."""
    shares = torch.full((space.n_classes,), 1 / space.n_classes)
    if network is not None:  # far from S, its shares may be no more than those of S
        shares = shares.lerp(network.mean(0), space.overlap)
    start = _from_source(space, shares, hints.given)
    start = start if network is None else start.lerp(network, NETWORK_SHARE)
    if hints.names is not None:
        named = (hints.names + _log(shares)).softmax(1)
        start = (start + hints.trust * named) / (1 + hints.trust)
    start = clamped(start, hints.given)

    spread = space.spread(start)
    spread *= start.sum(0) / spread.sum(0).clamp_min(TINY)  # or large classes swallow small ones
    votes, starts = [(GRAPH_VOTE, _log(spread))], [start]
    if network is not None:
        votes.append((NETWORK_VOTE, _log(network)))
        starts.append(clamped(network, hints.given))  # EM ends elsewhere from another start
    # Where T lies among S, S's labels say more than T's clusters do.
    votes += [((1 - space.overlap) / len(starts), mixture(space, x, hints)) for x in starts]
    logits = _log(voted(votes))
    if hints.names is not None:  # they owe nothing to S, and so are evidence of their own
        logits = logits + NAMES_WEIGHT * hints.trust * hints.names
    return clamped(logits.softmax(1), hints.given)


def voted(votes: Sequence[tuple[float, Tensor]]) -> Tensor:
    """Add up the probabilities of some logits by their weights, once all are equally sure."""
    sureness = SURENESS + (1 - SURENESS) / votes[0][1].shape[1]
    return torch.as_tensor(sum(w * (x * sharpening(x, sureness)).softmax(1) for w, x in votes))


def given_weight(space: FeatureSpace, count: int) -> float:
    """Weigh the loss on so many labelled samples of T against that on S, from near 0 to 1."""
    each = count / space.n_classes
    return min(2 * each / (each + space.source_worth), 1.0)


def sharpening(logits: Tensor, confidence: float) -> float:
    """Find the factor on these logits at which their mean confidence is this one."""
    low, high = -8.0, 5.0
    for _ in range(16):
        middle = (low + high) / 2
        is_surer = (logits * torch.e**middle).softmax(1).amax(1).mean() > confidence
        low, high = (low, middle) if is_surer else (middle, high)
    return float(torch.e**middle)


def _from_source(space: FeatureSpace, shares: Tensor, given: Tensor | None) -> Tensor:
    """Classify T by a Gaussian for each class of S, moved towards any samples that are labelled."""
    means = space.means
    if given is not None:
        known = clamped(torch.zeros(len(given), space.n_classes), given)
        counts = known.sum(0)[:, None] + space.source_worth
        means = (known.T @ space.target + space.source_worth * means) / counts
    covariance = _source_covariance(space) + JITTER_SHARE * _covariance(space.jitter)
    return (_log(shares) - _distances(space.target, means, covariance) / 2).softmax(1)


def mixture(space: FeatureSpace, start: Tensor, hints: Hints) -> Tensor:
    """Fit a Gaussian to each class of T by EM, with one covariance, and return the logits."""
    target, probabilities, anchor = space.target, start, ANCHOR * _log(start)
    if hints.names is not None:
        anchor = anchor + hints.trust * hints.names
    whole = _covariance(target)
    fixed = SOURCE_SHARE * _source_covariance(space) + JITTER_SHARE * _covariance(space.jitter)
    for _ in range(EM_STEPS):
        sizes, sums = probabilities.sum(0) + TINY, probabilities.T @ target
        within = whole - (sums.T / sizes) @ sums / len(target)
        counts = sizes + SOURCE_SAMPLES
        means = (sums + SOURCE_SAMPLES * space.means) / counts[:, None]
        distances = _distances(target, means, (1 - SOURCE_SHARE) * within + fixed)
        # A sample is measured against the mean of the others, so that it cannot vouch for itself.
        distances *= (counts / (counts - probabilities)).square()
        logits = anchor + sizes.log() - distances / 2
        probabilities = clamped(logits.softmax(1), hints.given)
    return logits


def _distances(points: Tensor, means: Tensor, covariance: Tensor) -> Tensor:
    """Return the squared Mahalanobis distances, with the covariance shrunk towards a sphere."""
    sphere = torch.eye(len(covariance)) * (covariance.diagonal().mean().clamp_min(0) + TINY**2)
    root = torch.linalg.cholesky_ex((1 - SHRINKAGE) * covariance + SHRINKAGE * sphere).L
    whitened = (torch.linalg.solve_triangular(root, x.T, upper=False).T for x in (points, means))
    return torch.cdist(*whitened).square().nan_to_num(0, 0)


def _source_covariance(space: FeatureSpace) -> Tensor:
    return _covariance(space.source - space.means[space.labels])


def _covariance(centred: Tensor) -> Tensor:
    return centred.T @ centred / len(centred)


def clamped(probabilities: Tensor, given: Tensor | None) -> Tensor:
    if given is None:
        return probabilities
    sure = functional.one_hot(given.clamp_min(0), probabilities.shape[1]).float()
    return torch.where(given[:, None] >= 0, sure, probabilities)


def _log(probabilities: Tensor) -> Tensor:
    return (probabilities + TINY).log()
