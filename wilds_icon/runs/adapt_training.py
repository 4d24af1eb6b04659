"""Trains and judges the models of an `adapt` or `classic` run. It writes only through a store."""

import copy
import logging
from functools import cache as memoise
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from wilds_icon.data.own_data import Answers, OwnData
from wilds_icon.data.shift import TARGET, Shift
from wilds_icon.errors import DivergedError
from wilds_icon.judging.scoring import metrics
from wilds_icon.judging.verdict import Verdict, judge
from wilds_icon.method.alignment import Aligner
from wilds_icon.method.ensemble import Hints
from wilds_icon.models.lora import merge_adapters
from wilds_icon.results.classifier import Classifier, rescaled
from wilds_icon.runs.adapt_assembly import build_learner, build_split, own_shift
from wilds_icon.runs.adapt_review import (
    Features,
    Novelty,
    calibrated,
    can_review,
    find_hints,
    refine,
    sample_features,
    second_opinion,
    with_estimate,
    with_novelty,
)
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
    baseline = None
    if config.trains_source_only:
        plain_folder = folder and folder.source_only()
        plain_config = plain_folder.config if plain_folder else config.source_only()
        baseline = Stage(plain_config, plain_folder, copy.deepcopy(model), shift, answers)
    new_stage = memoise(lambda: Stage(config, folder, model.serving("source"), shift, answers))

    reviews = config.classifies and can_review(shift) and config.reviews
    start, hints = None, None
    if reviews or (config.classifies and config.verdict):
        learner = (baseline or new_stage()).learner
        start = sample_features(learner, shift, np.arange(len(shift.source)))
        hints = find_hints(shift, start, names) if reviews else None

    plain = None
    if baseline is not None:
        if not model.came_trained:
            logger.info("First a model of S alone." if shift.given is None else "First a baseline.")
            baseline.train()
        plain = baseline.finish()
    stage = new_stage()
    if baseline is not None:
        stage.learner.teacher = partial(baseline.learner.network.to, stage.learner.device)
    stage.train()
    novelty = None
    if hints is not None and (config.ensemble or config.unknown):
        novelty = refine(config, stage.learner, shift, hints)
    trained = _judged(config, Trained(stage.finish(), plain), start, hints)
    return _finished(config, trained, novelty)


def _judged(
    config: AdaptConfig, trained: Trained, start: Features | None, hints: Hints | None
) -> Trained:
    """Add the estimates and the verdict. There are `hints` if the run can be reviewed."""
    (adapted, plain, _), opinion = trained, None
    if start is None:
        unjudged = Verdict("unclear", ONLY_CLASSES, 0.0, {})
        return trained._replace(verdict=unjudged if config.verdict else None)
    if hints is not None:
        opinion = second_opinion(config, start, len(adapted.model.classes))
        adapted = with_estimate(adapted, opinion, start.rows, hints if config.ensemble else None)
        plain = None if plain is None else with_estimate(plain, opinion, start.rows)
    if plain is None or not config.verdict:
        return Trained(adapted, plain)
    verdict = judge(plain.predictions, adapted.predictions, start.start, opinion)
    return Trained(adapted, plain, verdict)


def _finished(config: AdaptConfig, trained: Trained, novelty: Novelty | None) -> Trained:
    """Calibrate the models that the user may get, and let them score novelty."""

    def finish(outcome: Outcome) -> Outcome:
        if config.calibrate and outcome.estimate is not None:
            outcome = calibrated(outcome)
        return outcome if novelty is None else with_novelty(outcome, novelty)

    adapted, plain, verdict = trained
    plain = finish(plain) if plain is not None and trained.falls_back(config) else plain
    return Trained(finish(adapted), plain, verdict)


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
