"""Trains only the layers after the backbone, on stored features, before or after the main loop."""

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
# Refit a head if its loss is over half a constant predictor's, and refitting cuts it by 30%.
WEAK_LOSS_SHARE, REFITTED_LOSS_SHARE = 0.5, 0.7
LEAST_ROWS, ITERATIONS = 4, 100
DISTIL_STEPS, DISTIL_RATE = 150, 4e-3
TARGET_ROWS, SOURCE_ROWS, SOURCE_WEIGHT = 192, 64, 0.3
DISTIL_STAGE = (0, 0, 0, 0, 0, 0)  # for the seed; no batch has it

logger = logging.getLogger(__name__)


@torch.enable_grad()
def fit_head(
    head: nn.Module, task: Task, features: Tensor, labels: Tensor, *, n_steps: int
) -> None:
    """Train a head on features (views, rows, width), with one pass for each view."""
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
    """Refit the classifier if a fit to half of the labelled rows does far better on the rest."""
    rows, task, head = data.training_rows, data.task, network.heads.classifier
    rows = np.random.default_rng(0).permutation(rows[sampled_rows(data.classes[rows].numpy())])
    if len(rows) < LEAST_ROWS:
        return
    features, _ = classify_all(network, data.source, rows, aligned=False)
    labels = data.source.labels[rows]

    def test_loss(weight: Tensor, bias: Tensor) -> float:
        return float(task.loss(features[1::2] @ weight.T + bias, labels[1::2]).mean())

    kept, width = test_loss(head.weight.cpu(), head.bias.cpu()), head.out_features
    if kept <= WEAK_LOSS_SHARE * test_loss(
        *fit_linear(0 * features[::2], labels[::2], task, width)
    ):
        return
    if test_loss(*fit_linear(features[::2], labels[::2], task, width)) < REFITTED_LOSS_SHARE * kept:
        logger.info(
            "Note: your model fits the labelled data badly, so its last layer is fitted anew. If "
            "it is trained, check the order of its classes, and that it gets the inputs it expects."
        )
        weight, bias = fit_linear(features, labels, task, width)
        head.load_state_dict({"weight": weight, "bias": bias})


@torch.enable_grad()
def fit_linear(
    features: Tensor,
    labels: Tensor,
    task: Task,
    width: int,
    *,
    start: Tensor | None = None,
    like: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Fit a linear model with a penalty on its standardised weights. Return weight and bias.

    With `start`, it adds to those outputs, and its bias has a penalty too. The features are
    standardised by the rows `like`, if there are any.
    """
    like = features if like is None else like
    mean, spread = like.mean(0), like.std(0)
    spread = spread.where(spread > 1e-6, torch.inf)  # a constant feature is left out
    scaled = (features - mean) / spread
    weight, bias = (nn.Parameter(torch.zeros(shape)) for shape in ((width, len(mean)), width))
    optimizer = LBFGS([weight, bias], max_iter=ITERATIONS, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        outputs = scaled @ weight.T + bias
        total = task.loss(outputs if start is None else start + outputs, labels).mean()
        if start is not None:
            total = total + bias.square().sum() / (2 * len(scaled))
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
    """Train the head to give the `wanted` probabilities on the new data's aligned features.

    The labelled data takes part with a small weight. BatchNorm keeps its statistics, so the model
    behaves the same in this training and in prediction.
    """
    seed_stage(seed, *DISTIL_STAGE)
    head = nn.Sequential(network.bottleneck, network.heads.classifier).eval()
    source, labels, target, wanted = to_device([source, labels, target, wanted], network.device)
    optimizer = AdamW([x for x in head.parameters() if x.requires_grad], DISTIL_RATE, fused=True)
    for step in range(DISTIL_STEPS):
        share = min((step + 1) / 10, 1 - step / DISTIL_STEPS)  # a short warm-up, then a decay
        optimizer.param_groups[0]["lr"] = DISTIL_RATE * share
        new = torch.randperm(len(target))[:TARGET_ROWS]
        old = torch.randperm(len(source))[:SOURCE_ROWS]
        logits = head(torch.cat([target[new], source[old]]))
        on_target, on_source = logits.split([len(new), len(old)])
        loss = cross_entropy(on_target, wanted[new])
        (loss + SOURCE_WEIGHT * cross_entropy(on_source, labels[old])).backward()
        optimizer.step()
        optimizer.zero_grad()
