"""What `fit` evaluates and keeps for `adapt` and `classic`. docs/formats.md has the files."""

import logging
from collections.abc import Callable
from typing import Any

from torch import Tensor

from wilds_icon import processes
from wilds_icon.data.labels import decisions
from wilds_icon.data.shift import TARGET
from wilds_icon.judging.scoring import metrics
from wilds_icon.judging.selection import agreement, chosen_epoch, clusters_of
from wilds_icon.models.weights import read_checkpoint
from wilds_icon.settings.adapt import AdaptConfig, main_metric
from wilds_icon.storage.adapt_folder import AdaptFolder
from wilds_icon.storage.files import write_rows
from wilds_icon.storage.saving import save
from wilds_icon.training.learner import Learner
from wilds_icon.training.monitor import require_finite
from wilds_icon.training.optimization import adapt_optimization
from wilds_icon.training.passes import classify_all

logger = logging.getLogger(__name__)


class MemoryStore:
    """Keeps each epoch's scores (`history`) and predictions for T, and the chosen weights (`best`).

    `for_the_log` gives more figures for the log from an epoch's predictions for T. They choose
    nothing, so it may read T's labels.
    """

    def __init__(
        self,
        config: AdaptConfig,
        learner: Learner,
        for_the_log: Callable[[Tensor], dict[str, float]],
    ) -> None:
        self.config, self.learner, self.for_the_log = config, learner, for_the_log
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
        """Keep nothing: S is scored on its held-out rows alone."""

    def evaluate(self, epoch: int) -> tuple[dict[str, float], Tensor]:
        """Return the epoch's scores, and its predictions for T."""
        network, shift, config = self.learner.network, self.learner.shift, self.config
        title = self.learner.title("Evaluating T")
        features, outputs = classify_all(
            network, shift.domain(TARGET), aligned=True, title=title, task=shift.task
        )
        require_finite("outputs", [outputs], epoch)
        predictions, scores = decisions(outputs, config.task), {}
        if config.classifies:
            predictions = predictions.short()
        is_wanted = config.select == "ami" or config.algorithm != "ERM"
        if config.classifies and ("ami" in self.history[0] if self.history else is_wanted):
            count = shift.task.n_outputs
            scores["ami"] = processes.on_main(
                lambda: agreement(predictions.numpy(), clusters_of(features, count))
            )
        if len(shift.held_out):
            metric = main_metric(config.task, per_class=False)
            scores["source_val"] = metrics(*self.held_out_predictions())[metric]
        return scores, predictions

    def held_out_predictions(self) -> tuple[Any, Any]:
        """Return the predictions for S's held-out rows, and their labels."""
        network, shift = self.learner.network, self.learner.shift
        labels = shift.source.labels[shift.held_out].numpy()
        _, outputs = classify_all(
            network, shift.source, shift.held_out, aligned=False, task=shift.task
        )
        return decisions(outputs, self.config.task).numpy(), labels

    def record(self, epoch: int, results: tuple[dict[str, float], Tensor]) -> None:
        learner, (scores, predictions) = self.learner, results
        self.history.append(scores)
        self.predictions.append(predictions)
        if self.chosen_epoch == epoch:
            self.best = {k: x.to("cpu", copy=True) for k, x in learner.network.state_dict().items()}
        learner.monitor.write_scores("val", scores, learner.steps_done)
        figures = {
            "loss": learner.monitor.latest["objective"],
            **scores,
            **self.for_the_log(predictions),
        }
        logger.info("Epoch %2d  %s", epoch, "  ".join(f"{k} {x:.3f}" for k, x in figures.items()))


class AdaptStore(MemoryStore):
    """Also writes epochs.csv and the checkpoint, and resumes from it."""

    def __init__(
        self,
        folder: AdaptFolder,
        learner: Learner,
        for_the_log: Callable[[Tensor], dict[str, float]],
    ) -> None:
        super().__init__(folder.config, learner, for_the_log)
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
        done = (steps - epoch * learner.steps_per_epoch) * learner.plan.accumulation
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
            "heads_trained": learner.position.under_way and learner.plan.head_first_steps > 0,
            "history": self.history,
            "predictions": self.predictions,
            "best": self.best,
            "pseudo_labels": learner.pseudo_labels,
        }
        content = {"state_dict": learner.network.state_dict(), "training": state}
        save(self.folder.checkpoint, content, keep_previous=True)

    def _write_epochs(self) -> None:
        epochs = enumerate(zip(self.history, self.predictions, strict=True))
        rows = [{"epoch": n, **scores, **self.for_the_log(found)} for n, (scores, found) in epochs]
        if rows:
            write_rows(self.folder.epochs, rows)
