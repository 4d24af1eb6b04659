"""Runs a checkout's unmodified `run_expt.main()`, with ICON among its algorithms."""

import importlib
import sys
from collections.abc import Mapping, Sequence
from typing import Any
from unittest.mock import patch

import torch

from wilds_icon.errors import UserError, as_user_error, require_choice
from wilds_icon.runs.checkpoints import read_checkpoint
from wilds_icon.runtime.devices import default_device
from wilds_icon.training.learner import Learner
from wilds_icon.wilds.data.datasets import Datasets
from wilds_icon.wilds.data.training_data import check_group_batches
from wilds_icon.wilds.models.backbones import DETECTOR
from wilds_icon.wilds.plugin.arguments import checkout_flags, command_line
from wilds_icon.wilds.plugin.gpus import on_gpus
from wilds_icon.wilds.repairs import repair_examples
from wilds_icon.wilds.settings.limits import check_checkout_algorithm
from wilds_icon.wilds.settings.resolve import resolve, with_hub_model, with_recipes_model
from wilds_icon.wilds.settings.train import TrainConfig
from wilds_icon.wilds.train.assembly import check_learner


class WildsLoop:
    """The loop of the active checkout. `extras` are the words that only it can parse."""

    def __init__(self, extras: Sequence[str] = ()) -> None:
        self.extras = extras
        self._argv: list[str] = []
        repair_examples()
        self.additions = importlib.import_module("wilds_icon.wilds.plugin.additions")
        self.additions.install()
        self.run_expt = importlib.import_module("run_expt")
        self.hooks = importlib.import_module("wilds_icon.wilds.plugin.hooks")

    def configure(self, flags: Mapping[str, Any]) -> TrainConfig:
        require_choice("dataset", flags["dataset"], self.run_expt.wilds.supported_datasets)
        require_choice("algorithm", flags["algorithm"], self.run_expt.supported.algorithms)
        if flags["algorithm"] != "ICON":
            check_checkout_algorithm(flags)
        flags = with_recipes_model(flags)
        self.additions.set_embedded_defaults(flags)
        is_hub_model = self.additions.admit_hub_model(flags)
        argv = command_line(flags, self.extras)
        self._argv = self._argv or argv
        checkout = checkout_flags(self.run_expt, argv)
        return resolve(with_hub_model(flags) if is_hub_model else flags, checkout)

    def learner(self, config: TrainConfig, datasets: Datasets) -> Learner:
        namespace = self._namespace(config, default_device())
        return self.hooks.build_icon(config, namespace, datasets.subsets(config)).learner

    def _namespace(self, config: TrainConfig, device: torch.device) -> Any:
        namespace = self.hooks.namespace_of(config)
        namespace.device, namespace.use_data_parallel = device, False
        return namespace

    def check(self, config: TrainConfig, datasets: Datasets) -> None:
        """Build the model and load its weights, since `main()` empties the logs before it does."""
        namespace = self._namespace(config, torch.device("cpu"))
        if config.icon is not None:
            subsets = datasets.subsets(config)
            check_learner(config, self.hooks.build_icon(config, namespace, subsets).learner)
            return
        if config.pretrained_model_path is not None:
            read_checkpoint(config.pretrained_model_path)
        with self.hooks.explaining_refusal(config):
            n_outputs = self.run_expt.infer_d_out(datasets.labeled, namespace)
        self._check_batches(config, datasets)
        model = self.additions.initialize_model(namespace, n_outputs)
        with as_user_error(
            f"Cannot build --optimizer {config.optimizer} with these --optimizer_kwargs"
        ):
            importlib.import_module("optimizer").initialize_optimizer(namespace, model)
        if config.needs_teacher and config.teacher_model_path is not None:
            self.hooks.Hooks(config, datasets).load(model, config.teacher_model_path)

    def _check_batches(self, config: TrainConfig, datasets: Datasets) -> None:
        """Refuse what would end one of the checkout's own algorithms at its first batch."""
        if config.algorithm == "AFN" and not (config.needs_target or config.eval_only):
            raise UserError("AFN needs unlabelled data: give --unlabeled_split.")
        if len(config.device) > 1 and config.model in (DETECTOR, "gin-virtual"):
            raise UserError(
                "WILDS cannot share boxes or graphs among GPUs. Give --device one number."
            )
        if config.train_loader == "group":
            from wilds.common.grouper import CombinatorialGrouper  # once `wilds` is repaired

            splits, target, _ = datasets.subsets(config)
            whole = [datasets.labeled, *([] if target is None else [datasets.unlabeled])]
            fields = config.groupby_fields and list(config.groupby_fields)
            with as_user_error("WILDS cannot form groups from --groupby_fields"):
                grouper = CombinatorialGrouper(whole, fields)
            check_group_batches(config, splits["train"], grouper)
            if target is not None:
                check_group_batches(config, target, grouper, labelled=False)

    def run(self, config: TrainConfig, datasets: Datasets) -> None:
        # The parser only has to accept the user's line: the hooks replace its result.
        with (
            patch.object(sys, "argv", self._argv),
            on_gpus(config.device),
            self.hooks.Hooks(config, datasets).installed(),
            torch.enable_grad(),  # WILDS leaves gradients off after its last evaluation
        ):
            self.run_expt.main()
