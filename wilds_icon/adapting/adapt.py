"""`adapt`: trains a baseline and an adapted model, chooses one, and says how good it is."""

import copy
import logging
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from torch import Tensor

from wilds_icon.adapting.amounts import choose_without_classes
from wilds_icon.adapting.choose import Chooser
from wilds_icon.adapting.columns import ColumnReading, has_own_columns, read_columns
from wilds_icon.adapting.epochs import Scorer
from wilds_icon.adapting.refine import Refiner
from wilds_icon.adapting.result import Result
from wilds_icon.adapting.settings import as_the_paper
from wilds_icon.adapting.starting_model import StartingModel
from wilds_icon.adapting.summaries import with_summaries
from wilds_icon.adapting.threshold import with_thresholds
from wilds_icon.adapting.trainer import Trainer
from wilds_icon.adapting.training_data import training_data
from wilds_icon.config.adapt import AdaptConfig
from wilds_icon.data.batches import GivenLabels, TrainingData
from wilds_icon.data.dataset import Dataset
from wilds_icon.data.inputs import FrozenInputs
from wilds_icon.judging.scoring import class_scores
from wilds_icon.judging.verdict import unjudged
from wilds_icon.method.alignment import LEAST_SAMPLES
from wilds_icon.models.stack import Stack
from wilds_icon.models.tables import ColumnScaler
from wilds_icon.runs.adapt_folder import AdaptFolder
from wilds_icon.runtime.devices import default_device
from wilds_icon.runtime.overrides import at_level
from wilds_icon.training.stacking import fit_stack

FOLDS, LEAST_CHECKED = 3, 10

logger = logging.getLogger(__name__)


class Setup(NamedTuple):
    """All that a run's models are trained from. `columns` and `stack` are only for a table."""

    config: AdaptConfig
    start: StartingModel
    data: TrainingData
    columns: ColumnReading | None
    stack: Stack | None

    def fresh_start(self) -> StartingModel:
        """Copy the starting model, but for a backbone that stays frozen."""
        backbone = self.start.model[0]
        return copy.deepcopy(
            self.start, {id(backbone): backbone} if self.config.freeze_backbone else {}
        )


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
    columns = None
    if new is not None and config.align and has_own_columns(config, labelled):
        by_column = isinstance(start.model[0], ColumnScaler)
        columns = read_columns(config, labelled, new, data, by_column=by_column)
    stack = start.model.stack if data.is_drawn else _stack(config, labelled, data)
    setup = Setup(config, start, data, columns, stack)

    result, chooser = _train_and_choose(setup, folder, score_hidden)
    if chooser is not None:
        if _labels_can_check(setup, result):
            result = _checked_by_labels(setup, result, chooser)
        result = chooser.finish(result)
    # The summaries give the likeliest classes, which a threshold would bias.
    return with_thresholds(with_summaries(result, labelled, new, data), config.wanted_recall)


def _train_and_choose(
    setup: Setup, folder: AdaptFolder | None = None, score_hidden: Scorer = lambda _: {}
) -> tuple[Result, Chooser | None]:
    """Train the baseline if the run has one, and then the adapted model, and compare them."""
    config, _, data, columns, stack = setup
    plain = None
    if config.has_baseline:
        own = folder.baseline() if folder else None
        settings = own.config if own else config.for_baseline()
        plain = Trainer(settings, setup.fresh_start(), data, None, own, score_hidden)
    start = setup.fresh_start() if config.freeze_backbone else setup.start
    start = start._replace(model=start.model.for_domain("source"))
    trainer = Trainer(config, start, data, columns.moves if columns else None, folder, score_hidden)
    refiner, is_judged = None, config.verdict or config.reviews
    if config.classifies and is_judged:
        refiner = Refiner(config, trainer, start.name_embeddings, columns)
        trainer.weigh_given_labels(refiner.given_weight)
    # The stack has not learnt the labels given for the new data, so they shift the vote from it.
    taught = 0.0 if data.given is None else refiner.given_weight if refiner else 1.0

    baseline = None
    if plain is not None:
        if not start.has_trained_head:
            logger.info("First the baseline, which does not adapt.")
            plain.train()
        baseline = plain.finish(stack, taught)
        trainer.learner.teacher = partial(plain.learner.network.to, trainer.learner.device)
    trainer.train()
    if baseline is not None:
        baseline.model.cpu().eval()  # as the teacher, it went back to the device and to training

    if refiner is None:
        adapted = trainer.finish(stack, taught)
        if is_judged:
            return choose_without_classes(config, data, adapted, baseline, columns), None
        return Result(adapted, baseline), None
    refiner.refine(
        trainer, partial(_papers_probabilities, setup) if config.freeze_backbone else None
    )
    adapted = trainer.finish(stack, max(taught, refiner.ensemble_weight if config.ensemble else 0))
    if refiner.ridge is None:
        verdict = None
        if baseline is not None and config.verdict:
            changed = float((baseline.predictions != adapted.predictions).float().mean())
            verdict = unjudged(data.task.n_outputs, changed)
        return Result(adapted, baseline, verdict), None
    chooser = Chooser(config, refiner, baseline, columns, is_frozen=config.freeze_backbone)
    return chooser.choose(adapted), chooser


def _papers_probabilities(setup: Setup) -> Tensor:
    """Train a network as `--recipe paper` does, and return its probabilities for the new data."""
    config, start = as_the_paper(setup.config), setup.fresh_start()
    start = start._replace(model=start.model.for_domain("source"))
    with at_level("wilds_icon", logging.WARNING):
        trainer = Trainer(config, start, setup.data)
        trainer.train()
    return trainer.finish(None, 0).scores


def _labels_can_check(setup: Setup, result: Result) -> bool:
    """Say whether the given labels tell more of the accuracy than the rule does, at a fair cost."""
    config, given = setup.config, setup.data.given
    if given is None or not (config.estimate and config.freeze_backbone):
        return False
    return len(given.rows) >= (LEAST_CHECKED if result.chosen.estimate is None else LEAST_SAMPLES)


def _checked_by_labels(setup: Setup, result: Result, chooser: Chooser) -> Result:
    """Score the rows that the user labelled, each by a whole run that lacks its label."""
    given = setup.data.given
    assert given is not None
    logger.info("Checking the model on the given labels, in %d more runs.", FOLDS)
    folds, classes = given.labels.argsort(stable=True).argsort() % FOLDS, given.labels.clone()
    names = result.chosen.model.classes
    probabilities = result.chosen.scores.new_zeros(len(classes), len(names))
    for fold in range(FOLDS):
        hidden = (folds == fold).numpy()
        others = GivenLabels(given.rows[~hidden], given.labels[~hidden])
        with at_level("wilds_icon", logging.WARNING):
            run, _ = _train_and_choose(setup._replace(data=replace(setup.data, given=others)))
        chosen, rows = with_thresholds(run, setup.config.wanted_recall).chosen, given.rows[hidden]
        probabilities[hidden], classes[hidden] = chosen.scores[rows], chosen.predictions[rows]
    estimate = chooser.checked_by_labels(result.chosen, given, probabilities.argmax(1))
    scores = class_scores(probabilities, given.labels.numpy(), names, classes)
    result = result._replace(findings=result.findings._replace(given_scores=scores))
    return result.with_chosen(result.chosen._replace(estimate=estimate))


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
