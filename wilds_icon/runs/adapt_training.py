"""Trains and judges the models of an `adapt` or `classic` run. It writes only through a store."""

import copy
import logging
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from wilds_icon.data.own_data import Answers, OwnData
from wilds_icon.data.shift import TARGET, Shift
from wilds_icon.errors import DivergedError
from wilds_icon.judging.scoring import metrics
from wilds_icon.judging.verdict import Verdict, judge
from wilds_icon.method.alignment import Aligner
from wilds_icon.models.lora import merge_adapters
from wilds_icon.results.classifier import Classifier, rescaled
from wilds_icon.runs.adapt_assembly import build_learner, build_split, own_shift
from wilds_icon.runs.adapt_store import AdaptStore, MemoryStore
from wilds_icon.runs.adapt_summary import Outcome
from wilds_icon.runs.evidence import as_classes, gather_evidence, pictured_rows, starting_features
from wilds_icon.settings.adapt import AdaptConfig
from wilds_icon.storage.adapt_folder import AdaptFolder
from wilds_icon.tasks.regression import Regression
from wilds_icon.training.fit import fit
from wilds_icon.training.passes import classify_all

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
) -> Trained:
    """Train the baseline if the run needs one, and then adapt. Without a folder, write nothing."""
    cache = folder.cache if folder else None
    source = build_split(config, model, data.source, cache, centred=config.center_crop)
    shift = own_shift(config, data, source, build_split(config, model, data.target, cache))
    if not config.trains_source_only:
        return Trained(Stage(config, folder, model.serving("source"), shift, answers).train(data))

    plain_folder = folder and folder.source_only()
    plain_config = plain_folder.config if plain_folder else config.source_only()
    baseline = Stage(plain_config, plain_folder, copy.deepcopy(model), shift, answers)
    can_judge = config.verdict and data.task == "classification"
    start = starting_features(baseline.learner) if can_judge else None
    if not model.came_trained:
        logger.info("First a model of S alone." if shift.given is None else "First a baseline.")
    plain = baseline.finish(data) if model.came_trained else baseline.train(data)
    stage = Stage(config, folder, model.serving("source"), shift, answers)
    stage.learner.teacher = partial(baseline.learner.network.to, stage.learner.device)
    adapted = stage.train(data)
    if start is None:
        unjudged = Verdict("unclear", ONLY_CLASSES, 0.0, {})
        return Trained(adapted, plain, unjudged if config.verdict else None)
    return Trained(adapted, plain, judge(plain.predictions, adapted.predictions, start))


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

    def train(self, data: OwnData) -> Outcome:
        store = self.store
        try:
            fit(self.learner, store.optimization, store, self.config.checkpoint_minutes)
        except DivergedError as error:
            raise DivergedError(f"{error} Try a lower --lr.") from error
        store.load_best()
        return self.finish(data)

    def finish(self, data: OwnData) -> Outcome:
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
        features, scores = classify_all(
            network, shift.domain(TARGET), aligned=False, task=shift.task
        )
        if isinstance(shift.task, Regression):
            model.classifier = rescaled(model[2], shift.task.spread, shift.task.mean)
        ids = dict(zip(self.answers.rows.tolist(), self.answers.ids, strict=True))

        def describe_row(row: int) -> dict[str, Any]:
            return {"id": ids[row], **data.modality.preview(data.target.contents[row])}

        classes, labels, predicted = as_classes(data.classes, data.labels, scores)
        evidence = gather_evidence(classes, labels, pictured, features, predicted, describe_row)
        epoch = store.chosen_epoch if store.history else None
        return Outcome(
            model.cpu().eval(), epoch, store.predictions, scores, held_out, as_saved, evidence
        )

    def _score(self, predictions: Tensor) -> dict[str, float]:
        scored = metrics(predictions, self.answers.labels)
        return {"target": scored[self.config.metric]} if scored else {}
