"""Scores ICON's pair labels against true classes. Nothing here reaches training."""

from collections import defaultdict

import torch
from torch import Tensor

from wilds_icon.method.config import IconConfig
from wilds_icon.method.pairs import ConfidentPairs, rank_pairs


def score_pairs(
    config: IconConfig, features: Tensor, cluster_logits: Tensor, labels: Tensor, batch_size: int
) -> dict[str, float]:
    """Return how often each kind of pair label is right, in random batches of these samples.

    `rank_*` are the pairs of `cluster`, and `confident_*` those of `consistency`. `any_same` is
    the share of all pairs that have one class, which guessing would get. A sample's pair with
    itself does not count, and a kind that never occurs is left out.
    """
    confident, right = ConfidentPairs(config), defaultdict(list)
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    for rows in order.split(batch_size):
        kinds = {"any": torch.ones(len(rows), len(rows))}
        if not config.umap_dim:  # the ranks of a UMAP embedding exist only for S and T
            kinds["rank"] = rank_pairs(features[rows], config.topk)
        if config.confident_pairs != "rank":
            kinds["confident"] = confident(cluster_logits[rows])
        same = labels[rows, None] == labels[rows]
        for kind, pairs in kinds.items():
            pairs.fill_diagonal_(0)
            right[f"{kind}_same"].append(same[pairs > 0])
            right[f"{kind}_different"].append(~same[pairs < 0])
    joined = {name: torch.cat(batches) for name, batches in right.items()}
    return {name: float(hits.float().mean()) for name, hits in joined.items() if len(hits)}
