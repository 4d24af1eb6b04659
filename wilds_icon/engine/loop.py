"""The built-in loop: train, evaluate every split, save; once for each epoch."""

import logging
from collections.abc import Mapping
from contextlib import closing, nullcontext
from functools import partial
from itertools import repeat
from typing import Any

from torch import Tensor
from torch.nn.utils import clip_grad_norm_
from tqdm import tqdm

from wilds_icon import processes
from wilds_icon.config import TrainConfig
from wilds_icon.data.collation import join
from wilds_icon.data.datasets import Datasets
from wilds_icon.data.loaders import truth_of
from wilds_icon.data.views import build_views
from wilds_icon.devices import to_device
from wilds_icon.engine.optimization import Schedule, build_optimizer
from wilds_icon.engine.records import Records, Result
from wilds_icon.models.backbones import build_backbone, building
from wilds_icon.recipes.resolve import resolve
from wilds_icon.stopwatch import lap, timed
from wilds_icon.tasks.classification import Classification
from wilds_icon.training.checkpoints import require_classifier, restore_training, save_training
from wilds_icon.training.folder import RunFolder
from wilds_icon.training.inference import apply_to_all
from wilds_icon.training.learner import Learner
from wilds_icon.training.monitor import require_finite
from wilds_icon.training.selection import epoch_score
from wilds_icon.training.stopping import Keeper

logger = logging.getLogger(__name__)


class BuiltinLoop:
    """The loop that needs no checkout."""

    def configure(self, flags: Mapping[str, Any]) -> TrainConfig:
        return resolve(flags)

    def check(self, config: TrainConfig, datasets: Datasets) -> None:
        trainer = Trainer(config, datasets)
        trainer.learner.check()
        if config.eval_only:
            require_classifier(trainer.folder.checkpoint_to_evaluate(), trainer.learner)

    def run(self, config: TrainConfig, datasets: Datasets) -> None:
        trainer = Trainer(config, datasets)
        with (
            closing(trainer.learner.monitor),
            trainer.records.logging() if processes.rank() == 0 else nullcontext(),
        ):
            if config.eval_only:
                trainer.evaluate_checkpoint()
            else:
                trainer.fit()


class Trainer:
    """One run, in one process or in each of several. Building it writes nothing."""

    def __init__(self, config: TrainConfig, datasets: Datasets) -> None:
        self.config = config
        self.folder = RunFolder(config)
        self.records = Records(self.folder)
        with building(config.model):  # the views of text fetch the model's tokeniser
            views = build_views(config, datasets.labeled)
        self.learner = Learner(
            config,
            datasets.subsets(config),
            views,
            partial(build_backbone, config.model, config.model_kwargs),
            processes.connect(),
        )
        self.optimizer = build_optimizer(config, self.learner.network)
        self.schedule = Schedule(config, self.optimizer, self.learner.schedule_steps)
        self.keeper = Keeper(config.checkpoint_minutes, self._save_last)
        self.last_epoch = -1
        self.best: float | None = None
        # While an epoch is under way: its rows of S so far, and the outputs on each batch.
        self.seen: dict[str, list[Any]] | None = None

    def fit(self) -> None:
        learner = self.learner
        if self.folder.resumes:
            self.last_epoch, self.best, seen = restore_training(
                self.folder.checkpoint("last"), learner, self.optimizer, self.schedule.scheduler
            )
            self.seen = to_device(seen, learner.device)
            logger.info(
                "Resuming from epoch %d, batch %d.", self.last_epoch + 1, learner.position.done
            )
        for epoch in range(self.last_epoch + 1, self.config.n_epochs):
            if self.seen is None:
                refreshed = learner.start_epoch(epoch)
                self.seen = {"rows": [], "outputs": []}
                if refreshed:
                    self.keeper.save()
            with self.keeper.changing():
                self.train_epoch(epoch, self.seen)
            with self.keeper.reading():
                require_finite("weights", learner.network.state_dict().values(), epoch)
                outputs = to_device(join(self.seen["outputs"]), "cpu")
                results = {"train": self._score("train", outputs, self.seen["rows"], epoch)}
                results |= {name: self.evaluate(name, epoch) for name in self.splits_to_evaluate()}
            with self.keeper.changing():
                self._end_epoch(epoch, results)

    @timed("training", "train")
    def train_epoch(self, epoch: int, seen: dict[str, list[Any]]) -> None:
        config, learner, position = self.config, self.learner, self.learner.position
        learner.network.train()
        targets = iter(learner.target_loader) if learner.target_loader else repeat(None)
        quiet = not config.progress_bar or processes.rank() > 0
        for source in tqdm(
            learner.source_loader,
            f"Epoch {epoch}",
            leave=False,
            disable=quiet,
            initial=position.done,
        ):
            loss = learner.step(source, next(targets))
            loss.total.backward()  # as in WILDS, accumulated gradients are summed, not averaged
            seen["outputs"].append(loss.source_outputs)
            seen["rows"] += source.rows.tolist()  # a worker's tensor would hold a file open
            is_last = position.done == learner.n_batches
            if is_last or position.done % config.gradient_accumulation_steps == 0:
                self.update()
                self.keeper.between_steps()
            lap()

    def update(self) -> None:
        network = self.learner.network
        processes.average_gradients(network)
        if self.config.max_grad_norm:
            clip_grad_norm_(network.parameters(), self.config.max_grad_norm)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.schedule.after_step()

    def _end_epoch(self, epoch: int, results: Mapping[str, Result]) -> None:
        config, best = self.config, self.best
        self.schedule.after_epoch({split: result.metrics for split, result in results.items()})
        score = epoch_score(results["val"].metrics[config.val_metric], config, epoch)
        is_best = best is None or (score < best if config.val_metric_decreasing else score > best)
        self.last_epoch, self.best, self.seen = epoch, score if is_best else best, None

        def write() -> None:
            self.records.write_metrics(epoch, results, self.learner.monitor.latest, is_best)
            for name in self.records.names(epoch, is_best):
                self.records.write_predictions(name, results)
                if name != "last":
                    self._save(name)

        processes.on_main(write)
        self.keeper.save()  # once this exists, a resumed run will not repeat the epoch

    def _save_last(self) -> None:
        if self.config.save_last:
            self._save("last")

    def _save(self, name: int | str) -> None:
        if self.seen and self.seen["outputs"]:  # one large tensor is saved faster than many
            self.seen["outputs"][:] = [join(self.seen["outputs"])]
        state = self.learner, self.optimizer, self.schedule.scheduler
        save_training(self.folder.checkpoint(name), *state, self.last_epoch, self.best, self.seen)

    def evaluate(self, split: str, epoch: int) -> Result:
        network, subset = self.learner.network, self.learner.subsets.splits[split]
        batches = self.learner.loaders.in_order(subset, "plain", labelled=True)
        title, progress_bar = f"Evaluating {split}", self.config.progress_bar
        with timed("evaluation", split):
            outputs = apply_to_all(network, network, batches, title, progress_bar)
            return self._score(split, outputs, slice(None), epoch)

    def evaluate_checkpoint(self) -> None:
        path = self.folder.checkpoint_to_evaluate()
        epoch = restore_training(path, self.learner, self.optimizer, None).epoch
        results = {split: self.evaluate(split, epoch) for split in self.splits_to_evaluate()}
        if processes.rank() > 0:
            return
        self.records.write_metrics(epoch, results, {}, is_best=False)
        self.records.write_predictions(epoch, results)
        if self.config.eval_epoch is None and self.config.save_best:
            self.records.write_predictions("best", results)

    def splits_to_evaluate(self) -> list[str]:
        config, splits = self.config, self.learner.subsets.splits
        wanted = splits if config.evaluate_all_splits else config.eval_splits
        return [split for split in dict.fromkeys(["val", *wanted]) if split != "train"]

    def _score(self, split: str, outputs: Any, rows: Any, epoch: int) -> Result:
        """WILDS scores classes, and the raw outputs of any other task."""
        if isinstance(outputs, Tensor):
            require_finite("outputs", [outputs], epoch)
        task, subset = self.learner.task, self.learner.subsets.splits[split]
        predictions = task.predict(outputs) if type(task) is Classification else outputs
        metrics, text = subset.eval(predictions, *truth_of(subset, rows))
        return Result(predictions, metrics, text)
