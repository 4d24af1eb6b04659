"""Fits the last layer of a user's model anew, where it does not know S.

An untrained module is the usual case. A run's few small steps would not undo its random head.
"""

import logging

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import LBFGS

from wilds_icon.data.shift import Shift
from wilds_icon.method.alignment import sampled_rows
from wilds_icon.method.task import Task
from wilds_icon.models.network import Network
from wilds_icon.training.passes import classify_all

# A head is weak if its loss is over this share of a constant's, and a new one's under that of its.
OF_A_CONSTANT, OF_THE_KEPT = 0.5, 0.7
LEAST_ROWS, ITERATIONS = 4, 100
logger = logging.getLogger(__name__)


@torch.no_grad()
def refit_weak_head(network: Network, shift: Shift) -> None:
    """Replace the head's weights if new ones, fitted to half of S, do far better on the rest."""
    rows, task, head = shift.training_rows, shift.task, network.heads.classifier
    rows = np.random.default_rng(0).permutation(rows[sampled_rows(shift.classes[rows].numpy())])
    if len(rows) < LEAST_ROWS:
        return
    features, _ = classify_all(network, shift.source, rows, aligned=False)
    labels = shift.source.labels[rows]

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
