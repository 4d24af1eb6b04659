"""Head first (Kumar et al., 2022): the heads learn from kept features before the backbone does.

A random head would send the backbone gradients that distort its features, which costs most in T.
"""

import logging
from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle, islice, repeat
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import AdamW

from wilds_icon import processes
from wilds_icon.data.collation import take
from wilds_icon.data.shift import SOURCE, TARGET
from wilds_icon.devices import to_device
from wilds_icon.method.alignment import Aligner, align
from wilds_icon.method.config import IconConfig
from wilds_icon.method.objective import Domain, Objective
from wilds_icon.method.task import Task
from wilds_icon.models.network import Network
from wilds_icon.seeds import seed_stage
from wilds_icon.stopwatch import timed
from wilds_icon.training.monitor import require_finite

if TYPE_CHECKING:
    from wilds_icon.training.learner import Learner

BATCH_SIZE, RATE = 32, 1e-3
STAGE = (0, 0, 0, 0)  # for the seed; no batch has it
SETTLING_BATCHES = 16  # at BatchNorm's usual momentum, two views of these leave 3% of its start
logger = logging.getLogger(__name__)


class Kept(NamedTuple):
    """A sample of one domain: its features, (views, rows, width), with the plain view first."""

    features: Tensor
    labels: Tensor | None
    embedding: Tensor | None


@timed("head first")
def train_head_first(learner: "Learner") -> None:
    """Train a learner's heads on a sample of S and of any T, and fit its aligner to that sample."""
    network, plan, icon = learner.network, learner.plan, learner.icon
    logger.info("Training the heads first, for %d steps.", plan.head_first_steps)
    _settle_statistics(learner)
    domains = [_kept(learner, x) for x in ([SOURCE, TARGET] if icon.target_views else [SOURCE])]
    trained = nn.ModuleList([network.bottleneck, network.heads, network.aligner])

    def train() -> dict[str, Tensor]:
        seed_stage(plan.seed, *STAGE)
        task, n_steps = learner.shift.task, plan.head_first_steps
        if isinstance(network.aligner, Aligner):
            # Aligning needs T's class shares, which a classifier of S alone estimates best.
            source, target, alone = domains[SOURCE], domains[-1], n_steps // 3
            assert source.labels is not None
            of_source = replace(icon, weights={"source": 1.0}, start_epochs={})
            train_heads(network, of_source, task, [source], alone)
            shares = learner.predicted_shares(target.features[0]) if alone else None
            alignment = align(source.features[:1], source.labels, target.features[:1], shares)
            network.aligner.load_state_dict(alignment._asdict())
            n_steps -= alone
        train_heads(network, icon, task, domains, n_steps)
        return to_device(trained.state_dict(), "cpu")

    trained.load_state_dict(processes.on_main(train))


@torch.no_grad()
def _settle_statistics(learner: "Learner") -> None:
    """Give any BatchNorm the statistics that it will train with, which the heads must suit."""
    layers = learner.network.train().backbone.modules()
    if any(layer.training and getattr(layer, "track_running_stats", False) for layer in layers):
        pairs = zip(learner.source_loader, learner.target_loader or repeat(None), strict=False)
        for number, batches in enumerate(islice(cycle(pairs), SETTLING_BATCHES)):
            seed_stage(learner.plan.seed, *STAGE, number)
            learner.domains(*batches)


def _kept(learner: "Learner", domain: int) -> Kept:
    shift, icon, is_source = learner.shift, learner.icon, domain == SOURCE
    among = shift.training_rows if is_source else np.arange(len(shift.domain(domain)))
    plain, rows = learner.sampled_features(domain, among)
    features = [plain]
    if "strong" in (icon.source_views if is_source else icon.target_views):
        features.append(learner.sampled_features(domain, among, "strong")[0])
    require_finite("outputs", features, 0)
    labels = take(shift.source.labels if is_source else learner.pseudo_labels, rows)
    embedding = learner.embeddings[domain][rows] if learner.embeddings else None
    return Kept(torch.stack(features), labels, embedding)


@torch.enable_grad()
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
        objective(network.heads, *batches, progress=step / n_steps).total.backward()
        optimizer.step()
        optimizer.zero_grad()


def _batches(network: Network, domains: Sequence[Kept]) -> list[Domain]:
    """Draw a batch of each domain. As in later steps, the bottleneck takes S and T together."""
    drawn = [torch.randperm(kept.features.shape[1])[:BATCH_SIZE] for kept in domains]
    wide = [kept.features[:, rows] for kept, rows in zip(domains, drawn, strict=True)]
    wide = [x.expand(max(map(len, wide)), -1, -1) for x in wide]  # S may have only one view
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
