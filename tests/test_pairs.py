"""Pair labels, the pair loss, and the two things that remember earlier batches."""

import obvious
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from wilds_icon.method import pairs
from wilds_icon.method.config import IconConfig
from wilds_icon.method.eqinv import Environments
from wilds_icon.method.pairs import ConfidentPairs, pair_loss, rank_pairs
from wilds_icon.tasks.multitask import MultiTask

seeds = st.integers(0, 10_000)
bounds = st.none() | st.sampled_from([-0.5, 0.25, 0.5, 0.75])


@given(seed=seeds, topk=st.integers(1, 5), levels=st.integers(1, 6))
def test_rank_pairs_match_the_obvious_version_with_many_ties(seed, topk, levels):
    torch.manual_seed(seed)
    features = torch.randint(levels, (9, 5)).float()
    assert rank_pairs(features, topk).tolist() == obvious.rank_pairs(features, topk)


def test_rank_pairs_ignore_the_order_within_the_top():
    features = torch.tensor([[3.0, 2, 1], [2, 3, 1], [3, 1, 2]])
    assert rank_pairs(features, 2).tolist() == [[1, 1, -1], [1, 1, -1], [-1, -1, 1]]


@given(seed=seeds, size=st.integers(1, 6))
def test_pair_loss_matches_the_obvious_version_with_ignored_pairs(seed, size):
    torch.manual_seed(seed)
    weak, strong = torch.randn(2, size, 4)
    labels = torch.randint(-1, 2, (size, size)).float()
    torch.testing.assert_close(
        pair_loss(weak, strong, labels), obvious.pair_loss(weak, strong, labels)
    )


def test_a_certain_and_wrong_pair_costs_minus_log_epsilon():
    logits = torch.tensor([[1e4, 0.0]])
    assert pair_loss(logits, logits, -torch.ones(1, 1)).item() == pytest.approx(16.118, abs=1e-3)


@given(
    seed=seeds,
    mode=st.sampled_from(["cosine", "prob"]),
    ratios=st.sampled_from([(0.1, 0.5), (0.1, 0.005), (0, 0), (0, 1), (1, 0), (0.5, 0.5)]),
    same_bound=bounds,
    different_bound=bounds,
)
def test_confident_pairs_match_the_obvious_version(seed, mode, ratios, same_bound, different_bound):
    config = IconConfig(
        confident_pairs=mode,
        same_ratio=ratios[0],
        different_ratio=ratios[1],
        same_bound=same_bound,
        different_bound=different_bound,
    )
    torch.manual_seed(seed)
    label, history = ConfidentPairs(config), []
    for logits in torch.randn(33, 4, 3):
        vectors = torch.nn.functional.normalize(logits) if mode == "cosine" else logits.softmax(1)
        similarity = vectors @ vectors.T
        earlier = [value for batch in history[-29:] for value in batch]
        expected = obvious.confident_pairs(similarity.tolist(), earlier, config)
        assert label(logits).tolist() == expected
        history.append(similarity.flatten().tolist())


def test_a_pair_that_meets_both_thresholds_is_ignored():
    assert not ConfidentPairs(IconConfig(confident_pairs="prob"))(torch.zeros(4, 2)).any()


@pytest.mark.parametrize(("size", "kept"), [(316, 12), (317, 10)])
def test_batches_of_over_100_000_pairs_pool_only_ten(size, kept):
    label = ConfidentPairs(IconConfig(confident_pairs="cosine"))
    for logits in torch.randn(12, size, 3):
        label(logits)
    assert len(label.pool) == kept


@settings(max_examples=8)
@given(seed=seeds, size=st.integers(150, 400))
def test_environments_remember_the_latest_500_samples_a_class(seed, size):
    torch.manual_seed(seed)
    split, memory = Environments(n_classes=2, n_clusters=3), []
    for _ in range(8):
        logits, labels = torch.randn(size, 3), torch.randint(2, (size,))
        memory = [*memory, *zip(labels.tolist(), logits.argmax(1).tolist(), strict=True)][-1000:]
        found = split(logits, labels)
    expected = obvious.halves(logits, labels.tolist(), memory)
    assert [set(rows.tolist()) for rows in found] == [set(rows) for rows in expected]


@given(seed=seeds, levels=st.sampled_from([1, 3, 10**6]), rank=st.integers(1, 60))
def test_bisection_finds_the_exact_value_of_a_rank(seed, levels, rank):
    torch.manual_seed(seed)
    values = (torch.randn(3, 20).clamp(-1, 1) * levels).round() / levels
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pairs, "JOINED_VALUES", 0)
        found = pairs.kth_smallest(list(values.sort().values), [rank, 1, 60])
    assert found.tolist() == [values.flatten().kthvalue(k).values.item() for k in (rank, 1, 60)]


@pytest.mark.parametrize("loss", [pair_loss, MultiTask(4).pair_loss])
def test_a_large_batch_in_blocks_has_the_same_loss_and_gradients(loss, monkeypatch):
    torch.manual_seed(0)
    logits, labels = (
        torch.randn(2, 11, 4, requires_grad=True),
        torch.randint(-1, 2, (11, 11)).float(),
    )
    whole = loss(*logits, labels)
    monkeypatch.setattr(pairs, "BLOCK_PAIRS", 33)
    blocks = loss(*logits, labels)
    torch.testing.assert_close(blocks, whole)
    torch.testing.assert_close(*(torch.autograd.grad(it, logits) for it in (blocks, whole)))
