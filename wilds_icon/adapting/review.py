"""What follows the training of a classifier: the ensemble, the estimate, and calibration."""

import logging
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from wilds_icon.adapting.result import Candidate, Result, head_of
from wilds_icon.config.adapt import AdaptConfig
from wilds_icon.data.batches import SOURCE, TARGET, TrainingData
from wilds_icon.data.inputs import FrozenInputs
from wilds_icon.judging.estimate import ReferenceClassifier, cross_checked, lowered
from wilds_icon.judging.novelty import as_linear, novelty
from wilds_icon.judging.places import PartialAlignment
from wilds_icon.judging.verdict import StartingFeatures, Verdict, judge
from wilds_icon.method.alignment import LEAST_SAMPLES, MOST_CLASSES, sampled_rows
from wilds_icon.method.ensemble import Hints, ensemble, given_weight, sharpening
from wilds_icon.method.names import name_logits
from wilds_icon.method.space import FeatureSpace
from wilds_icon.models.model import chance_of_new
from wilds_icon.models.network import Network
from wilds_icon.training.heads import distil
from wilds_icon.training.learner import Learner

CALIBRATED_ROWS, MOST_CONFIDENT = 20_000, 0.99
MINGLED, APART = 0.85, 0.5  # values of `FeatureSpace.overlap`
logger = logging.getLogger(__name__)


class SampledFeatures(NamedTuple):
    """The backbone's features (views, rows, width) of a few thousand samples of each data set."""

    source: Tensor
    labels: Tensor
    target: Tensor
    rows: np.ndarray


def sample_features(
    learner: Learner, data: TrainingData, source_rows: np.ndarray
) -> SampledFeatures:
    """Sample the backbone's features as they are now. Those of `data` serve if it is frozen."""
    rows = [
        source_rows[sampled_rows(data.classes[source_rows].numpy())],
        sampled_rows(np.zeros(len(data.domain(TARGET)))),
    ]
    if data.given is not None:
        rows[TARGET] = np.union1d(rows[TARGET], data.given.rows[sampled_rows(0 * data.given.rows)])
    source, target = (
        inputs.features[:2, rows[domain]]
        if isinstance(inputs := data.domain(domain).inputs, FrozenInputs)
        else learner.features_of(domain, rows[domain])[None]
        for domain in (SOURCE, TARGET)
    )
    return SampledFeatures(source, data.classes[rows[SOURCE]], target, rows[TARGET])


class Review:
    """Reads the backbone's features before a run trains, and judges its models afterwards.

    With too few samples, or too many classes, there is only the verdict.
    """

    def __init__(
        self, config: AdaptConfig, untrained: Learner, data: TrainingData, names: Tensor | None
    ) -> None:
        self.config, self.data = config, data
        self.start = start = sample_features(untrained, data, np.arange(len(data.source)))
        self.reference: ReferenceClassifier | None = None
        self.hints = Hints()
        self._novelty: Tensor | None = None
        count, smaller = data.task.n_outputs, min(len(data.training_rows), len(start.rows))
        if config.reviews and smaller >= LEAST_SAMPLES and count <= MOST_CLASSES:
            placement = PartialAlignment.of(
                start.source, start.labels, start.target, config.align_gap
            )
            aligned = placement(start.target)
            space = FeatureSpace.of(start.source, start.labels, aligned, count)
            self.reference, self.hints = ReferenceClassifier(space), self._find_hints(names)
            if not placement.moved.all():  # the verdict's checks take the new data for one place
                self.start = start._replace(target=aligned)

    def _find_hints(self, names: Tensor | None) -> Hints:
        """Gather the user's labels and the classes' names, for the sampled new rows."""
        data, start, hints = self.data, self.start, Hints()
        if data.given is not None:
            given = torch.full((len(data.domain(TARGET)),), -1)
            given[data.given.rows] = data.given.labels
            hints = Hints(given[start.rows])
        if names is None:
            return hints
        logits, trust = name_logits(names, start.source[0], start.labels, start.target[0])
        logger.info("The classes' names get a weight of %.2f, by how well they fit.", trust)
        return hints._replace(names=logits, trust=trust) if trust else hints

    @property
    def given_weight(self) -> float:
        """The weight of the user's labels in training. With the ensemble, it suits the shift."""
        if self.reference is None or self.data.given is None or not self.config.ensemble:
            return 1.0
        return given_weight(self.reference.space, len(self.data.given.rows))

    @property
    def ensemble_weight(self) -> float:
        """How far the ensemble's labels replace those of a table's supervised models, from 0 to 1.

        Where the two data sets mingle there is nothing to adapt to, and the ensemble only blurs the
        probabilities, most of all those of a rare class.
        """
        if self.reference is None:
            return 0.0
        if not self.config.stack:
            return 1.0
        return float(np.clip((MINGLED - self.reference.space.overlap) / (MINGLED - APART), 0, 1))

    @torch.no_grad()
    def refine(
        self, network: Network, found: SampledFeatures, placement: PartialAlignment | None
    ) -> None:
        """Teach a trained network the ensemble's labels, if the run asks. Find the novelty too."""
        config, count, network = self.config, self.data.task.n_outputs, network.eval()
        if self.reference is None:
            return
        target = placement(found.target) if placement else found.target
        space = unlike = FeatureSpace.of(found.source, found.labels, target, count)
        if placement and not placement.moved.all():  # another place, or another class
            unlike = FeatureSpace.of(found.source, found.labels, found.target, count)
        self._novelty = novelty(unlike)
        weight = 1.0 if self.hints.given is not None else self.ensemble_weight
        if config.ensemble and weight:
            logits = network.heads.classifier(network.bottleneck(target[0].to(network.device)))
            own = logits.softmax(1).cpu()
            wanted = own.lerp(ensemble(space, own, self.hints), weight)
            distil(network, found.source[0], found.labels, target[0], wanted, config.seed)

    def result(self, adapted: Candidate, baseline: Candidate | None) -> Result:
        """Estimate both models' accuracy, compare them, and finish those that the user gets."""
        config, verdict = self.config, None
        adapted = self.estimated(adapted, learnt_ensemble=config.ensemble)
        adapted_classes, adapted = adapted.predictions, self.with_novelty(self.calibrated(adapted))
        if baseline is None:
            return Result(adapted)
        baseline = self.estimated(baseline)
        if config.verdict:
            verdict = self.verdict(baseline.predictions, adapted_classes)
        if verdict is not None and verdict.outcome == "hurt" and config.fall_back:
            return Result(adapted, self.with_novelty(baseline), verdict, falls_back=True)
        return Result(adapted, baseline, verdict)

    def estimated(self, candidate: Candidate, *, learnt_ensemble: bool = False) -> Candidate:
        """Add the estimate of a model's accuracy. GivenLabels labels test the ensemble alone."""
        if self.reference is None:
            return candidate
        checked = None
        if learnt_ensemble and self.hints.given is not None:
            checked = cross_checked(self.reference.space, self.hints)
        classes = candidate.predictions[self.start.rows]
        estimate = self.reference.estimate(classes, checked)
        if (stack := candidate.model.stack) is not None and self.data.given is None:
            # The reference does not know that columns are empty, and the model does.
            lost = float(stack.lost(candidate.samples.target).mean())
            excess = max(estimate.accuracy - float(candidate.scores.amax(1).mean()), 0)
            estimate = lowered(estimate, lost * excess, self.data.task.n_outputs)
        return candidate._replace(estimate=estimate)

    def verdict(self, plain: Tensor, adapted: Tensor) -> Verdict:
        """Compare the classes that the baseline and the adapted model give to the new data."""
        start = StartingFeatures(
            self.start.source[0], self.start.labels, self.start.target[0], self.start.rows
        )
        return judge(plain, adapted, start, self.reference)

    def calibrated(self, candidate: Candidate) -> Candidate:
        """Scale a model's logits for the new place, so that its confidence is its estimate."""
        if not self.config.calibrate or candidate.estimate is None:
            return candidate
        model, features = candidate.model, candidate.samples.target
        features = features[:: -(-len(features) // CALIBRATED_ROWS)]
        if gate := model.description.get("gate"):
            is_new = chance_of_new(features, gate)[:, 0] > 0.5
            features = features[is_new] if is_new.any() else features
        logits = head_of(model.for_domain("target"), features).outputs
        wanted = min(max(candidate.estimate.accuracy, 1.05 / logits.shape[1]), MOST_CONFIDENT)
        factor = sharpening(logits, wanted) ** self.ensemble_weight
        return candidate.with_model(model.sharpened(factor))

    def with_novelty(self, candidate: Candidate) -> Candidate:
        """Let a model score any sample's novelty, about as the ensemble scored the new data's."""
        if self._novelty is None:
            return candidate
        model, rows = candidate.model, self.start.rows
        head = head_of(model, candidate.samples.target[rows])
        weights, bias = as_linear(torch.cat([head.features, head.embedded], 1), self._novelty)
        record = {"novelty": {"weights": weights.tolist(), "bias": bias}}
        return candidate.with_model(model.changed(model.description | record))
