"""Each term beside its slow, obvious version, and at its edges."""

import copy
from dataclasses import replace

import obvious
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from wilds_icon.errors import UserError
from wilds_icon.method.config import IconConfig
from wilds_icon.method.heads import Heads
from wilds_icon.method.objective import Domain, Objective
from wilds_icon.method.terms import TERMS
from wilds_icon.tasks.classification import Classification

WIDTH, CLASSES = 6, 3
EVERY_TERM = IconConfig(weights=dict.fromkeys(TERMS, 1.0), topk=2, threshold=0.5)


def problem(seed=0, n_source=6, n_target=5, clusters=CLASSES):
    torch.manual_seed(seed)
    heads = Heads(nn.Linear(WIDTH, CLASSES), clusters)
    source, target = (
        Domain(*(2 * torch.randn(2, n, WIDTH)), torch.randint(CLASSES, (n,)), rows=torch.arange(n))
        for n in (n_source, n_target)
    )
    return heads, source, target


def with_leaves(heads, domains, dtype=torch.float32):
    heads = copy.deepcopy(heads).to(dtype)
    domains = [
        Domain(*(view.to(dtype).clone().requires_grad_() for view in (d.weak, d.strong)), d.labels)
        for d in domains
    ]
    return heads, domains, [*heads.parameters(), *(v for d in domains for v in (d.weak, d.strong))]


def gradients(value, leaves):
    found = torch.autograd.grad(value, leaves, retain_graph=True, materialize_grads=True)
    return [gradient.float() for gradient in found]


def loss_of(config, heads, source, target, **when):
    size = 0 if target is None else len(target.weak)
    target = target and replace(target, rows=torch.arange(size))
    return Objective(config, Classification(CLASSES), size)(heads, source, target, **when)


@settings(max_examples=25)
@given(
    seed=st.integers(0, 10_000),
    sizes=st.tuples(st.integers(2, 7), st.integers(2, 7), st.integers(2, 5)),
    settings=st.fixed_dictionaries(
        {
            "topk": st.integers(1, 3),
            "source_view": st.sampled_from(["weak", "strong"]),
            "self_training": st.sampled_from(["fixmatch", "noisy_student", "pseudo_label"]),
            "eqinv_cluster_on": st.sampled_from(["target", "both"]),
            "consistency_detached": st.booleans(),
            "cluster_backbone_epoch": st.sampled_from([None, 0, 1, 2]),
        }
    ),
)
def test_each_term_and_its_gradient_match_the_obvious_version(seed, sizes, settings):
    config = replace(EVERY_TERM, clusters=sizes[2], **settings)
    heads, *domains = problem(seed, *sizes)
    fast_heads, fast_domains, fast_leaves = with_leaves(heads, domains)
    slow_heads, slow_domains, slow_leaves = with_leaves(heads, domains, torch.float64)
    fast = loss_of(config, fast_heads, *fast_domains, epoch=1).terms
    slow = obvious.terms(config, slow_heads, *slow_domains, epoch=1)
    assert list(fast) == list(slow)
    for name in TERMS:
        assert fast[name].item() == pytest.approx(slow[name].item(), rel=1e-3, abs=1e-4), name
        expected = gradients(slow[name], slow_leaves)
        torch.testing.assert_close(
            gradients(fast[name], fast_leaves), expected, rtol=1e-3, atol=1e-3
        )


def one_class(heads, source, target):
    return heads, replace(source, labels=torch.zeros_like(source.labels)), target


def tied(value):
    def edge(heads, source, target):
        def flat(d):
            return Domain(
                torch.full_like(d.weak, value), torch.full_like(d.strong, value), d.labels
            )

        return heads, flat(source), flat(target)

    return edge


def saturated(heads, source, target):
    with torch.no_grad():
        for parameter in heads.parameters():
            parameter *= 1e4
    return heads, source, target


def collapsed(heads, source, target):
    with torch.no_grad():
        for head in (heads.classifier, heads.cluster_head, heads.eqinv_head):
            head.bias[0] = 1e4
    return heads, source, target


def single(heads, source, target):
    return heads, *(Domain(d.weak[:1], d.strong[:1], d.labels[:1]) for d in (source, target))


EDGES = {
    "one class": one_class,
    "tied features": tied(1.0),
    "dead features": tied(0.0),
    "saturated": saturated,
    "collapsed": collapsed,
    "one sample": single,
}


@pytest.mark.parametrize("mode", ["rank", "cosine", "prob"])
@pytest.mark.parametrize("edge", EDGES)
def test_edges_give_finite_terms_and_gradients(edge, mode):
    heads, *domains = EDGES[edge](*problem())
    heads, domains, leaves = with_leaves(heads, domains)
    loss = loss_of(replace(EVERY_TERM, confident_pairs=mode), heads, *domains)
    for name, value in (loss.terms | loss.health).items():
        assert value.isfinite(), name
    assert all(gradient.isfinite().all() for gradient in gradients(loss.total, leaves))


def test_with_nothing_confident_the_terms_that_need_confidence_are_zero():
    config = replace(
        EVERY_TERM, confident_pairs="prob", same_bound=1.0, different_bound=-1.0, threshold=1.0
    )
    heads, *domains = problem()
    heads, domains, leaves = with_leaves(heads, domains)
    loss = loss_of(config, heads, *domains)
    assert (loss.health["pairs_ignored"], loss.health["pseudo_labels_kept"]) == (1, 0)
    for name in ("consistency", "self_training", "cluster_self_training"):
        assert loss.terms[name] == 0
        assert not any(gradient.any() for gradient in gradients(loss.terms[name], leaves))


def test_losses_are_float32_under_autocast():
    heads, *domains = problem()
    rounded = [Domain(d.weak.bfloat16(), d.strong.bfloat16(), d.labels) for d in domains]
    widened = [Domain(d.weak.float(), d.strong.float(), d.labels) for d in rounded]
    with torch.autocast("cpu", torch.bfloat16):
        loss = loss_of(EVERY_TERM, heads, *rounded)
    torch.testing.assert_close(
        loss.terms, loss_of(EVERY_TERM, heads, *widened).terms, rtol=0, atol=0
    )
    assert loss.total.dtype == torch.float32


def test_a_term_is_logged_from_the_start_and_counts_from_its_epoch():
    config = IconConfig(weights={"source": 1, "invariance": 3}, start_epochs={"invariance": 2})
    before, after = (loss_of(config, *problem(), epoch=epoch) for epoch in (1, 2))
    assert before.terms["invariance"] > 0
    assert before.total == before.terms["source"]
    assert after.total == after.terms["source"] + 3 * after.terms["invariance"]


@pytest.mark.parametrize(("progress", "weight"), [(0, 0), (0.1, 0.5), (0.4, 2), (0.9, 2)])
def test_pseudo_label_ramps_up_over_the_first_steps(progress, weight):
    weights = {"source": 1, "self_training": 2}
    config = IconConfig(weights=weights, self_training="pseudo_label", threshold=0)
    loss = loss_of(config, *problem(), progress=progress)
    expected = loss.terms["source"] + weight * loss.terms["self_training"]
    assert loss.total.item() == pytest.approx(expected.item())


def test_noisy_student_learns_from_soft_labels():
    heads, source, target = problem()
    soft = torch.randn(5, CLASSES).softmax(1)
    config = replace(EVERY_TERM, self_training="noisy_student")
    loss = loss_of(config, heads, source, replace(target, labels=soft))
    expected = -(soft * heads.classifier(target.strong).log_softmax(1)).sum(1).mean()
    torch.testing.assert_close(loss.terms["self_training"], expected)


def test_dropout_reaches_only_the_classifier():
    heads, source, target = problem()
    plain = loss_of(EVERY_TERM, heads, source, target).terms
    heads.dropout.p = 0.5
    dropped = loss_of(EVERY_TERM, heads, source, target).terms
    changed = {name for name in TERMS if plain[name] != dropped[name]}
    assert changed == {
        "source",
        "self_training",
        "consistency",
        "invariance",
        "entropy",
        "neighbours",
    }


def test_the_state_dict_carries_the_pool_and_the_memory():
    config, task = replace(EVERY_TERM, confident_pairs="cosine"), Classification(CLASSES)
    used, restored = Objective(config, task), Objective(config, task)
    for seed in range(3):
        used(*problem(seed))
    restored.load_state_dict(used.state_dict())
    fresh, expected = loss_of(config, *problem(9)), used(*problem(9))
    torch.testing.assert_close(restored(*problem(9)).terms, expected.terms, rtol=0, atol=0)
    assert fresh.terms["consistency"] != expected.terms["consistency"]
    assert torch.equal(restored.environments.memory, used.environments.memory)


def test_missing_inputs_are_named():
    heads, source, target = problem()
    with pytest.raises(ValueError, match="batch of T"):
        loss_of(EVERY_TERM, heads, source, None)
    with pytest.raises(ValueError, match="needs labels"):
        loss_of(EVERY_TERM, heads, replace(source, labels=None), target)
    with pytest.raises(ValueError, match="`rows`"):
        Objective(EVERY_TERM, Classification(CLASSES))(heads, source, replace(target, rows=None))
    with pytest.raises(UserError, match="Did you mean cluster"):
        IconConfig(weights={"source": 1, "clutser": 1})


@pytest.mark.gpu
def test_the_objective_is_the_same_on_a_gpu():
    heads, *domains = problem()
    expected = loss_of(EVERY_TERM, heads, *domains).terms
    moved = [Domain(d.weak.cuda(), d.strong.cuda(), d.labels.cuda()) for d in domains]
    moved[1] = replace(moved[1], rows=torch.arange(5))
    found = Objective(EVERY_TERM, Classification(CLASSES), 5).cuda()(heads.cuda(), *moved).terms
    torch.testing.assert_close(found, expected, check_device=False, rtol=1e-4, atol=1e-4)
