"""Trains one model of a run, and gathers what it has to say about S and T."""

import logging
from collections.abc import Mapping
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from wilds_icon import processes
from wilds_icon.adapting import evidence
from wilds_icon.adapting.alignment import sampled_rows
from wilds_icon.adapting.assembly import build_trainer, default_passes
from wilds_icon.adapting.batches import Inputs
from wilds_icon.adapting.config import AdaptConfig
from wilds_icon.adapting.folder import AdaptFolder
from wilds_icon.adapting.scoring import metrics
from wilds_icon.adapting.selection import chosen_epoch
from wilds_icon.adapting.trainer import Trainer
from wilds_icon.adapting.verdict import Start
from wilds_icon.errors import DivergedError
from wilds_icon.inputs.shift import Answers, Shift
from wilds_icon.models.classifier import Classifier
from wilds_icon.training.files import write_rows
from wilds_icon.training.stopping import Keeper

logger = logging.getLogger(__name__)


class Outcome(NamedTuple):
    """The model of the chosen epoch, on the CPU, and its outputs. `by_epoch` has T's classes."""

    model: Classifier
    epoch: int
    by_epoch: list[Tensor]
    probabilities: Tensor
    held_out: tuple[Tensor, Any]
    evidence: Mapping[str, Any]


def starting_features(
    config: AdaptConfig, model: Classifier, shift: Shift, inputs: tuple[Inputs, Inputs]
) -> Start:
    """What the verdict needs of a model that has not been trained yet."""
    passes = default_passes(config.workers, config.progress_bar)
    backbone = nn.Identity() if config.freeze_backbone else model.to(passes.device)[0]
    source, target = inputs
    source_rows, target_rows = sampled_rows(shift.labels), sampled_rows(np.zeros(len(target)))
    return Start(
        passes(backbone, source, source_rows)[0],
        torch.from_numpy(shift.labels[source_rows]),
        passes(backbone, target, target_rows)[0],
        target_rows,
    )


def train_stage(
    folder: AdaptFolder,
    model: Classifier,
    shift: Shift,
    inputs: tuple[Inputs, Inputs],
    answers: Answers,
) -> Outcome:
    """`answers` only score each epoch for the log."""
    config, (source, target) = folder.config, inputs
    trainer = build_trainer(config, model, source, shift.labels, target)
    if folder.resumes:
        trainer.load_state_dict(folder.state())
        logger.info("Resuming from epoch %d, step %d.", len(trainer.history), trainer.steps_done)
    elif config.resume:
        logger.info("There is nothing to resume in %s, so the run starts.", folder.path)
    logger.info("%s: %d steps on %s.", config.algorithm, trainer.n_steps, trainer.network.device)
    with closing(trainer.monitor):
        _fit(folder, trainer, answers)

    trainer.network.load_state_dict(trainer.best)
    rows, guesses = trainer.held_out, torch.empty(0)
    if len(rows):
        guesses = trainer.outputs(source, rows)[1].argmax(1)
    source_features, _ = trainer.outputs(source, evidence.some_rows(len(source)))
    trainer.fold_alignment()
    features, probabilities = trainer.outputs(target)
    return Outcome(
        model.cpu(),
        chosen_epoch(trainer.history, config.select),
        trainer.predictions,
        probabilities,
        (guesses, shift.labels[rows]),
        evidence.gather(shift, answers, source_features, features, probabilities),
    )


def _fit(folder: AdaptFolder, trainer: Trainer, answers: Answers) -> None:
    config = folder.config

    def write_epochs() -> list[dict[str, float]]:
        rows = [{"epoch": epoch, **scores} for epoch, scores in enumerate(trainer.history)]
        for row, predictions in zip(rows, trainer.predictions, strict=True):
            if scored := metrics(predictions, answers.labels):
                row["target"] = scored[config.metric]
        write_rows(folder.epochs, rows)
        return rows

    keeper = Keeper(config.checkpoint_minutes, lambda: folder.save(trainer.state_dict()))
    try:
        for epoch in trainer.epochs(keeper):
            row = processes.on_main(write_epochs)[epoch]
            figures = {"loss": trainer.monitor.latest["objective"], **row}
            shown = (f"{name} {x:.3f}" for name, x in figures.items() if name != "epoch")
            logger.info("Epoch %2d  %s", epoch, "  ".join(shown))
    except DivergedError as error:
        raise DivergedError(f"{error} Try a lower --lr.") from error
    processes.on_main(write_epochs)  # a run may have been killed just before it did
