"""Head first (Kumar et al., 2022): the heads learn from kept features before the backbone does.

A random head would send the backbone gradients that distort its features, which costs most in T.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim import AdamW

from wilds_icon.data.shift import TARGET
from wilds_icon.devices import to_device
from wilds_icon.method.config import IconConfig
from wilds_icon.method.objective import Domain, Objective
from wilds_icon.method.task import Task
from wilds_icon.models.network import Network

BATCH_SIZE, RATE = 32, 1e-3


class Kept(NamedTuple):
    """A sample of one domain: its features, (views, rows, width), with the plain view first."""

    features: Tensor
    labels: Tensor | None
    embedding: Tensor | None


def train_heads(
    network: Network, icon: IconConfig, task: Task, domains: Sequence[Kept], n_steps: int
) -> None:
    """Train all that follows the backbone with the run's objective. `domains` are S and any T."""
    device = network.device
    domains = to_device(list(domains), device)
    objective = Objective(icon, task, domains[-1].features.shape[1]).to(device)
    learning = [*network.bottleneck.parameters(), *network.heads.parameters()]
    optimizer = AdamW(learning, lr=RATE, fused=True)
    network.train()
    for step in range(n_steps):
        optimizer.param_groups[0]["lr"] = RATE * (1 + 10 * step / n_steps) ** -0.75
        batches = _batches(network, domains)
        with torch.enable_grad():
            objective(network.heads, *batches, progress=step / n_steps).total.backward()
        optimizer.step()
        optimizer.zero_grad()


@torch.enable_grad()
def _batches(network: Network, domains: Sequence[Kept]) -> list[Domain]:
    """Draw a batch of each domain. As in later steps, the bottleneck takes S and T together."""
    drawn = [torch.randperm(kept.features.shape[1])[:BATCH_SIZE] for kept in domains]
    wide = [kept.features[:, rows] for kept, rows in zip(domains, drawn, strict=True)]
    if len(wide) > TARGET:
        wide[TARGET] = torch.stack([network.aligner(view) for view in wide[TARGET]])
    views = [network.bottleneck(view).split([*map(len, drawn)]) for view in torch.cat(wide, 1)]
    return [
        Domain(
            views[0][i],
            views[-1][i],
            None if kept.labels is None else kept.labels[rows],
            wide[i][0] if kept.embedding is None else kept.embedding[rows],
            rows=rows,
        )
        for i, (kept, rows) in enumerate(zip(domains, drawn, strict=True))
    ]
