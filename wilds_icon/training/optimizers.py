"""Steps an optimiser with its schedule, and builds the one of `adapt` and `classic`."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.optim import SGD, AdamW, Optimizer, lr_scheduler

from wilds_icon.config.adapt import OptimizerOptions
from wilds_icon.models.network import Network

# A block's name ends with the first number in a parameter's, as in "encoder.layer.3".
BLOCK = re.compile(r".*?\d+\.")


@dataclass(frozen=True)
class Optimization:
    """An optimiser with its schedule. Accumulated gradients are summed unless it `averages`."""

    optimizer: Any
    scheduler: lr_scheduler.LRScheduler | None
    max_grad_norm: float | None = None
    averages: bool = False

    @property
    def is_sam(self) -> bool:
        return hasattr(self.optimizer, "first_step")

    def climb(self) -> None:
        """Move the weights to where SAM takes its second gradient."""
        self.optimizer.first_step(zero_grad=True)

    def step(self) -> None:
        """Update the weights and clear their gradients."""
        optimizer = self.optimizer
        if self.max_grad_norm:
            parameters = [x for group in optimizer.param_groups for x in group["params"]]
            nn.utils.clip_grad_norm_(parameters, self.max_grad_norm)
        (optimizer.second_step if self.is_sam else optimizer.step)()
        optimizer.zero_grad()
        if isinstance(self.scheduler, lr_scheduler.LambdaLR):
            self.scheduler.step()

    def after_epoch(self, score: Callable[[], float]) -> None:
        """Step a schedule that goes by epochs. Only ReduceLROnPlateau calls `score`."""
        if isinstance(self.scheduler, lr_scheduler.ReduceLROnPlateau):
            self.scheduler.step(score())
        elif isinstance(self.scheduler, lr_scheduler.StepLR | lr_scheduler.MultiStepLR):
            self.scheduler.step()


def adapt_optimization(config: OptimizerOptions, network: Network, n_steps: int) -> Optimization:
    """Build the optimiser of `adapt` or `classic`, in which the backbone has a rate of its own."""
    groups: list[dict[str, Any]] = [
        {"params": list(network.backbone.parameters()), "lr": config.lr * config.backbone_lr_share},
        {"params": [*network.bottleneck.parameters(), *network.heads.parameters()]},
    ]
    if config.layer_decay != 1:
        groups = graded_groups(network, config.lr, config.backbone_lr_share, config.layer_decay)
    common: dict[str, Any] = {"lr": config.lr, "weight_decay": config.weight_decay}
    optimizer: Optimizer
    if config.optimizer == "adamw":
        optimizer = AdamW(groups, fused=True, **common)
    elif config.optimizer == "sgd":
        optimizer = SGD(groups, momentum=config.momentum, **common)
    else:
        from pytorch_optimizer import SAM

        optimizer = SAM(groups, SGD, config.rho, adaptive=True, momentum=config.momentum, **common)
    gamma = 10 / n_steps if config.lr_gamma is None else config.lr_gamma
    scheduler = lr_scheduler.LambdaLR(
        getattr(optimizer, "base_optimizer", optimizer),
        lambda step: (1 + gamma * step) ** -config.lr_decay,
    )
    return Optimization(optimizer, scheduler, averages=True)


def depths(backbone: nn.Module) -> dict[nn.Parameter, int]:
    """Count the blocks after each parameter. One outside any block goes with the block before."""
    blocks: dict[str, int] = {}
    numbers, current = {}, 0
    for name, parameter in backbone.named_parameters():
        if block := BLOCK.match(name):
            current = blocks.setdefault(block.group(), len(blocks) + 1)
        numbers[parameter] = current
    return {parameter: len(blocks) - number for parameter, number in numbers.items()}


def graded_groups(network: Network, lr: float, share: float, decay: float) -> list[dict[str, Any]]:
    """Group the trainable parameters by learning rate. Biases and norms get no weight decay.

    The heads learn at `lr`, the backbone's last block at `share` of that, and each other block at
    `decay` of the next one's rate.
    """
    depth, groups = depths(network.backbone), dict[tuple[float, bool], list[nn.Parameter]]()
    for parameter in network.parameters():
        if parameter.requires_grad:
            rate = lr * share * decay ** depth[parameter] if parameter in depth else lr
            groups.setdefault((rate, parameter.dim() < 2), []).append(parameter)
    return [
        {"params": parameters, "lr": rate, **({"weight_decay": 0.0} if no_decay else {})}
        for (rate, no_decay), parameters in groups.items()
    ]
