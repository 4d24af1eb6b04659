"""Optimisers and schedules under WILDS' names, with WILDS' defaults."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer, lr_scheduler

from wilds_icon.config import TrainConfig
from wilds_icon.errors import blaming


def build_optimizer(config: TrainConfig, network: nn.Module) -> Optimizer:
    # WILDS' AdamW is the one that transformers had.
    defaults = {"eps": 1e-6} if config.optimizer == "AdamW" else {}
    can_fuse = not config.optimizer_kwargs.keys() & {"foreach", "dampening"}
    if can_fuse and next(network.parameters()).is_cuda:
        defaults["fused"] = True
    with blaming(f"Cannot build --optimizer {config.optimizer} with these --optimizer_kwargs"):
        optimizer = getattr(torch.optim, config.optimizer)(
            _parameters(config, network),
            lr=config.lr,
            weight_decay=config.weight_decay,
            **defaults | config.optimizer_kwargs,
        )
    if config.optimizer == "SGD":
        optimizer.register_step_pre_hook(_start_late_momentum)
    return optimizer


def _start_late_momentum(optimizer: Optimizer, *_: Any) -> None:
    """Give a momentum of zero to parameters whose first gradient comes after the first step.

    Fused SGD needs a momentum for all its parameters or for none, and a head has no gradient
    until its term starts. Without dampening, the step is exactly that of plain SGD.
    """
    for group in optimizer.param_groups:
        if group["fused"] and group["momentum"]:
            learning = [x for x in group["params"] if x.grad is not None]
            late = [x for x in learning if optimizer.state[x].get("momentum_buffer") is None]
            if len(late) < len(learning):
                for parameter in late:
                    optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)


def _parameters(config: TrainConfig, network: nn.Module) -> list[Any]:
    named = {name: x for name, x in network.named_parameters() if x.requires_grad}
    if config.optimizer != "AdamW" or "bert" not in config.model:
        return list(named.values())
    spared = [name for name in named if "bias" in name or "LayerNorm.weight" in name]
    return [
        {"params": [x for name, x in named.items() if name not in spared]},
        {"params": [named[name] for name in spared], "weight_decay": 0.0},
    ]


class Schedule:
    """The learning rate's schedule. Some move after each step, the others after each epoch."""

    def __init__(self, config: TrainConfig, optimizer: Optimizer, n_steps: int) -> None:
        self.config = config
        with blaming(f"Cannot build --scheduler {config.scheduler} with these --scheduler_kwargs"):
            self.scheduler = _build_scheduler(config, optimizer, n_steps)

    def after_step(self) -> None:
        if isinstance(self.scheduler, lr_scheduler.LambdaLR):
            self.scheduler.step()

    def after_epoch(self, metrics: Mapping[str, Mapping[str, float]]) -> None:
        """`metrics` has the epoch's metrics for each split."""
        config = self.config
        if isinstance(self.scheduler, lr_scheduler.ReduceLROnPlateau):
            self.scheduler.step(
                metrics[config.scheduler_metric_split][config.scheduler_metric_name or ""]
            )
        elif isinstance(self.scheduler, lr_scheduler.StepLR | lr_scheduler.MultiStepLR):
            self.scheduler.step()


def _fixmatch_rate(step: int, n_steps: int) -> float:
    return (1 + 10 * step / n_steps) ** -0.75


def _build_scheduler(
    config: TrainConfig, optimizer: Optimizer, n_steps: int
) -> lr_scheduler.LRScheduler | None:
    name, kwargs = config.scheduler, config.scheduler_kwargs
    if name is None:
        return None
    if name == "FixMatchLR":
        return lr_scheduler.LambdaLR(optimizer, lambda step: _fixmatch_rate(step, n_steps))
    if name.endswith("_with_warmup"):
        import transformers

        return getattr(transformers, f"get_{name}")(optimizer, num_training_steps=n_steps, **kwargs)
    return getattr(lr_scheduler, name)(optimizer, **kwargs)
