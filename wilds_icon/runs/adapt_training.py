"""Trains and judges the models of an `adapt` or `classic` run. It writes only through a store."""

import copy
import logging
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from wilds_icon.data.own_data import Answers, OwnData
from wilds_icon.data.shift import TARGET, Shift
from wilds_icon.errors import DivergedError
from wilds_icon.judging.scoring import metrics
from wilds_icon.judging.verdict import Verdict
from wilds_icon.method.alignment import Aligner
from wilds_icon.models.lora import merge_adapters
from wilds_icon.results.classifier import Classifier, rescaled
from wilds_icon.runs.adapt_assembly import build_learner, build_split, own_shift
from wilds_icon.runs.adapt_review import Review
from wilds_icon.runs.adapt_store import AdaptStore, MemoryStore
from wilds_icon.runs.adapt_summary import Outcome
from wilds_icon.runs.evidence import pictured_rows
from wilds_icon.settings.adapt import AdaptConfig
from wilds_icon.storage.adapt_folder import AdaptFolder
from wilds_icon.tasks.regression import Regression
from wilds_icon.training.fit import fit
from wilds_icon.training.passes import apply_to_all, classify_all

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
    plain, baseline = None, _baseline(config, model, shift, answers, folder)
    stage = Stage(config, folder, model.serving("source"), shift, answers)
    review = None
    if config.classifies and (config.verdict or config.reviews):
        review = Review(config, stage.learner, shift, names)
        stage.weigh_given_labels(review.given_weight)
    if baseline is not None:
        if not model.came_trained:
            logger.info("First a model of S alone." if shift.given is None else "First a baseline.")
            baseline.train()
        plain = baseline.finish()
        stage.learner.teacher = partial(baseline.learner.network.to, stage.learner.device)
    stage.train()
    if plain is not None:
        plain.model.cpu()  # as the teacher, it went back to the device
    if review is None:
        unjudged = Verdict("unclear", ONLY_CLASSES, 0.0, {})
        return Trained(stage.finish(), plain, unjudged if config.verdict else None)

    review.refine(stage.learner)
    adapted = review.estimated(stage.finish(), learnt_ensemble=config.ensemble)
    plain = None if plain is None else review.estimated(plain)
    verdict = None
    if plain is not None and config.verdict:
        verdict = review.verdict(plain.predictions, adapted.predictions)
    trained = Trained(review.finished(adapted), plain, verdict)
    if plain is not None and trained.falls_back(config):
        return trained._replace(plain=review.finished(plain))
    return trained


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
            model.classifier = rescaled(model[2], 1 / task.spread, -task.mean / task.spread)
        self.learner, self.alignment = build_learner(config, model, shift, logs=bool(folder))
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

    @torch.no_grad()
    def finish(self) -> Outcome:
        """Put the model in its final form, and find its outputs."""
        network, shift, store, model = self.learner.network, self.shift, self.store, self.model
        merge_adapters(network.backbone)
        held_out = as_saved = store.held_out_predictions()
        pictured, _ = classify_all(
            network, shift.source, pictured_rows(len(shift.source)), aligned=False
        )
        # From here on the network takes T's features as the backbone gives them, and not S's.
        if isinstance(network.aligner, Aligner):
            self.alignment, network.aligner = network.aligner.alignment, nn.Identity()
        if self.alignment is not None:
            model.fold(self.alignment)
            as_saved = store.held_out_predictions()
        wide, features = self._target_features()
        scores = shift.task.soft_labels(network.heads.classifier(features.to(network.device)))
        if isinstance(shift.task, Regression):
            model.classifier = rescaled(model[2], shift.task.spread, shift.task.mean)
        epoch = store.chosen_epoch if store.history else None
        found = epoch, store.predictions, scores.cpu(), held_out, as_saved, pictured, features
        return Outcome(model.cpu().eval(), *found, wide)

    def _target_features(self) -> tuple[Tensor, Tensor]:
        """Return the backbone's and the bottleneck's outputs for all of T."""
        network = self.learner.network

        def both(inputs: Tensor) -> Tensor:
            wide = network.features(inputs)
            return torch.cat([wide, network.bottleneck(wide)], dim=1)

        found = apply_to_all(network, both, self.shift.domain(TARGET).in_order())
        width = self.model.first_layer.in_features
        return found[:, :width], found[:, width:].contiguous()

    def _score(self, predictions: Tensor) -> dict[str, float]:
        scored = metrics(predictions, self.answers.labels)
        return {"target": scored[self.config.metric]} if scored else {}
