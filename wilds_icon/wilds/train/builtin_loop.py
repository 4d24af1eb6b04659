"""Runs `train` without a WILDS checkout: `fit` trains, and `TrainStore` writes WILDS' files."""

import json
import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from wilds_icon.data.inputs import join, take
from wilds_icon.runtime import processes
from wilds_icon.runtime.devices import to_device
from wilds_icon.runtime.files import append_row
from wilds_icon.runtime.stopwatch import timed
from wilds_icon.tasks.classification import Classification
from wilds_icon.training.fit import fit
from wilds_icon.training.learner import Learner
from wilds_icon.training.log import require_finite
from wilds_icon.training.optimizers import Optimization
from wilds_icon.training.passes import apply_to_all
from wilds_icon.wilds.data.datasets import Datasets
from wilds_icon.wilds.data.views import build_views
from wilds_icon.wilds.models.backbones import build_backbone, build_hub_backbone
from wilds_icon.wilds.settings.resolve import resolve
from wilds_icon.wilds.settings.train import TrainConfig
from wilds_icon.wilds.train.checkpoints import (
    epoch_score,
    restore_training,
    save_training,
    write_predictions,
)
from wilds_icon.wilds.train.folder import TrainFolder
from wilds_icon.wilds.train.learner import build_train_learner, check_learner, wilds_optimization

logger = logging.getLogger(__name__)


class SplitResult(NamedTuple):
    """One split's predictions, and WILDS' metrics of them, as numbers and in words."""

    predictions: Any
    metrics: dict[str, float]
    text: str


class TrainStore:
    """Evaluates each epoch with WILDS' metrics, and keeps them in files with WILDS' names.

    `score` is the data set's `eval`, which takes predictions, labels and metadata.
    """

    def __init__(
        self,
        config: TrainConfig,
        learner: Learner,
        optimization: Optimization,
        score: Callable[..., tuple[dict[str, float], str]],
    ) -> None:
        self.config, self.learner, self.optimization = config, learner, optimization
        self.folder, self.score = TrainFolder(config), score
        self._state = config, learner, optimization.optimizer, optimization.scheduler
        self.last_epoch = -1
        self.best: float | None = None
        # The labelled rows that this epoch has trained on so far, and each batch's outputs.
        self.seen: dict[str, list[Any]] = {"rows": [], "outputs": []}

    @contextmanager
    def logging(self) -> Iterator[None]:
        """Copy the package's log, with the details that the console leaves out, to log.txt."""
        package = logging.getLogger("wilds_icon")
        with closing(logging.FileHandler(self.folder.log, encoding="utf-8")) as handler:
            package.addHandler(handler)
            try:
                logger.debug("%s\n", json.dumps(self.config.to_flags(), indent=2))
                yield
            finally:
                package.removeHandler(handler)

    def restore(self) -> int:
        if self.folder.resumes:
            path, learner = self.folder.checkpoint("last"), self.learner
            self.last_epoch, self.best, seen = restore_training(path, *self._state)
            self.seen = to_device(seen, learner.device) or self.seen
            done = learner.position.done
            logger.info("Resuming from epoch %d, batch %d.", self.last_epoch + 1, done)
        return self.last_epoch + 1

    def note(self, rows: Tensor, outputs: Any) -> None:
        self.seen["outputs"].append(outputs)
        self.seen["rows"] += rows.tolist()  # a worker's tensor would hold a file open

    def evaluate(self, epoch: int) -> dict[str, SplitResult]:
        outputs = to_device(join(self.seen["outputs"]), "cpu")
        on_train = self._result("train", outputs, self.seen["rows"], epoch)
        return {"train": on_train} | self._evaluate_splits(epoch)

    def record(self, epoch: int, results: Mapping[str, SplitResult]) -> None:
        config, best = self.config, self.best
        split, metric = config.scheduler_metric_split, config.scheduler_metric_name or ""
        self.optimization.after_epoch(lambda: results[split].metrics[metric])
        score = epoch_score(results["val"].metrics[config.val_metric], config, epoch)
        is_best = best is None or (score < best if config.val_metric_decreasing else score > best)
        self.last_epoch, self.best = epoch, score if is_best else best
        self.seen = {"rows": [], "outputs": []}
        kept: dict[int | str, bool] = {
            epoch: config.save_step is not None and (epoch + 1) % config.save_step == 0,
            "best": config.save_best and is_best,
            "last": config.save_last,
        }

        def write() -> None:
            self._write_metrics(epoch, results, is_best)
            for split, result in results.items():
                if split != "train":
                    self.learner.log.write_scores(split, result.metrics, self.learner.steps_done)
            for name in filter(kept.get, kept):
                self._write_predictions(name, results)
                if name != "last":
                    self._save(name)

        processes.on_main(write)

    def save(self) -> None:
        if self.config.save_last:
            self._save("last")

    def evaluate_checkpoint(self) -> None:
        """Evaluate a stored checkpoint, for `--eval_only`."""
        epoch = restore_training(self.folder.checkpoint_to_evaluate(), *self._state).epoch
        results = self._evaluate_splits(epoch)
        if processes.rank() == 0:
            self._write_metrics(epoch, results, is_best=False)
            self._write_predictions(epoch, results)
            if self.config.eval_epoch is None and self.config.save_best:
                self._write_predictions("best", results)

    def _save(self, name: int | str) -> None:
        if self.seen["outputs"]:  # one large tensor is saved faster than many
            self.seen["outputs"][:] = [join(self.seen["outputs"])]
        seen = self.seen if self.learner.position.under_way else None
        save_training(self.folder.checkpoint(name), *self._state, self.last_epoch, self.best, seen)

    def _evaluate_splits(self, epoch: int) -> dict[str, SplitResult]:
        config, network, splits = self.config, self.learner.network, self.learner.data.splits
        wanted, results = splits if config.evaluate_all_splits else config.eval_splits, {}
        for name in dict.fromkeys(["val", *wanted]):
            if name != "train":
                with timed("evaluation", name):
                    title = self.learner.title(f"Evaluating {name}")
                    outputs = apply_to_all(network, network, splits[name].in_order(), title)
                    results[name] = self._result(name, outputs, list(range(len(outputs))), epoch)
        return results

    def _result(self, name: str, outputs: Any, rows: Any, epoch: int) -> SplitResult:
        """Score a split's outputs. WILDS takes classes, or the raw outputs of any other task."""
        if isinstance(outputs, Tensor):
            require_finite("outputs", [outputs], epoch)
        task, split = self.learner.data.task, self.learner.data.splits[name]
        predictions = task.predict(outputs) if type(task) is Classification else outputs
        truth = take(split.labels, rows), take(split.metadata, rows)
        return SplitResult(predictions, *self.score(predictions, *truth))

    def _write_metrics(self, epoch: int, results: Mapping[str, SplitResult], is_best: bool) -> None:
        metric, terms = self.config.val_metric, self.learner.log.latest
        scores = "  ".join(f"{name} {x.metrics[metric]:.3f}" for name, x in results.items())
        loss = f"loss {terms['objective']:.3f}  " if terms else ""
        logger.info("Epoch %2d  %s%s: %s%s", epoch, loss, metric, scores, "  (best)" * is_best)
        for split, result in results.items():
            logger.debug("%s:\n%s", split, result.text)
            append_row(self.folder.metrics(split), {"epoch": epoch, **result.metrics})

    def _write_predictions(self, name: int | str, results: Mapping[str, SplitResult]) -> None:
        for split, result in results.items():
            # Training draws its batches in a random order, so WILDS keeps no predictions of it.
            if self.config.save_pred and split != "train":
                write_predictions(self.folder.predictions(split, name), result.predictions)


class BuiltinLoop:
    """Trains with our own models and views. `stages.Loop` describes its methods."""

    def configure(self, flags: Mapping[str, Any]) -> TrainConfig:
        return resolve(flags)

    def learner(self, config: TrainConfig, datasets: Datasets) -> Learner:
        views = build_views(config, datasets.labeled)
        build_model = partial(build_backbone, config.model, config.model_kwargs)
        if config.has_hub_model:
            build_model = partial(build_hub_backbone, config)
        subsets, device = datasets.subsets(config), processes.connect()
        return build_train_learner(config, subsets, views, build_model, device)

    def store(self, config: TrainConfig, datasets: Datasets) -> TrainStore:
        """Build the run's learner and optimiser, and the store that holds them."""
        learner = self.learner(config, datasets)
        optimization = wilds_optimization(config, learner.network, learner.schedule_steps)
        return TrainStore(config, learner, optimization, datasets.labeled.eval)

    def check(self, config: TrainConfig, datasets: Datasets) -> None:
        check_learner(config, self.store(config, datasets).learner)

    def run(self, config: TrainConfig, datasets: Datasets) -> None:
        store = self.store(config, datasets)
        with store.logging() if processes.rank() == 0 else nullcontext():
            if config.eval_only:
                store.evaluate_checkpoint()
            else:
                fit(store.learner, store.optimization, store, config.checkpoint_minutes)
