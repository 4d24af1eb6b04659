"""Runs a checkout's unmodified `run_expt.main()`, with ICON among its algorithms."""

import importlib
import os
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import ModuleType
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from wilds_icon.config.tuning import AUGMENTATIONS
from wilds_icon.errors import UserError, as_user_error, require_choice
from wilds_icon.runs.checkpoints import read_checkpoint
from wilds_icon.runtime.devices import default_device
from wilds_icon.runtime.overrides import patched
from wilds_icon.training.learner import Learner
from wilds_icon.wilds.data.datasets import Datasets
from wilds_icon.wilds.data.training_data import check_group_batches
from wilds_icon.wilds.models.backbones import DETECTOR
from wilds_icon.wilds.repairs import repair_examples
from wilds_icon.wilds.settings.limits import check_checkout_algorithm
from wilds_icon.wilds.settings.resolve import resolve, with_hub_model, with_recipes_model
from wilds_icon.wilds.settings.train import OWN_FLAGS, TrainConfig
from wilds_icon.wilds.train.learner import check_learner

VISIBLE_GPUS = "CUDA_VISIBLE_DEVICES"


class WildsLoop:
    """Runs the active checkout's loop. `extras` are the words that only its parser knows."""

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
        """Build the model and load its weights now, since `main()` empties the logs first."""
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
            patched(sys, argv=self._argv),
            on_gpus(config.device),
            self.hooks.Hooks(config, datasets).installed(),
            torch.enable_grad(),  # WILDS leaves gradients off after its last evaluation
        ):
            self.run_expt.main()


class _Resolved(Exception):
    """Stops `main()` as soon as it has a config."""


def command_line(flags: Mapping[str, Any], extras: Sequence[str]) -> list[str]:
    """Write the flags that WILDS knows as a `sys.argv`, followed by the `extras`."""
    words = ["run_expt.py"]
    for name, value in {"root_dir": "data", "log_dir": "./logs", **flags}.items():
        if name in OWN_FLAGS or name.startswith("icon_") or value is None:
            continue
        if name == "additional_train_transform" and value in AUGMENTATIONS:
            continue  # WILDS' parser knows only its own
        if isinstance(value, dict):
            # WILDS' parser cannot read every value. The typed ones are put back afterwards.
            words += [f"--{name}", *(f"{k}={v}" for k, v in value.items() if "=" not in str(v))]
        elif isinstance(value, list | tuple):
            words += [f"--{name}", *map(str, value)]
        else:
            words.append(f"--{name}={value}")
    return [*words, *extras]


def checkout_flags(run_expt: ModuleType, argv: list[str]) -> dict[str, Any]:
    """Return every flag of the checkout, as its parser and its defaults resolve `argv`.

    The parser exists only inside `main()`, so that is started, and stopped once it has a config.
    """
    populate_defaults, parse_args = run_expt.populate_defaults, ArgumentParser.parse_args

    def parse_exactly(parser: ArgumentParser, *args: Any, **kwargs: Any) -> Any:
        # An abbreviation would reach the checkout as a flag that our own parser never saw.
        parser.allow_abbrev = False
        return parse_args(parser, *args, **kwargs)

    def refuse(parser: ArgumentParser, message: str) -> NoReturn:
        raise UserError(f"WILDS refuses the command line: {message}")

    def stop(namespace: Namespace) -> NoReturn:
        with as_user_error("WILDS refuses these flags", AssertionError):
            raise _Resolved(vars(populate_defaults(namespace)))

    with (
        patched(sys, argv=argv),
        patched(ArgumentParser, parse_args=parse_exactly, error=refuse),
        patched(run_expt, populate_defaults=stop),
    ):
        try:
            run_expt.main()
        except _Resolved as resolved:
            return resolved.args[0]
    raise UserError("This checkout's main() never calls populate_defaults. Use --loop builtin.")


@contextmanager
def on_gpus(numbers: Sequence[int]) -> Iterator[None]:
    """Make `DataParallel` share a batch among these of the visible GPUs, within the block.

    WILDS chooses them by setting CUDA_VISIBLE_DEVICES, but only after CUDA has read it. The
    variable is put back afterwards, since any process started later would obey it.
    """
    build, visible = nn.DataParallel.__init__, os.environ.get(VISIBLE_GPUS)

    def build_on_gpus(
        parallel: Any, module: nn.Module, device_ids: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        build(parallel, module, device_ids or list(numbers), *args, **kwargs)
        parallel.needs_y = getattr(module, "needs_y", False)  # WILDS reads it from the wrapper
        parallel.register_state_dict_post_hook(_drop_wrapper_from_keys)

    try:
        with patched(nn.DataParallel, __init__=build_on_gpus):
            yield
    finally:
        os.environ.pop(VISIBLE_GPUS, None)
        if visible is not None:
            os.environ[VISIBLE_GPUS] = visible


def _drop_wrapper_from_keys(_: nn.Module, state: dict[str, Tensor], prefix: str, *__: Any) -> None:
    """Name the weights as on one GPU, so that a checkpoint loads on any number of them."""
    wrapped = f"{prefix}module."
    for key in [key for key in state if key.startswith(wrapped)]:
        state[prefix + key.removeprefix(wrapped)] = state.pop(key)
