"""Relabels the new data by the ensemble once the network has trained, and teaches it that."""

import logging
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from wilds_icon.adapting.columns import ColumnReading
from wilds_icon.adapting.trainer import SampledFeatures, Trainer, sample_features
from wilds_icon.config.adapt import ReviewOptions
from wilds_icon.data.batches import TARGET
from wilds_icon.judging.data_summary import space_of
from wilds_icon.judging.places import PartialAlignment
from wilds_icon.judging.reference import RidgeReference
from wilds_icon.judging.verdict import can_judge
from wilds_icon.method.ensemble import Hints, ensemble, given_weight
from wilds_icon.method.names import name_logits
from wilds_icon.method.space import FeatureSpace
from wilds_icon.training.heads import distil

MINGLED, APART = 0.85, 0.5  # values of `FeatureSpace.overlap`
# The paper's network votes where the new data lies apart, and its neighbourhoods follow the
# labelled classes less than this. There the ensemble follows clusters of something else.
LEAST_COHESION, MOST_OVERLAP = 0.43, 0.6

logger = logging.getLogger(__name__)


class Refiner:
    """Reads the backbone's features before a run trains, and refines the trained network.

    With too few samples, or too many classes, there is no `ridge`, and it does nothing.
    """

    def __init__(
        self,
        options: ReviewOptions,
        untrained: Trainer,
        names: Tensor | None,
        columns: ColumnReading | None,
    ) -> None:
        self.options, self.data, self.columns = options, untrained.data, columns
        data, count = self.data, self.data.task.n_outputs
        self.start = start = sample_features(untrained.learner, data, np.arange(len(data.source)))
        self.ridge: RidgeReference | None = None
        self.hints = Hints()
        if can_judge(len(data.training_rows), len(start.rows), count):
            self.placement = PartialAlignment.of(*start[:3], columns.moves if columns else None)
            space = self.space_of(start, self.placement(start.target))
            self.ridge, self.hints = RidgeReference(space), self._find_hints(names)

    def space_of(self, found: SampledFeatures, aligned: Tensor) -> FeatureSpace:
        count, is_drawn = self.data.task.n_outputs, self.data.is_drawn
        return space_of(found.source, found.labels, aligned, count, is_drawn=is_drawn)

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
        if self.ridge is None or self.data.given is None or not self.options.ensemble:
            return 1.0
        return given_weight(self.ridge.space, len(self.data.given.rows))

    @property
    def ensemble_weight(self) -> float:
        """How far the ensemble's labels replace those of a table's supervised models, from 0 to 1.

        Where the two data sets mingle there is nothing to adapt to, and the ensemble only blurs the
        probabilities, most of all those of a rare class. Unless most columns have drifted, the
        clusters that it finds may be kinds of people as well as classes.
        """
        if self.ridge is None or (self.columns is not None and not self.columns.is_drift):
            return 0.0
        if not self.options.stack:
            return 1.0
        return float(np.clip((MINGLED - self.ridge.space.overlap) / (MINGLED - APART), 0, 1))

    @property
    def wants_the_papers_vote(self) -> bool:
        """Whether the labelled classes fit the new data so badly that the paper's network helps."""
        ridge, is_taught = self.ridge, self.hints.given is not None
        if self.data.is_drawn:
            return False
        if ridge is None or is_taught or self.options.stack or not self.options.ensemble:
            return False
        return ridge.cohesion < LEAST_COHESION and ridge.space.overlap < MOST_OVERLAP

    def refine(self, trainer: Trainer, paper: Callable[[], Tensor] | None = None) -> None:
        """Teach a trained network the ensemble's labels.

        `paper` trains a network with the paper's objective, and returns its probabilities.
        """
        weight = 1.0 if self.hints.given is not None else self.ensemble_weight
        if self.ridge is None or not (self.options.ensemble and weight):
            return
        network, (found, placement) = trainer.learner.network.eval(), trainer.sample
        target = placement(found.target) if placement else found.target
        space = self.space_of(found, target)
        with torch.no_grad():
            logits = network.heads.classifier(network.bottleneck(target[0].to(network.device)))
        own = logits.softmax(1).cpu()
        wanted = own.lerp(ensemble(space, own, self.hints), weight)
        if paper is not None and self.wants_the_papers_vote:
            logger.info("The classes fit the new data badly, so the paper's objective votes too.")
            wanted = voted(wanted, paper()[found.rows])
        distil(network, found.source[0], found.labels, target[0], wanted, trainer.config.seed)


def voted(probabilities: Tensor, paper: Tensor) -> Tensor:
    """Multiply the ensemble's probabilities by those of the paper's network. Neither has a veto."""
    return ((probabilities + 1e-3).log() + (paper + 1e-2).log()).softmax(1)
