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
from wilds_icon.judging.verdict import Start, Verdict, judge
from wilds_icon.method.alignment import LEAST_SAMPLES, MOST_CLASSES, align, sampled_rows
from wilds_icon.method.ensemble import Hints, ensemble, given_weight, sharpening
from wilds_icon.method.names import name_logits
from wilds_icon.method.space import Space
from wilds_icon.runs.adapt_summary import Outcome
from wilds_icon.settings.adapt import AdaptConfig
from wilds_icon.training.distil import distil
from wilds_icon.training.learner import Learner

CALIBRATED_ROWS, MOST_CONFIDENT = 20_000, 0.99
logger = logging.getLogger(__name__)


class Features(NamedTuple):
    """The backbone's features (views, rows, width) of a few thousand samples of each domain."""

    source: Tensor
    labels: Tensor
    target: Tensor
    rows: np.ndarray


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


class Review:
    """Reads the backbone's features before a run trains, and judges its models afterwards.

    With too few samples, or too many classes, there is only the verdict.
    """

    def __init__(
        self, config: AdaptConfig, untrained: Learner, shift: Shift, names: Tensor | None
    ) -> None:
        self.config, self.shift = config, shift
        self.start = start = sample_features(untrained, shift, np.arange(len(shift.source)))
        self.opinion: SecondOpinion | None = None
        self.hints = Hints()
        self._novelty: Tensor | None = None
        count, smaller = shift.task.n_outputs, min(len(shift.training_rows), len(start.rows))
        if config.reviews and smaller >= LEAST_SAMPLES and count <= MOST_CLASSES:
            alignment = align(start.source, start.labels, start.target, least_gap=config.align_gap)
            space = Space.of(start.source, start.labels, alignment(start.target), count)
            self.opinion, self.hints = SecondOpinion(space), self._find_hints(names)

    def _find_hints(self, names: Tensor | None) -> Hints:
        """Gather the user's labels and the classes' names, for the sampled rows of T."""
        shift, start, hints = self.shift, self.start, Hints()
        if shift.given is not None:
            given = torch.full((len(shift.domain(TARGET)),), -1)
            given[shift.given.rows] = shift.given.labels
            hints = Hints(given[start.rows])
        if names is None:
            return hints
        logits, trust = name_logits(names, start.source[0], start.labels, start.target[0])
        logger.info("The classes' names get a weight of %.2f, by how well they classify S.", trust)
        return hints._replace(names=logits, trust=trust) if trust else hints

    @property
    def given_weight(self) -> float:
        """The weight of the user's labels in training. With the ensemble, it suits the shift."""
        if self.opinion is None or self.shift.given is None or not self.config.ensemble:
            return 1.0
        return given_weight(self.opinion.space, len(self.shift.given.rows))

    @torch.no_grad()
    def refine(self, learner: Learner) -> None:
        """Teach a trained network the ensemble's labels, and find T's novelty, if the run asks."""
        config, shift, network = self.config, self.shift, learner.network.eval()
        if self.opinion is None or not (config.ensemble or config.unknown):
            return
        found = sample_features(learner, shift, shift.training_rows)
        if isinstance(aligned := learner.shift.domain(TARGET).inputs, FrozenInputs):
            target = aligned.features[:2, found.rows]
        else:
            target = network.aligner(found.target[0].to(network.device)).cpu()[None]
        space = Space.of(found.source, found.labels, target, shift.task.n_outputs)
        self._novelty = novelty(space)
        if config.ensemble:
            logits = network.heads.classifier(network.bottleneck(target[0].to(network.device)))
            wanted = ensemble(space, logits.softmax(1).cpu(), self.hints)
            distil(network, found.source[0], found.labels, target[0], wanted, config.seed)

    def estimated(self, outcome: Outcome, *, learnt_ensemble: bool = False) -> Outcome:
        """Add the estimate of a model's accuracy. Given labels test the ensemble alone."""
        if self.opinion is None:
            return outcome
        checked = None
        if learnt_ensemble and self.hints.given is not None:
            checked = cross_checked(self.opinion.space, self.hints)
        classes = outcome.predictions[self.start.rows]
        return outcome._replace(estimate=self.opinion.estimate(classes, checked))

    def verdict(self, plain: Tensor, adapted: Tensor) -> Verdict:
        """Compare the classes that the baseline and the adapted model give to T."""
        start = Start(
            self.start.source[0], self.start.labels, self.start.target[0], self.start.rows
        )
        return judge(plain, adapted, start, self.opinion)

    @torch.no_grad()
    def finished(self, outcome: Outcome) -> Outcome:
        """Return a copy of a model that is calibrated, and that scores any sample's novelty."""
        if self.config.calibrate and outcome.estimate is not None:
            outcome = _calibrated(outcome, outcome.estimate.accuracy)
        if self._novelty is None:
            return outcome
        features = outcome.backbone_features, outcome.features
        sampled = torch.cat([x[self.start.rows] for x in features], dim=1)
        weights, bias = as_linear(sampled, self._novelty)
        model = copy.copy(outcome.model)
        model.description = model.description | {
            "novelty": {"weights": weights.tolist(), "bias": bias}
        }
        return outcome._replace(model=model, novelty=model.novelty(*features))


def _calibrated(outcome: Outcome, accuracy: float) -> Outcome:
    """Scale a model's logits, so that its mean confidence on T is this accuracy."""
    logits = outcome.model[2](outcome.features)
    wanted = min(max(accuracy, 1.05 / logits.shape[1]), MOST_CONFIDENT)
    factor = sharpening(logits[:: -(-len(logits) // CALIBRATED_ROWS)], wanted)
    model = outcome.model.sharpened(factor)
    return outcome._replace(model=model, scores=model.scores(model[2](outcome.features)))
