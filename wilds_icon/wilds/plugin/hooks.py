"""Defines ICON as a WILDS algorithm, and the hooks that join it to a checkout's `main()`.

This module imports from the checkout, which must be active.
"""

import inspect
import math
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import run_expt
import train
import wilds
from algorithms.algorithm import Algorithm
from algorithms.single_model_algorithm import SingleModelAlgorithm
from configs.supported import algo_log_metrics
from losses import initialize_loss
from torch import Tensor
from wilds.datasets.unlabeled.wilds_unlabeled_dataset import WILDSUnlabeledDataset

from wilds_icon.data.batches import Batch
from wilds_icon.errors import UserError, as_user_error
from wilds_icon.runs.checkpoints import numpy_scalars_allowed, read_checkpoint, weights_in
from wilds_icon.runtime.devices import to_device
from wilds_icon.runtime.overrides import patched
from wilds_icon.runtime.seeds import random_states, set_random_states
from wilds_icon.runtime.stopwatch import lap, timed
from wilds_icon.training.learner import Learner
from wilds_icon.training.log import diverged, require_finite
from wilds_icon.wilds.data.datasets import Datasets, Subsets
from wilds_icon.wilds.data.training_data import check_group_batches
from wilds_icon.wilds.models.backbones import LAST_LAYERS
from wilds_icon.wilds.models.weights import copy_exactly
from wilds_icon.wilds.plugin.additions import build_parts, checkout_views, load_model
from wilds_icon.wilds.plugin.workers import loaders_for_any_start_method
from wilds_icon.wilds.settings.train import TrainConfig
from wilds_icon.wilds.train.checkpoints import (
    epoch_and_best,
    epoch_score,
    restore_training,
    save_in_wilds_format,
    save_training,
)
from wilds_icon.wilds.train.folder import TrainFolder, locate
from wilds_icon.wilds.train.learner import build_train_learner, wilds_optimizer


class ICON(SingleModelAlgorithm):
    """Leaves the optimiser, the schedule and the logs to WILDS. The `Learner` gives the loss."""

    def __init__(
        self, config: Namespace, learner: Learner, grouper: Any, optimizer: Any = None
    ) -> None:
        if optimizer is not None:  # WILDS builds one only for an algorithm that has none
            self.optimizer = optimizer
        with as_user_error("Cannot build the optimiser or its schedule from these flags"):
            super().__init__(
                config=config,
                model=learner.network,
                grouper=grouper,
                loss=initialize_loss(config.loss_function, config),
                metric=algo_log_metrics[config.algo_log_metric],
                n_train_steps=learner.schedule_steps,
            )
        if optimizer is not None and self.optimizer is not optimizer:
            raise UserError(
                "This checkout builds its own optimiser, so it cannot honour --layer_decay or "
                "--backbone_lr_share. Set both to 1, or use --loop builtin."
            )
        self.learner = learner

    def train(self, mode: bool = True) -> None:
        super().train(mode)
        self.logged_fields = ["objective", *(self.learner.icon.terms if mode else ())]

    def process_batch(self, batch: Any, unlabeled_batch: Batch | None = None) -> dict[str, Any]:
        """Run one batch: the learner's in training, and WILDS' own (x, y, metadata) otherwise."""
        if self.is_training:
            loss = self.learner.step(batch, unlabeled_batch)
            labels, metadata = batch.labels, batch.metadata
            results = {name: term.detach() for name, term in loss.terms.items()}
            results |= {"y_pred": loss.source_outputs, "icon_total": loss.total}
        else:
            inputs, labels, metadata = batch
            results = {"y_pred": self.model(inputs.to(self.device))}
        groups = self.grouper.metadata_to_group(metadata).to(self.device)
        labels = to_device(labels, self.device)
        return results | {"y_true": labels, "g": groups, "metadata": metadata}

    def objective(self, results: dict[str, Any]) -> Tensor:
        if self.is_training:
            return results["icon_total"]
        return self.loss.compute(results["y_pred"], results["y_true"], return_dict=False)


def build_icon(config: TrainConfig, namespace: Namespace, subsets: Subsets) -> ICON:
    """Build the algorithm with the checkout's own model and transforms."""
    views = checkout_views(namespace, subsets.splits["train"].dataset)
    build_model = partial(build_parts, namespace)
    learner = build_train_learner(config, subsets, views, build_model, namespace.device)
    optimizer = wilds_optimizer(config, learner.network) if config.has_graded_rates else None
    return ICON(namespace, learner, subsets.grouper, optimizer)


def namespace_of(config: TrainConfig) -> Namespace:
    """Turn a config into the namespace that WILDS' code reads."""
    flags = config.to_flags() | {"resume": TrainFolder(config).resumes}
    if not config.needs_target:
        flags["unlabeled_split"] = None
    if not config.eval_only:
        # Each epoch scores `val` anyway, and a second pass would step the schedule again.
        # For our objective, the loader of `train` gives the learner's batches.
        scored = ("val",) if config.icon is None else ("val", "train")
        flags["eval_splits"] = [x for x in dict.fromkeys(config.eval_splits) if x not in scored]
    return _Settings(**flags)


def explaining_refusal(config: TrainConfig) -> AbstractContextManager[None]:
    """Report a checkout's refusal to build one of its algorithms, such as DANN for detection."""
    cause = f"The checkout cannot build --algorithm {config.algorithm} for {config.dataset}"
    return as_user_error(cause, NotImplementedError, AssertionError)


class Hooks:
    """Replaces some of a checkout's functions while its `main()` runs.

    Each public method has the name and the arguments of the function that it wraps.
    """

    def __init__(self, config: TrainConfig, datasets: Datasets) -> None:
        self.config, self.datasets = config, datasets
        self._initialize_algorithm = run_expt.initialize_algorithm
        self._load, self._evaluate = run_expt.load, run_expt.evaluate
        self._run_epoch = train.run_epoch
        self._get_train_loader = run_expt.get_train_loader
        self._epoch = 0
        self._folder = TrainFolder(config)
        self._last = self._folder.checkpoint("last")
        self._held_back: Callable[[], None] | None = None
        self._random_states: dict[str, Any] | None = None
        self._cleanup = ExitStack()

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Put the hooks in place within the block."""
        with self._cleanup as stack:
            stack.enter_context(patched(wilds, get_dataset=self.datasets.get))
            stack.enter_context(loaders_for_any_start_method())
            stack.enter_context(
                patched(
                    run_expt,
                    populate_defaults=lambda _: namespace_of(self.config),
                    initialize_algorithm=self.initialize_algorithm,
                    get_train_loader=self.get_train_loader,
                    load=self.load,
                    evaluate=self.evaluate,
                )
            )
            stack.enter_context(
                patched(train, run_epoch=self.run_epoch, save_model=self.save_model)
            )
            naming: list[tuple[Any, str, Callable[..., Any]]] = [
                (run_expt, "get_model_prefix", self.get_model_prefix),
                (train, "save_pred", self.save_pred),
            ]
            for module, name, hook in naming:
                if original := getattr(module, name, None):  # a fork may do without these
                    stack.enter_context(patched(module, **{name: partial(hook, original)}))
            if self.config.icon is not None and self.config.needs_target:
                kind: Any = type(self.datasets.unlabeled)
                wrapped = _keeping_numpy_state(kind.get_subset)
                stack.enter_context(patched(kind, get_subset=wrapped))
            yield
            self._end_epoch()

    def _end_epoch(self) -> None:
        """Write the `last` checkpoint that `save_model` held back.

        WILDS saves it before it evaluates `test`, so a run that resumed from it would skip that.
        """
        save, self._held_back = self._held_back, None
        if save is not None:
            save()

    def get_model_prefix(self, original: Any, *args: Any, **kwargs: Any) -> str:
        return _ModelPrefix(original(*args, **kwargs))

    def save_pred(
        self, original: Any, y_pred: Any, path_prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        suffix = ".csv" if isinstance(y_pred, Tensor) else ".pth"  # which WILDS adds
        path = str(locate(Path(path_prefix + suffix)))
        original(y_pred, path.removesuffix(suffix), *args, **kwargs)

    def get_train_loader(self, **kwargs: Any) -> Any:
        config = self.config
        if config.icon is not None and not config.eval_only:
            return None  # `initialize_algorithm` puts in the learner's
        ends_with_one = len(kwargs["dataset"]) % kwargs["batch_size"] == 1
        if config.needs_two_samples and config.train_loader == "standard" and ends_with_one:
            kwargs["drop_last"] = not config.eval_only
        labelled = not isinstance(kwargs["dataset"], WILDSUnlabeledDataset)
        check_group_batches(config, kwargs["dataset"], kwargs.get("grouper"), labelled=labelled)
        with as_user_error("WILDS cannot build its loaders from these flags", AssertionError):
            return self._get_train_loader(**kwargs)

    def initialize_algorithm(self, *args: Any, **kwargs: Any) -> Any:
        if self.config.icon is None:
            algorithm = self._checkout_algorithm(*args, **kwargs)
        else:
            given = _arguments(self._initialize_algorithm, args, kwargs)
            datasets, unlabeled = given["datasets"], given.get("unlabeled_dataset")
            splits = {name: split["dataset"] for name, split in datasets.items()}
            subsets = Subsets(splits, unlabeled and unlabeled["dataset"], given["train_grouper"])
            algorithm = build_icon(self.config, given["config"], subsets)
            self._cleanup.callback(algorithm.learner.log.close)
            if not self.config.eval_only:
                datasets["train"]["loader"] = algorithm.learner.source_loader
            if unlabeled is not None:
                unlabeled["loader"] = algorithm.learner.target_loader
        algorithm.update_log = partial(self.update_log, algorithm)
        return algorithm

    def _checkout_algorithm(self, *args: Any, **kwargs: Any) -> Any:
        config = self.config
        with explaining_refusal(config):
            algorithm = self._initialize_algorithm(*args, **kwargs)
        # As with IRM: the inherited step gives unlabelled data to a featurizer that it never built.
        inherits_step = type(algorithm).process_batch is SingleModelAlgorithm.process_batch
        trains_on_target = config.needs_target and not config.eval_only
        if trains_on_target and inherits_step and not hasattr(algorithm, "featurizer"):
            raise UserError(
                f"The checkout's {config.algorithm} cannot use unlabelled data. Leave out "
                f"--unlabeled_split."
            )
        return algorithm

    def update_log(self, algorithm: Any, results: dict[str, Any]) -> None:
        # WILDS' own logging would crash on the first NaN.
        if not algorithm.is_training:
            if isinstance(results["y_pred"], Tensor):
                require_finite("outputs", [results["y_pred"]], self._epoch)
        elif not math.isfinite(results["objective"]):
            fields = [name for name in algorithm.logged_fields if not name.startswith("group_")]
            raise diverged({name: results[name] for name in fields}, self._epoch)
        type(algorithm).update_log(algorithm, results)
        lap()

    def run_epoch(self, *args: Any, **kwargs: Any) -> Any:
        given = _arguments(self._run_epoch, args, kwargs)
        algorithm, epoch, train = given["algorithm"], given["epoch"], given["train"]
        self._epoch = epoch
        if train:
            self._end_epoch()
        if train and self._random_states is not None:
            set_random_states(self._random_states)
            self._random_states = None
        if train and isinstance(algorithm, ICON):
            algorithm.learner.start_epoch(epoch)
        split = given.get("dataset", {}).get("split")
        with timed("training" if train else "evaluation", split), ExitStack() as stack:
            if split == "train" and not train:  # the pass that trained has stepped the schedule
                stack.enter_context(patched(algorithm, step_schedulers=lambda *_, **__: None))
            results = self._run_epoch(*args, **kwargs)
        if train and isinstance(algorithm, ICON):
            algorithm.learner.end_epoch()
        elif train:
            require_finite("weights", algorithm.state_dict().values(), epoch)
        elif isinstance(algorithm, ICON) and split and not self.config.eval_only:
            algorithm.learner.log.write_scores(split, results[0], algorithm.learner.steps_done)
        if not train and split == "val":
            # WILDS has logged the true score. This is the one that it compares.
            metrics, name = results[0], self.config.val_metric
            metrics[name] = epoch_score(metrics[name], self.config, epoch)
        return results

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        given = _arguments(self._evaluate, args, kwargs)
        # WILDS takes any epoch that it is asked for as the best, and overwrites those predictions.
        return self._evaluate(**given | {"is_best": self.config.eval_epoch is None})

    def save_model(self, algorithm: Any, epoch: int, best_val_metric: float, path: str) -> None:
        file = locate(Path(path))
        is_last = file.name.replace(":", "_") == self._last.name.replace(":", "_")

        def save() -> None:
            if isinstance(algorithm, ICON):
                save_training(file, self.config, *_state_of(algorithm), epoch, best_val_metric)
                return
            states = [part.state_dict() for part in _optimizer_and_schedules(algorithm)]
            more = {"wilds": {"states": states, "random": random_states()}} if is_last else {}
            save_in_wilds_format(file, algorithm.state_dict(), epoch, best_val_metric, **more)

        if is_last:
            self._held_back = save
        else:
            save()

    def load(self, module: Any, path: str, device: Any = None) -> tuple[int | None, float | None]:
        """Load an algorithm to resume or evaluate it, or a model as Noisy Student's teacher."""
        if isinstance(module, Algorithm) and self._folder.evaluates_given_file:
            path = str(self._folder.checkpoint_to_evaluate())
        if isinstance(module, ICON):
            return restore_training(Path(path), self.config, *_state_of(module))[:2]
        checkpoint = read_checkpoint(path)
        if isinstance(module, Algorithm):
            problem = f"{path} does not fit {self.config.algorithm} with {self.config.model}"
            advice = "Give the --algorithm and --model that it was trained with."
            copy_exactly(weights_in(checkpoint), module.state_dict(), problem, advice)
            if "wilds" in checkpoint and not self.config.eval_only:
                parts = _optimizer_and_schedules(module)
                for part, state in zip(parts, checkpoint["wilds"]["states"], strict=True):
                    part.load_state_dict(state)
                self._random_states = checkpoint["wilds"]["random"]
            return epoch_and_best(checkpoint, self.config.val_metric_decreasing)
        if self.config.model in LAST_LAYERS or self.config.has_hub_model:
            load_model(path, self.config.model, module, teacher=True)
            return None, None
        with numpy_scalars_allowed():
            return self._load(module, path, device=device)


class _Settings(Namespace):
    """A namespace whose `log_dir` is fixed. Some forks change it, and we would lose the run."""

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "log_dir" or name not in self:
            super().__setattr__(name, value)


class _ModelPrefix(str):
    """The start of a checkpoint's path. Adding the rest finds the file in either spelling."""

    def __add__(self, rest: str) -> str:
        return str(locate(Path(super().__add__(rest))))


def _arguments(function: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    """Return a call's arguments by name. Forks add their own, in any position."""
    return inspect.signature(function).bind(*args, **kwargs).arguments


def _state_of(icon: ICON) -> tuple[Learner, Any, Any]:
    return icon.learner, icon.optimizer, icon.schedulers[0]


def _optimizer_and_schedules(algorithm: Any) -> list[Any]:
    """List the optimiser and the schedules of one of the checkout's own algorithms."""
    parts = [getattr(algorithm, "optimizer", None), *getattr(algorithm, "schedulers", ())]
    return [
        part if hasattr(part, "state_dict") else _ScheduleState(part)
        for part in parts
        if part is not None
    ]


class _ScheduleState:
    """Saves and loads a schedule that has no `state_dict`, such as Pseudo-Label's ramp."""

    def __init__(self, schedule: Any) -> None:
        self._fields = vars(schedule)

    def state_dict(self) -> dict[str, float]:
        return {name: x for name, x in self._fields.items() if isinstance(x, int | float)}

    def load_state_dict(self, state: dict[str, float]) -> None:
        self._fields.update(state)


def _keeping_numpy_state(get_subset: Any) -> Any:
    """Wrap `get_subset` so that it leaves NumPy's random state as it was.

    `main()` cuts the unlabelled data to `--frac` first, which would change the labelled cuts.
    """

    def wrapped(*args: Any, **kwargs: Any) -> Any:
        state = np.random.get_state()
        subset = get_subset(*args, **kwargs)
        np.random.set_state(state)
        return subset

    return wrapped
