"""What follows the training of a classifier: the ensemble, the estimate, and calibration."""

import copy
import logging
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from wilds_icon.data.inputs import FrozenInputs
from wilds_icon.data.shift import SOURCE, TARGET, Shift
from wilds_icon.judging.estimate import SecondOpinion, cross_checked
from wilds_icon.judging.novelty import as_linear, novelty
from wilds_icon.judging.verdict import Start
from wilds_icon.method.alignment import LEAST_SAMPLES, MOST_CLASSES, align, sampled_rows
from wilds_icon.method.ensemble import Hints, ensemble, sharpening
from wilds_icon.method.names import name_logits
from wilds_icon.method.space import Space
from wilds_icon.runs.adapt_summary import Outcome
from wilds_icon.settings.adapt import AdaptConfig
from wilds_icon.training.distil import distil
from wilds_icon.training.learner import Learner

CALIBRATED_ROWS = 20_000
logger = logging.getLogger(__name__)


class Features(NamedTuple):
    """The backbone's features (views, rows, width) of a few thousand samples of each domain."""

    source: Tensor
    labels: Tensor
    target: Tensor
    rows: np.ndarray

    @property
    def start(self) -> Start:
        return Start(self.source[0], self.labels, self.target[0], self.rows)


def can_review(shift: Shift) -> bool:
    """Say whether there are enough samples, and few enough classes, to measure T's structure."""
    smaller = min(len(shift.training_rows), len(shift.domain(TARGET)))
    return smaller >= LEAST_SAMPLES and shift.task.n_outputs <= MOST_CLASSES


def sample_features(learner: Learner, shift: Shift, source_rows: np.ndarray) -> Features:
    """Sample the backbone's features as they are now. Those of `shift` serve if it is frozen."""
    rows = [
        source_rows[sampled_rows(shift.classes[source_rows].numpy())],
        sampled_rows(np.zeros(len(shift.domain(TARGET)))),
    ]
    if shift.given is not None:
        rows[TARGET] = np.union1d(
            rows[TARGET], shift.given.rows[sampled_rows(0 * shift.given.rows)]
        )
    source, target = (
        inputs.features[:2, rows[domain]]
        if isinstance(inputs := shift.domain(domain).inputs, FrozenInputs)
        else learner.features_of(domain, rows[domain])[None]
        for domain in (SOURCE, TARGET)
    )
    return Features(source, shift.classes[rows[SOURCE]], target, rows[TARGET])


def find_hints(shift: Shift, start: Features, names: Tensor | None) -> Hints:
    """Gather the user's labels and the classes' names, for the sampled rows of T."""
    hints = Hints()
    if shift.given is not None:
        given = torch.full((len(shift.domain(TARGET)),), -1)
        given[shift.given.rows] = shift.given.labels
        hints = Hints(given[start.rows])
    if names is None:
        return hints
    logits, trust = name_logits(names, start.source[0], start.labels, start.target[0])
    logger.info("The classes' names get a weight of %.2f, by how well they classify S.", trust)
    return hints._replace(names=logits, trust=trust) if trust else hints


class Novelty(NamedTuple):
    """Some rows of T, and how unlike S each is."""

    rows: np.ndarray
    scores: Tensor


@torch.no_grad()
def refine(config: AdaptConfig, learner: Learner, shift: Shift, hints: Hints) -> Novelty:
    """With `config.ensemble`, teach a trained network the ensemble's labels. Find T's novelty."""
    network, found = learner.network.eval(), sample_features(learner, shift, shift.training_rows)
    aligned = learner.shift.domain(TARGET).inputs
    if isinstance(aligned, FrozenInputs):
        target = aligned.features[:2, found.rows]
    else:
        target = network.aligner(found.target[0].to(network.device)).cpu()[None]
    space = Space.of(found.source, found.labels, target, shift.task.n_outputs)
    if config.ensemble:
        logits = network.heads.classifier(network.bottleneck(target[0].to(network.device)))
        wanted = ensemble(space, logits.softmax(1).cpu(), hints)
        distil(network, found.source[0], found.labels, target[0], wanted, config.seed)
    return Novelty(found.rows, novelty(space))


def with_novelty(outcome: Outcome, found: Novelty) -> Outcome:
    """Give a copy of a model the weights with which it scores any sample's novelty."""
    features = outcome.backbone_features, outcome.features
    weights, bias = as_linear(torch.cat([x[found.rows] for x in features], 1), found.scores)
    model = copy.copy(outcome.model)
    model.description = model.description | {"novelty": {"weights": weights.tolist(), "bias": bias}}
    return outcome._replace(model=model, novelty=model.novelty(*features))


def second_opinion(config: AdaptConfig, start: Features, n_classes: int) -> SecondOpinion:
    """Build the judge, on the features of the backbone before any training."""
    alignment = align(start.source, start.labels, start.target, least_gap=config.align_gap)
    return SecondOpinion(Space.of(start.source, start.labels, alignment(start.target), n_classes))


def with_estimate(
    outcome: Outcome, judge: SecondOpinion, rows: np.ndarray, hints: Hints | None = None
) -> Outcome:
    """Estimate a model's accuracy. The `hints` are those of the ensemble that it learnt from."""
    checked = None if hints is None or hints.given is None else cross_checked(judge.space, hints)
    return outcome._replace(estimate=judge.estimate(outcome.predictions[rows], checked))


@torch.no_grad()
def calibrated(outcome: Outcome) -> Outcome:
    """Scale a copy of a model's logits, so that its mean confidence on T is its estimate."""
    assert outcome.estimate is not None
    logits = outcome.model[2](outcome.features)
    wanted = max(outcome.estimate.accuracy, 1.05 / logits.shape[1])
    factor = sharpening(logits[:: -(-len(logits) // CALIBRATED_ROWS)], wanted)
    model = outcome.model.sharpened(factor)
    return outcome._replace(model=model, scores=model.scores(model[2](outcome.features)))
