"""The built-in loop: train, evaluate every split, save; once for each epoch."""

import logging
from collections.abc import Mapping
from functools import partial
from itertools import repeat
from typing import Any

from accelerate import Accelerator
from accelerate.utils import send_to_device
from torch import Tensor
from tqdm import tqdm

from wilds_icon.config import TrainConfig
from wilds_icon.data.collation import join
from wilds_icon.data.datasets import Datasets
from wilds_icon.data.loaders import truth_of
from wilds_icon.data.views import build_views
from wilds_icon.engine.optimization import Schedule, build_optimizer
from wilds_icon.engine.records import Records, Result
from wilds_icon.models.backbones import build_backbone, building
from wilds_icon.recipes.resolve import resolve
from wilds_icon.tasks.classification import Classification
from wilds_icon.training.checkpoints import restore_training, save_training
from wilds_icon.training.folder import RunFolder
from wilds_icon.training.inference import apply_to_all
from wilds_icon.training.learner import Learner
from wilds_icon.training.monitor import require_finite

logger = logging.getLogger(__name__)


class BuiltinLoop:
    """The loop that needs no checkout."""

    def configure(self, flags: Mapping[str, Any]) -> TrainConfig:
        return resolve(flags)

    def check(self, config: TrainConfig, datasets: Datasets) -> None:
        Trainer(config, datasets).learner.check()

    def run(self, config: TrainConfig, datasets: Datasets) -> None:
        trainer = Trainer(config, datasets)
        with trainer.records.logging():
            if config.eval_only:
                trainer.evaluate_checkpoint()
            else:
                trainer.fit()


class Trainer:
    """One run. Building it writes nothing."""

    def __init__(self, config: TrainConfig, datasets: Datasets) -> None:
        self.config = config
        self.folder = RunFolder(config)
        self.records = Records(self.folder)
        # The network casts its own backbone, so that precision is the same in both loops.
        self.accelerator = Accelerator(mixed_precision="no", gradient_accumulation_steps=1)
        with building(config.model):  # the views of text fetch the model's tokeniser
            views = build_views(config, datasets.labeled)
        self.learner = Learner(
            config,
            datasets.subsets(config),
            views,
            partial(build_backbone, config.model, config.model_kwargs),
            self.accelerator.device,
        )
        optimizer = build_optimizer(config, self.learner.network)
        self.schedule = Schedule(config, optimizer, self.learner.n_steps)
        self.optimizer = self.accelerator.prepare(optimizer)

    def fit(self) -> None:
        config = self.config
        state = self.learner, self.optimizer, self.schedule.scheduler
        first_epoch, best = 0, None
        if self.folder.resumes:
            last_epoch, best = restore_training(self.folder.checkpoint("last"), *state)
            first_epoch = last_epoch + 1
            logger.info("Resuming from epoch %d.", first_epoch)
        for epoch in range(first_epoch, config.n_epochs):
            results = {"train": self.train_epoch(epoch)}
            results |= {split: self.evaluate(split, epoch) for split in self.splits_to_evaluate()}
            self.schedule.after_epoch({split: result.metrics for split, result in results.items()})

            score = float(results["val"].metrics[config.val_metric])
            is_best = best is None or (
                score < best if config.val_metric_decreasing else score > best
            )
            best = score if best is None or is_best else best
            self.records.write_metrics(epoch, results, self.learner.monitor.latest, is_best)
            for name in self.records.names(epoch, is_best):
                self.records.write_predictions(name, results)
                save_training(self.folder.checkpoint(name), *state, epoch, best)

    def train_epoch(self, epoch: int) -> Result:
        config, learner = self.config, self.learner
        learner.start_epoch(epoch)
        learner.network.train()
        targets = iter(learner.target_loader) if learner.target_loader else repeat(None)
        outputs, rows = [], []
        quiet = not config.progress_bar
        sources = tqdm(learner.source_loader, f"Epoch {epoch}", leave=False, disable=quiet)
        for count, source in enumerate(sources, 1):
            loss = learner.step(source, next(targets))
            # As in WILDS, the gradients of accumulated batches are summed, not averaged.
            self.accelerator.backward(loss.total)
            if count % config.gradient_accumulation_steps == 0 or count == learner.n_batches:
                if config.max_grad_norm:
                    self.accelerator.clip_grad_norm_(
                        learner.network.parameters(), config.max_grad_norm
                    )
                self.optimizer.step()
                self.optimizer.zero_grad()
                self.schedule.after_step()
            outputs.append(loss.source_outputs)
            rows += (
                source.rows.tolist()
            )  # a worker's tensor would hold a file open while we kept it
        require_finite("weights", learner.network.state_dict().values(), epoch)
        return self._score("train", send_to_device(join(outputs), "cpu"), rows, epoch)

    def evaluate(self, split: str, epoch: int) -> Result:
        network, subset = self.learner.network, self.learner.subsets.splits[split]
        batches = self.learner.loaders.in_order(subset, "plain", labelled=True)
        title, progress_bar = f"Evaluating {split}", self.config.progress_bar
        outputs = apply_to_all(network, network, batches, title, progress_bar)
        return self._score(split, outputs, slice(None), epoch)

    def evaluate_checkpoint(self) -> None:
        path = self.folder.checkpoint_to_evaluate()
        epoch, _ = restore_training(path, self.learner, self.optimizer, None)
        results = {split: self.evaluate(split, epoch) for split in self.splits_to_evaluate()}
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
