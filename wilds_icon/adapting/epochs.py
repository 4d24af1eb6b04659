"""Scores each epoch of a run, chooses one, and keeps the checkpoint. This is `fit`'s `Store`."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from wilds_icon.config.adapt import AdaptConfig, main_metric
from wilds_icon.data.batches import TARGET
from wilds_icon.data.labels import decisions
from wilds_icon.judging.scoring import agreement, chosen_epoch, clusters_of, metrics
from wilds_icon.runs.adapt_folder import AdaptFolder
from wilds_icon.runs.checkpoints import read_checkpoint, save_checkpoint
from wilds_icon.runtime import processes
from wilds_icon.runtime.files import write_rows
from wilds_icon.training.learner import Learner
from wilds_icon.training.log import require_finite
from wilds_icon.training.optimizers import adapt_optimization
from wilds_icon.training.passes import classify_all

# Takes predictions for the new data, and returns figures by name.
Scorer = Callable[[Tensor], dict[str, float]]

logger = logging.getLogger(__name__)


class EpochHistory:
    """Keeps each epoch's scores, its predictions for the new data, and the chosen weights.

    `score_hidden` adds figures to the log. They choose nothing, so it may read hidden labels.
    """

    def __init__(self, config: AdaptConfig, learner: Learner, score_hidden: Scorer) -> None:
        self.config, self.learner, self.score_hidden = config, learner, score_hidden
        self.task = "classification" if config.classifies else config.task
        self.optimization = adapt_optimization(config, learner.network, learner.n_steps)
        self.history: list[dict[str, float]] = []
        self.predictions: list[Tensor] = []
        self.best: dict[str, Tensor] = {}
        learner.load_best = self.load_best

    @property
    def chosen_epoch(self) -> int:
        return chosen_epoch(self.history, self.config.select)

    def load_best(self) -> None:
        self.learner.network.load_state_dict(self.best)

    def restore(self) -> int:
        return 0

    def save(self) -> None:
        """Write nothing."""

    def note(self, rows: Tensor, outputs: Any) -> None:
        """Keep nothing: the labelled data is scored on its held-out rows alone."""

    def evaluate(self, epoch: int) -> tuple[dict[str, float], Tensor]:
        """Return the epoch's scores, and its predictions for the new data."""
        network, data = self.learner.network, self.learner.data
        scores, predictions = self._on_new_data(epoch) if data.target else ({}, torch.zeros(0))
        if len(rows := data.held_out):
            _, outputs = classify_all(network, data.source, rows, aligned=False, task=data.task)
            found, labels = decisions(outputs, self.task).numpy(), data.source.labels[rows].numpy()
            metric = main_metric(self.task, per_class=False)
            scores["source_val"] = metrics(found, labels, self.task)[metric]
        return scores, predictions

    def _on_new_data(self, epoch: int) -> tuple[dict[str, float], Tensor]:
        network, data, config = self.learner.network, self.learner.data, self.config
        title = self.learner.title("Evaluating the new data")
        features, outputs = classify_all(
            network, data.domain(TARGET), aligned=True, title=title, task=data.task
        )
        require_finite("outputs", [outputs], epoch)
        predictions = decisions(outputs, self.task)
        if not config.classifies:
            return {}, predictions
        predictions, count = predictions.short(), data.task.n_outputs
        is_wanted = config.select == "ami" or config.algorithm != "ERM"
        if not ("ami" in self.history[0] if self.history else is_wanted):
            return {}, predictions
        ami = processes.on_main(
            lambda: agreement(predictions.numpy(), clusters_of(features, count))
        )
        return {"ami": ami}, predictions

    def record(self, epoch: int, results: tuple[dict[str, float], Tensor]) -> None:
        learner, (scores, predictions) = self.learner, results
        self.history.append(scores)
        self.predictions.append(predictions)
        if self.chosen_epoch == epoch:
            self.best = {k: x.to("cpu", copy=True) for k, x in learner.network.state_dict().items()}
        learner.log.write_scores("val", scores, learner.steps_done)
        figures = {
            "loss": learner.log.latest["objective"],
            **scores,
            **self.score_hidden(predictions),
        }
        logger.info("Epoch %2d  %s", epoch, "  ".join(f"{k} {x:.3f}" for k, x in figures.items()))


class SavedEpochHistory(EpochHistory):
    """Also writes epochs.csv and the checkpoint, and resumes from it."""

    def __init__(
        self,
        folder: AdaptFolder,
        learner: Learner,
        score_hidden: Scorer,
    ) -> None:
        super().__init__(folder.config, learner, score_hidden)
        self.folder = folder
        self._parts: dict[str, Any] = {
            "objective": learner.objective,
            "optimizer": self.optimization.optimizer,
            "schedule": self.optimization.scheduler,
        }

    def record(self, epoch: int, results: tuple[dict[str, float], Tensor]) -> None:
        super().record(epoch, results)
        processes.on_main(self._write_epochs)

    def restore(self) -> int:
        folder, learner = self.folder, self.learner
        if not folder.resumes:
            return 0
        checkpoint = read_checkpoint(folder.checkpoint)
        state = checkpoint["training"]
        learner.network.load_state_dict(checkpoint["state_dict"])
        for name, part in self._parts.items():
            part.load_state_dict(state[name])
        self.history, self.predictions, self.best = (
            state["history"],
            state["predictions"],
            state["best"],
        )
        learner.pseudo_labels = state.get("pseudo_labels")
        epoch, steps = len(self.history), state["steps_done"]
        done = (steps - epoch * learner.steps_per_epoch) * learner.settings.accumulation
        if done or state["embeddings"] or state.get("heads_trained"):
            learner.continue_epoch(epoch, state | {"batches": done})
        logger.info("Resuming from epoch %d, step %d.", epoch, steps)
        processes.on_main(self._write_epochs)
        return epoch

    def save(self) -> None:
        learner, progress = self.learner, self.learner.progress()
        state = {name: part.state_dict() for name, part in self._parts.items()} | {
            "monitor": progress["monitor"],
            "steps_done": progress["steps"],
            "embeddings": progress["embeddings"] if learner.position.under_way else [],
            "heads_trained": learner.position.under_way and learner.settings.head_first_steps > 0,
            "history": self.history,
            "predictions": self.predictions,
            "best": self.best,
            "pseudo_labels": learner.pseudo_labels,
        }
        content = {"state_dict": learner.network.state_dict(), "training": state}
        save_checkpoint(self.folder.checkpoint, content, keep_previous=True)

    def _write_epochs(self) -> None:
        epochs = enumerate(zip(self.history, self.predictions, strict=True))
        rows = [{"epoch": n, **scores, **self.score_hidden(found)} for n, (scores, found) in epochs]
        if rows:
            write_rows(self.folder.epochs, rows)
