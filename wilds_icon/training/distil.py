"""Teaches the layers after the backbone the ensemble's labels, so that one model gives them."""

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.optim import AdamW

from wilds_icon.devices import to_device
from wilds_icon.models.network import Network
from wilds_icon.seeds import seed_stage

STEPS, RATE = 150, 4e-3
TARGET_ROWS, SOURCE_ROWS, SOURCE_WEIGHT = 192, 64, 0.3
STAGE = (0, 0, 0, 0, 0, 0)  # for the seed; no batch has it


@torch.enable_grad()
def distil(
    network: Network, source: Tensor, labels: Tensor, target: Tensor, wanted: Tensor, seed: int
) -> None:
    """Train on T's aligned features and the `wanted` probabilities, and a little on S.

    BatchNorm keeps its statistics, so the model that learns is the one that predicts.
    """
    seed_stage(seed, *STAGE)
    head = nn.Sequential(network.bottleneck, network.heads.classifier).eval()
    source, labels, target, wanted = to_device([source, labels, target, wanted], network.device)
    optimizer = AdamW([x for x in head.parameters() if x.requires_grad], RATE, fused=True)
    for step in range(STEPS):
        optimizer.param_groups[0]["lr"] = RATE * min((step + 1) / 10, 1 - step / STEPS)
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
