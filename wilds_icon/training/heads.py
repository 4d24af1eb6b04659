"""Trains the layers after the backbone on kept features: before the main loop, or after it."""

import logging

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.optim import LBFGS, AdamW

from wilds_icon.data.batches import TrainingData
from wilds_icon.method.alignment import sampled_rows
from wilds_icon.method.task import Task
from wilds_icon.models.network import Network
from wilds_icon.runtime.devices import to_device
from wilds_icon.runtime.seeds import seed_stage
from wilds_icon.training.passes import classify_all

HEAD_FIRST_BATCH, HEAD_FIRST_RATE = 32, 1e-3
# A head is weak if its loss is over this share of a constant's, and a new one's under that of its.
OF_A_CONSTANT, OF_THE_KEPT = 0.5, 0.7
LEAST_ROWS, ITERATIONS = 4, 100
DISTIL_STEPS, DISTIL_RATE = 150, 4e-3
TARGET_ROWS, SOURCE_ROWS, SOURCE_WEIGHT = 192, 64, 0.3
DISTIL_STAGE = (0, 0, 0, 0, 0, 0)  # for the seed; no batch has it

logger = logging.getLogger(__name__)


@torch.enable_grad()
def fit_head(
    head: nn.Module, task: Task, features: Tensor, labels: Tensor, *, n_steps: int
) -> None:
    """Train on features (views, rows, width). As in later steps, each view has its own pass."""
    optimizer = AdamW(head.train().parameters(), lr=HEAD_FIRST_RATE, fused=True)
    for step in range(n_steps):
        optimizer.param_groups[0]["lr"] = HEAD_FIRST_RATE * (1 + 10 * step / n_steps) ** -0.75
        rows = torch.randperm(len(labels))[:HEAD_FIRST_BATCH]
        losses = [task.loss(head(view[rows]), labels[rows]).mean() for view in features]
        torch.stack(losses).mean().backward()
        optimizer.step()
        optimizer.zero_grad()


@torch.no_grad()
def refit_weak_head(network: Network, data: TrainingData) -> None:
    """Replace the head's weights if new ones, fitted to half of S, do far better on the rest."""
    rows, task, head = data.training_rows, data.task, network.heads.classifier
    rows = np.random.default_rng(0).permutation(rows[sampled_rows(data.classes[rows].numpy())])
    if len(rows) < LEAST_ROWS:
        return
    features, _ = classify_all(network, data.source, rows, aligned=False)
    labels = data.source.labels[rows]

    def tested(weight: Tensor, bias: Tensor) -> float:
        return float(task.loss(features[1::2] @ weight.T + bias, labels[1::2]).mean())

    kept, width = tested(head.weight.cpu(), head.bias.cpu()), head.out_features
    if kept <= OF_A_CONSTANT * tested(*_fitted(0 * features[::2], labels[::2], task, width)):
        return
    if tested(*_fitted(features[::2], labels[::2], task, width)) < OF_THE_KEPT * kept:
        logger.info(
            "Note: your model fits the labelled data badly, so its last layer is fitted anew. If "
            "it is trained, check the order of its classes, and that it gets the inputs it expects."
        )
        weight, bias = _fitted(features, labels, task, width)
        head.load_state_dict({"weight": weight, "bias": bias})


@torch.enable_grad()
def _fitted(features: Tensor, labels: Tensor, task: Task, width: int) -> tuple[Tensor, Tensor]:
    """Return the weight and the bias of a linear model, with a penalty on standardised weights."""
    mean, spread = features.mean(0), features.std(0)
    spread = spread.where(spread > 1e-6, torch.inf)  # a constant feature is left out
    scaled = (features - mean) / spread
    weight, bias = (nn.Parameter(torch.zeros(shape)) for shape in ((width, len(mean)), width))
    optimizer = LBFGS([weight, bias], max_iter=ITERATIONS, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        total = task.loss(scaled @ weight.T + bias, labels).mean()
        total = total + weight.square().sum() * max(len(mean) / 64, 1) / (2 * len(scaled))
        total.backward()
        return total.detach()

    optimizer.step(loss)
    unscaled = weight.detach() / spread
    return unscaled, bias.detach() - unscaled @ mean


@torch.enable_grad()
def distil(
    network: Network, source: Tensor, labels: Tensor, target: Tensor, wanted: Tensor, seed: int
) -> None:
    """Train on T's aligned features and the `wanted` probabilities, and a little on S.

    BatchNorm keeps its statistics, so the model that learns is the one that predicts.
    """
    seed_stage(seed, *DISTIL_STAGE)
    head = nn.Sequential(network.bottleneck, network.heads.classifier).eval()
    source, labels, target, wanted = to_device([source, labels, target, wanted], network.device)
    optimizer = AdamW([x for x in head.parameters() if x.requires_grad], DISTIL_RATE, fused=True)
    for step in range(DISTIL_STEPS):
        optimizer.param_groups[0]["lr"] = DISTIL_RATE * min(
            (step + 1) / 10, 1 - step / DISTIL_STEPS
        )
        new, old = (
            torch.randperm(len(target))[:TARGET_ROWS],
            torch.randperm(len(source))[:SOURCE_ROWS],
        )
        on_target, on_source = head(torch.cat([target[new], source[old]])).split(
            [len(new), len(old)]
        )
        loss = cross_entropy(on_target, wanted[new])
        (loss + SOURCE_WEIGHT * cross_entropy(on_source, labels[old])).backward()
        optimizer.step()
        optimizer.zero_grad()
