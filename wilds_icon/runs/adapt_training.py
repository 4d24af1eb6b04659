"""Trains and judges the models of an `adapt` or `classic` run. It writes only through a store."""

import copy
import logging
from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from wilds_icon.data.inputs import FrozenInputs
from wilds_icon.data.own_data import Answers, OwnData
from wilds_icon.data.shift import TARGET, Shift, Split
from wilds_icon.errors import DivergedError
from wilds_icon.judging.places import Placement, outline
from wilds_icon.judging.scoring import metrics
from wilds_icon.judging.verdict import Verdict
from wilds_icon.method.alignment import Aligner, Alignment
from wilds_icon.models.lora import merge_adapters
from wilds_icon.models.stack import Stack
from wilds_icon.results.classifier import Classifier, rescaled
from wilds_icon.runs.adapt_assembly import build_learner, build_split, own_shift
from wilds_icon.runs.adapt_review import Features, Review, sample_features
from wilds_icon.runs.adapt_store import AdaptStore, MemoryStore
from wilds_icon.runs.evidence import pictured_rows
from wilds_icon.runs.outcome import Outcome, Samples, with_gate, with_stack
from wilds_icon.settings.adapt import AdaptConfig
from wilds_icon.storage.adapt_folder import AdaptFolder
from wilds_icon.tasks.regression import Regression
from wilds_icon.training.fit import fit
from wilds_icon.training.passes import apply_to_all
from wilds_icon.training.stacking import fit_stack

ONLY_CLASSES = "Adapting cannot be judged without labels where the task is not classification."
logger = logging.getLogger(__name__)


class Trained(NamedTuple):
    """A run's model, the baseline if it has one, and the verdict on the two."""

    adapted: Outcome
    plain: Outcome | None = None
    verdict: Verdict | None = None

    def falls_back(self, config: AdaptConfig) -> bool:
        return self.verdict is not None and self.verdict.outcome == "hurt" and config.fall_back

    def chosen(self, config: AdaptConfig) -> Outcome:
        """Return the model that the user gets."""
        return self.plain if self.plain and self.falls_back(config) else self.adapted


def train_models(
    config: AdaptConfig,
    model: Classifier,
    data: OwnData,
    answers: Answers,
    folder: AdaptFolder | None = None,
    names: Tensor | None = None,
) -> Trained:
    """Train the baseline if the run needs one, and then adapt. Without a folder, write nothing.

    `names` are the embeddings of the classes' names, if the backbone can read those.
    """
    cache = folder.cache if folder else None
    source = build_split(config, model, data.source, cache, centred=config.center_crop)
    shift = own_shift(config, data, source, build_split(config, model, data.target, cache))
    stack = _stack(config, data, shift)
    plain, baseline = None, _baseline(config, model, shift, answers, folder)
    stage = Stage(config, folder, model.serving("source"), shift, answers)
    review = None
    if config.classifies and (config.verdict or config.reviews):
        review = Review(config, stage.learner, shift, names)
        stage.weigh_given_labels(review.given_weight)
    # The stack has learnt from S alone, so what is known of T shifts the vote to the network.
    taught = 0.0 if shift.given is None else review.given_weight if review else 1.0
    if baseline is not None:
        if not model.came_trained:
            logger.info("First a model of S alone." if shift.given is None else "First a baseline.")
            baseline.train()
        plain = baseline.finish(stack, taught)
        stage.learner.teacher = partial(baseline.learner.network.to, stage.learner.device)
    stage.train()
    if plain is not None:
        plain.model.cpu()  # as the teacher, it went back to the device
    if review is None:
        unjudged = Verdict("unclear", ONLY_CLASSES, 0.0, {})
        return Trained(stage.finish(stack, taught), plain, unjudged if config.verdict else None)

    if config.ensemble or config.unknown:
        review.refine(stage.learner.network, *stage.sample)
    adapted = stage.finish(stack, max(taught, review.ensemble_weight if config.ensemble else 0))
    adapted = review.estimated(adapted, learnt_ensemble=config.ensemble)
    plain = None if plain is None else review.estimated(plain)
    verdict = None
    if plain is not None and config.verdict:
        verdict = review.verdict(plain.predictions, adapted.predictions)
    trained = Trained(review.with_novelty(review.calibrated(adapted)), plain, verdict)
    if plain is not None and trained.falls_back(config):
        return trained._replace(plain=review.with_novelty(plain))
    return trained


def _stack(config: AdaptConfig, data: OwnData, shift: Shift) -> Stack | None:
    inputs, rows = shift.source.inputs, shift.training_rows
    is_scaled = "columns" in data.description and config.module is None
    if not (config.stack and config.classifies and is_scaled and isinstance(inputs, FrozenInputs)):
        return None
    groups = None if data.groups is None else np.unique(data.groups[rows], return_inverse=True)[1]
    labelled = inputs.features[0, rows], shift.classes[rows]
    return fit_stack(*labelled, groups, data.description["columns"], config.seed)


def _baseline(
    config: AdaptConfig,
    model: Classifier,
    shift: Shift,
    answers: Answers,
    folder: AdaptFolder | None,
) -> "Stage | None":
    if not config.trains_source_only:
        return None
    own_folder = folder and folder.source_only()
    own_config = own_folder.config if own_folder else config.source_only()
    return Stage(own_config, own_folder, copy.deepcopy(model), shift, answers)


class Stage:
    """Trains one model of a run. T's `answers` only score each epoch for the log."""

    def __init__(
        self,
        config: AdaptConfig,
        folder: AdaptFolder | None,
        model: Classifier,
        shift: Shift,
        answers: Answers,
    ) -> None:
        self.config, self.model, self.shift, self.answers = config, model, shift, answers
        task = shift.task
        if isinstance(task, Regression) and model.came_trained:
            offset = (model.description.get("origin", 0) - task.mean) / task.spread
            model.classifier = rescaled(model[2], 1 / task.spread, offset)
        self.learner, self.placement = build_learner(config, model, shift, logs=bool(folder))
        self.store = (
            AdaptStore(folder, self.learner, self._score)
            if folder
            else MemoryStore(config, self.learner, self._score)
        )

    def weigh_given_labels(self, weight: float) -> None:
        shift = self.learner.shift
        if shift.given is not None:
            self.learner.shift = replace(shift, given=shift.given._replace(weight=weight))

    def train(self) -> None:
        store = self.store
        try:
            fit(self.learner, store.optimization, store, self.config.checkpoint_minutes)
        except DivergedError as error:
            raise DivergedError(f"{error} Try a lower --lr.") from error
        store.load_best()

    @cached_property
    def sample(self) -> tuple[Features, Placement | None]:
        """The trained backbone's features of some rows, and how those of T are aligned."""
        found = sample_features(self.learner, self.shift, self.shift.training_rows)
        if self.placement is not None:
            sampled_views = (x[: len(found.target)] for x in self.placement.alignment)
            return found, Placement(Alignment(*sampled_views), self.placement.moved[found.rows])
        if not isinstance(aligner := self.learner.network.aligner, Aligner):
            return found, None
        placement = Placement.of(found.source, found.labels, found.target, self.config.align_gap)
        if placement.moved.all():
            placement = placement._replace(
                alignment=Alignment(*(x.cpu() for x in aligner.alignment))
            )
        return found, placement

    @torch.no_grad()
    def finish(self, stack: Stack | None, adapting: float) -> Outcome:
        """Put the model in its final form, and find its outputs. `with_stack` reads the two."""
        config, shift, store, model = self.config, self.shift, self.store, self.model
        merge_adapters(self.learner.network.backbone)
        samples = self._samples()
        knows_two_places = config.align or config.calibrate
        found, placement = self.sample if knows_two_places else (None, None)
        self.learner.network.aligner = nn.Identity()
        model.cpu().eval()
        if isinstance(task := shift.task, Regression):
            model.classifier = rescaled(model[2], task.spread, 0 if task.double else task.mean)
            about = {key: x for key, x in model.description.items() if key != "origin"}
            model.description = about | ({"origin": task.mean} if task.double else {})
        if not store.history:  # the user's own model, as it came
            return Outcome.of(model, None, [], samples)

        if placement is not None:
            model.fold(placement.alignment)
        model, new = with_stack(model, stack, samples, adapting, shift.given), samples.target
        if found is not None:
            new = found.target[0] if placement is None else found.target[0, placement.moved]
            how = {"calibrates": config.calibrate, "is_partial": len(new) < len(found.rows)}
            model = with_gate(model, found.source[0], new, **how)
        places = {"source": samples.pictured} | (
            {} if config.algorithm == "ERM" else {"target": new}
        )
        outlines = {name: it for name, rows in places.items() if (it := outline(rows))}
        model = model.changed(model.description | {"outlines": outlines})
        return Outcome.of(model, store.chosen_epoch, store.predictions, samples)

    def _samples(self) -> Samples:
        network, shift = self.learner.network, self.shift

        def features_of(split: Split, rows: np.ndarray | None = None) -> Tensor:
            return apply_to_all(network, network.features, split.in_order(rows))

        target = features_of(shift.domain(TARGET))
        held_out = features_of(shift.source, shift.held_out) if len(shift.held_out) else target[:0]
        pictured = features_of(shift.source, pictured_rows(len(shift.source)))
        return Samples(target, held_out, shift.source.labels[shift.held_out].numpy(), pictured)

    def _score(self, predictions: Tensor) -> dict[str, float]:
        scored = metrics(predictions, self.answers.labels)
        return {"target": scored[self.config.metric]} if scored else {}
