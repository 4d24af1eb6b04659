"""Head first (Kumar et al., 2022): the heads learn S from kept features before the backbone does.

A random head would send the backbone gradients that distort its features, which costs most in T.
T takes no part: its terms would fix the mistakes that are made on features not yet fine-tuned.
"""

import logging
from itertools import cycle, islice, repeat
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.optim import AdamW

from wilds_icon import processes
from wilds_icon.data.shift import SOURCE
from wilds_icon.devices import to_device
from wilds_icon.method.config import View
from wilds_icon.method.task import Task
from wilds_icon.seeds import seed_stage
from wilds_icon.stopwatch import timed
from wilds_icon.training.monitor import require_finite

if TYPE_CHECKING:
    from wilds_icon.training.learner import Learner

BATCH_SIZE, RATE = 32, 1e-3
STAGE = (0, 0, 0, 0)  # for the seed; no batch has it
SETTLING_BATCHES = 16  # at BatchNorm's usual momentum, two views of these leave 3% of its start
logger = logging.getLogger(__name__)


@timed("head first")
def train_head_first(learner: "Learner") -> None:
    """Train a learner's bottleneck and classifier on a sample of S."""
    network, plan, shift = learner.network, learner.plan, learner.shift
    logger.info("Training the heads first, for %d steps.", plan.head_first_steps)
    _settle_statistics(learner)
    views: list[View] = ["plain", "strong"] if "strong" in learner.icon.source_views else ["plain"]
    kept = [learner.sampled_features(SOURCE, shift.training_rows, view) for view in views]
    features, labels = torch.stack([x for x, _ in kept]), shift.source.labels[kept[0][1]]
    require_finite("outputs", [features], 0)
    head = nn.Sequential(network.bottleneck, network.heads.classifier)

    def train() -> dict[str, Tensor]:
        seed_stage(plan.seed, *STAGE)
        _fit(
            head,
            shift.task,
            *to_device([features, labels], network.device),
            n_steps=plan.head_first_steps,
        )
        return to_device(head.state_dict(), "cpu")

    head.load_state_dict(processes.on_main(train))


@torch.no_grad()
def _settle_statistics(learner: "Learner") -> None:
    """Give any BatchNorm the statistics that it will train with, which the heads must suit."""
    layers = learner.network.train().backbone.modules()
    if any(layer.training and getattr(layer, "track_running_stats", False) for layer in layers):
        pairs = zip(learner.source_loader, learner.target_loader or repeat(None), strict=False)
        for number, batches in enumerate(islice(cycle(pairs), SETTLING_BATCHES)):
            seed_stage(learner.plan.seed, *STAGE, number)
            learner.domains(*batches)


@torch.enable_grad()
def _fit(head: nn.Module, task: Task, features: Tensor, labels: Tensor, *, n_steps: int) -> None:
    """Train on features (views, rows, width). As in later steps, each view has its own pass."""
    optimizer = AdamW(head.train().parameters(), lr=RATE, fused=True)
    for step in range(n_steps):
        optimizer.param_groups[0]["lr"] = RATE * (1 + 10 * step / n_steps) ** -0.75
        rows = torch.randperm(len(labels))[:BATCH_SIZE]
        losses = [task.loss(head(view[rows]), labels[rows]).mean() for view in features]
        torch.stack(losses).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
