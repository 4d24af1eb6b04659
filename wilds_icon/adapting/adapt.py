"""`adapt`: trains a baseline and an adapted model, and judges the two."""

import copy
import logging
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor, nn

from wilds_icon.adapting.epochs import EpochHistory, SavedEpochHistory, Scorer
from wilds_icon.adapting.result import (
    BackboneFeatures,
    Candidate,
    Result,
    pictured_rows,
    with_gate,
    with_stack,
)
from wilds_icon.adapting.review import Review, SampledFeatures, sample_features
from wilds_icon.adapting.starting_model import StartingModel
from wilds_icon.adapting.training_data import build_learner, training_data
from wilds_icon.config.adapt import AdaptConfig
from wilds_icon.data.batches import Split, TrainingData
from wilds_icon.data.dataset import Dataset
from wilds_icon.data.inputs import FrozenInputs
from wilds_icon.errors import DivergedError
from wilds_icon.judging.places import PartialAlignment, outline
from wilds_icon.judging.verdict import Verdict
from wilds_icon.method.alignment import Aligner, Alignment
from wilds_icon.models.lora import merge_adapters
from wilds_icon.models.model import rescaled
from wilds_icon.models.stack import Stack
from wilds_icon.runs.adapt_folder import AdaptFolder
from wilds_icon.runtime.devices import default_device
from wilds_icon.tasks.regression import Regression
from wilds_icon.training.fit import fit
from wilds_icon.training.passes import apply_to_all
from wilds_icon.training.stacking import fit_stack

ONLY_CLASSES = "Adapting cannot be judged without labels where the task is not classification."
logger = logging.getLogger(__name__)


def adapt(
    start: StartingModel,
    labelled: Dataset,
    new: Dataset | None,
    config: AdaptConfig,
    folder: AdaptFolder | None = None,
    score_hidden: Scorer = lambda _: {},
) -> Result:
    """Learn from the labelled data, and adapt to the new data if there is any.

    Logs and checkpoints go to the `folder`, if there is one. `score_hidden` only adds to the log.
    """
    data = training_data(config, start.model, labelled, new, folder.cache if folder else None)
    if not (config.freeze_backbone or labelled.modality.has_cheap_features):
        _note_if_slow(config)
    stack, baseline = _stack(config, labelled, data), None
    if config.has_baseline:
        own = folder.baseline() if folder else None
        settings = own.config if own else config.for_baseline()
        baseline = Trainer(settings, copy.deepcopy(start), data, own, score_hidden)
    start = start._replace(model=start.model.for_domain("source"))
    trainer, review = Trainer(config, start, data, folder, score_hidden), None
    if config.classifies and (config.verdict or config.reviews):
        review = Review(config, trainer.learner, data, start.name_embeddings)
        trainer.weigh_given_labels(review.given_weight)
    # The stack has not learnt the labels given for the new data, so they shift the vote from it.
    taught = 0.0 if data.given is None else review.given_weight if review else 1.0

    plain = None
    if baseline is not None:
        if not start.has_trained_head:
            logger.info("First the baseline, which does not adapt.")
            baseline.train()
        plain = baseline.finish(stack, taught)
        trainer.learner.teacher = partial(baseline.learner.network.to, trainer.learner.device)
    trainer.train()
    if plain is not None:
        plain.model.cpu()  # as the teacher, it went back to the device

    if review is None:
        unjudged = Verdict("unclear", ONLY_CLASSES, 0.0, {}) if config.verdict else None
        return Result(trainer.finish(stack, taught), plain, unjudged)
    if config.ensemble or config.unknown:
        review.refine(trainer.learner.network, *trainer.sample)
    adapted = trainer.finish(stack, max(taught, review.ensemble_weight if config.ensemble else 0))
    return review.result(adapted, plain)


def _note_if_slow(config: AdaptConfig) -> None:
    if config.command == "adapt" and default_device().type == "cpu":
        logger.info("Note: fine-tuning on a CPU is slow. --freeze_backbone takes minutes.")


def _stack(config: AdaptConfig, labelled: Dataset, data: TrainingData) -> Stack | None:
    """Fit the logistic regression and the trees that vote with a table's network."""
    inputs, rows, groups = data.source.inputs, data.training_rows, labelled.groups
    is_scaled = "columns" in labelled.description and config.module is None
    if not (config.stack and config.classifies and is_scaled and isinstance(inputs, FrozenInputs)):
        return None
    groups = None if groups is None else np.unique(groups[rows], return_inverse=True)[1]
    samples = inputs.features[0, rows], data.classes[rows]
    return fit_stack(*samples, groups, labelled.description["columns"], config.seed)


class Trainer:
    """Trains one of a run's models, and makes a `Candidate` of it."""

    def __init__(
        self,
        config: AdaptConfig,
        start: StartingModel,
        data: TrainingData,
        folder: AdaptFolder | None,
        score_hidden: Scorer,
    ) -> None:
        self.config, self.model, self.data = config, start.model, data
        task, model = data.task, start.model
        if isinstance(task, Regression) and start.has_trained_head:
            offset = (model.description.get("origin", 0) - task.mean) / task.spread
            model.classifier = rescaled(model[2], 1 / task.spread, offset)
        log_folder = folder.path if folder else None
        self.learner, self.placement = build_learner(config, start, data, log_folder)
        self.store = (
            SavedEpochHistory(folder, self.learner, score_hidden)
            if folder
            else EpochHistory(config, self.learner, score_hidden)
        )

    def weigh_given_labels(self, weight: float) -> None:
        data = self.learner.data
        if data.given is not None:
            self.learner.data = replace(data, given=data.given._replace(weight=weight))

    def train(self) -> None:
        store = self.store
        try:
            fit(self.learner, store.optimization, store, self.config.checkpoint_minutes)
        except DivergedError as error:
            raise DivergedError(f"{error} Try a lower --lr.") from error
        store.load_best()

    @cached_property
    def sample(self) -> tuple[SampledFeatures, PartialAlignment | None]:
        """The trained backbone's features of some rows, and how the new ones are aligned."""
        found = sample_features(self.learner, self.data, self.data.training_rows)
        if self.placement is not None:
            sampled_views = (x[: len(found.target)] for x in self.placement.alignment)
            return found, PartialAlignment(
                Alignment(*sampled_views), self.placement.moved[found.rows]
            )
        if not isinstance(aligner := self.learner.network.aligner, Aligner):
            return found, None
        placement = PartialAlignment.of(
            found.source, found.labels, found.target, self.config.align_gap
        )
        if placement.moved.all():
            placement = placement._replace(
                alignment=Alignment(*(x.cpu() for x in aligner.alignment))
            )
        return found, placement

    @torch.no_grad()
    def finish(self, stack: Stack | None, adapting: float) -> Candidate:
        """Put the model in its final form, and find its outputs.

        In the new place, the share `adapting` of the stack's vote goes to the network.
        """
        config, data, store, model = self.config, self.data, self.store, self.model
        merge_adapters(self.learner.network.backbone)
        samples = self._samples()
        knows_two_places = config.align or config.calibrate
        found, placement = self.sample if knows_two_places else (None, None)
        self.learner.network.aligner = nn.Identity()
        model.cpu().eval()
        if isinstance(task := data.task, Regression):
            model.classifier = rescaled(model[2], task.spread, 0 if task.double else task.mean)
            about = {key: x for key, x in model.description.items() if key != "origin"}
            model.description = about | ({"origin": task.mean} if task.double else {})
        if not store.history:  # the user's own model, as it came
            return Candidate.of(model, None, [], samples)

        if placement is not None:
            model.fold(placement.alignment)
        model, new = with_stack(model, stack, samples, adapting, data.given), samples.target
        if found is not None:
            new = found.target[0] if placement is None else found.target[0, placement.moved]
            how = {"calibrates": config.calibrate, "is_partial": len(new) < len(found.rows)}
            model = with_gate(model, found.source[0], new, **how)
        places = {"source": samples.pictured} | (
            {} if config.algorithm == "ERM" else {"target": new}
        )
        outlines = {name: it for name, rows in places.items() if (it := outline(rows))}
        model = model.changed(model.description | {"outlines": outlines})
        return Candidate.of(model, store.chosen_epoch, store.predictions, samples)

    def _samples(self) -> BackboneFeatures:
        network, data = self.learner.network, self.data

        def features_of(split: Split, rows: np.ndarray | None = None) -> Tensor:
            return apply_to_all(network, network.features, split.in_order(rows))

        pictured = features_of(data.source, pictured_rows(len(data.source)))
        target = features_of(data.target) if data.target else pictured[:0]
        held_out = features_of(data.source, data.held_out) if len(data.held_out) else target[:0]
        return BackboneFeatures(
            target, held_out, data.source.labels[data.held_out].numpy(), pictured
        )
