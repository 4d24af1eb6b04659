"""What `fit` evaluates and keeps for `adapt` and `classic`. docs/formats.md has the files."""

import logging
from collections.abc import Callable
from typing import Any

from torch import Tensor

from wilds_icon import processes
from wilds_icon.data.shift import TARGET
from wilds_icon.judging.scoring import metrics
from wilds_icon.judging.selection import agreement, chosen_epoch, clusters_of
from wilds_icon.models.weights import read_checkpoint
from wilds_icon.storage.adapt_folder import AdaptFolder
from wilds_icon.storage.files import write_rows
from wilds_icon.storage.saving import save
from wilds_icon.training.learner import Learner
from wilds_icon.training.monitor import require_finite
from wilds_icon.training.optimization import adapt_optimization
from wilds_icon.training.passes import classify_all

logger = logging.getLogger(__name__)


class AdaptStore:
    """Keeps each epoch's scores (`history`) and classes for T, and the chosen weights (`best`).

    `for_the_log` gives more columns of epochs.csv from an epoch's classes for T. They choose
    nothing, so it may read T's labels.
    """

    def __init__(
        self,
        folder: AdaptFolder,
        learner: Learner,
        for_the_log: Callable[[Tensor], dict[str, float]],
    ) -> None:
        self.folder, self.learner, self.for_the_log = folder, learner, for_the_log
        self.optimization = adapt_optimization(folder.config, learner.network, learner.n_steps)
        self.history: list[dict[str, float]] = []
        self.predictions: list[Tensor] = []
        self.best: dict[str, Tensor] = {}
        learner.load_best = self.load_best
        self._parts: dict[str, Any] = {
            "objective": learner.objective,
            "optimizer": self.optimization.optimizer,
            "schedule": self.optimization.scheduler,
        }

    @property
    def chosen_epoch(self) -> int:
        return chosen_epoch(self.history, self.folder.config.select)

    def load_best(self) -> None:
        self.learner.network.load_state_dict(self.best)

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

    def note(self, rows: Tensor, outputs: Any) -> None:
        """Keep nothing: S is scored on its held-out rows alone."""

    def evaluate(self, epoch: int) -> tuple[dict[str, float], Tensor]:
        """Return the epoch's scores, and its classes for T."""
        network, shift = self.learner.network, self.learner.shift
        title = self.learner.title("Evaluating T")
        features, probabilities = classify_all(
            network, shift.domain(TARGET), aligned=True, title=title
        )
        require_finite("outputs", [probabilities], epoch)
        predictions, count = probabilities.argmax(1), shift.task.n_outputs
        scores = processes.on_main(
            lambda: {"ami": agreement(predictions.numpy(), clusters_of(features, count))}
        )
        if len(shift.held_out):
            scores["source_val"] = metrics(*self.held_out_classes())["acc_avg"]
        return scores, predictions.short()

    def held_out_classes(self) -> tuple[Any, Any]:
        """Return the predicted and the true classes of S's held-out rows."""
        network, shift = self.learner.network, self.learner.shift
        labels = shift.source.labels[shift.held_out].numpy()
        if not len(labels):
            return labels, labels
        _, probabilities = classify_all(network, shift.source, shift.held_out, aligned=False)
        return probabilities.argmax(1).numpy(), labels

    def record(self, epoch: int, results: tuple[dict[str, float], Tensor]) -> None:
        learner, (scores, predictions) = self.learner, results
        self.history.append(scores)
        self.predictions.append(predictions)
        if self.chosen_epoch == epoch:
            self.best = {k: x.to("cpu", copy=True) for k, x in learner.network.state_dict().items()}
        processes.on_main(self._write_epochs)
        learner.monitor.write_scores("val", scores, learner.steps_done)
        figures = {
            "loss": learner.monitor.latest["objective"],
            **scores,
            **self.for_the_log(predictions),
        }
        logger.info("Epoch %2d  %s", epoch, "  ".join(f"{k} {x:.3f}" for k, x in figures.items()))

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
