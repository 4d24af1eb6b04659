"""The objective against values and gradients recorded from the authors' released code."""

import json
from pathlib import Path

import pytest
import torch
from torch import nn

from wilds_icon.method.config import IconConfig
from wilds_icon.method.heads import Heads
from wilds_icon.method.objective import Domain, Objective
from wilds_icon.tasks.classification import Classification

EXPECTED = json.loads(Path(__file__).with_name("objective_values.json").read_text())
VIEWS = ("source_weak", "source_strong", "target_weak", "target_strong")


def recorded_heads():
    heads = Heads(nn.Linear(12, 4), n_clusters=4)
    named = {
        "classifier": heads.classifier,
        "cluster": heads.cluster_head,
        "eqinv": heads.eqinv_head,
    }
    for name, head in named.items():
        head.load_state_dict({k: torch.tensor(v) for k, v in EXPECTED["heads"][name].items()})
    return heads, named


@pytest.mark.parametrize("name", EXPECTED["cases"])
def test_terms_and_gradients_match_the_recorded_ones(name):
    case = EXPECTED["cases"][name]
    rule = {k: v for k, v in case.get("confident_rule", {}).items() if k != "pool_batches"}
    config = IconConfig(
        weights=case["weights"],
        topk=case["topk"],
        confident_pairs=case["confident_pairs"],
        entropy_temperature=case["entropy_temperature"],
        entropy_q=EXPECTED["tsallis_q"],
        threshold=EXPECTED["threshold"],
        cluster_backbone_epoch=0 if case["cluster_reaches_backbone"] else None,
        **rule,
    )
    objective = Objective(config, Classification(4))
    for step, batch in zip(case["steps"], EXPECTED["batches"], strict=False):
        heads, named = recorded_heads()
        x = {view: torch.tensor(batch[view], requires_grad=True) for view in VIEWS}
        source = Domain(x["source_weak"], x["source_strong"], torch.tensor(batch["source_labels"]))
        ranked = torch.tensor(batch[case["rank_on"]])
        loss = objective(
            heads, source, Domain(x["target_weak"], x["target_strong"], embedding=ranked)
        )
        loss.total.backward()

        terms = {term: value.item() for term, value in loss.terms.items()}
        assert terms == pytest.approx(step["terms"], abs=1e-4)
        assert loss.total.item() == pytest.approx(step["total"], abs=1e-4)
        shares = ("rank_same", "pairs_same", "pairs_different", "pairs_ignored")
        counts = [round(loss.health[share].item() * 28 * 28) for share in shares]
        assert counts == list(step["pair_counts"].values())
        leaves = x | {f"{key}.weight": head.weight for key, head in named.items()}
        for key, gradient in step["gradients"].items():
            torch.testing.assert_close(leaves[key].grad, torch.tensor(gradient), atol=1e-4, rtol=0)
