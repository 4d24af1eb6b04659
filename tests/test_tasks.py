"""Each kind of task beside a slow, obvious version, and inside the objective."""

import obvious
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from wilds_icon.method.config import IconConfig
from wilds_icon.method.heads import Heads
from wilds_icon.method.losses import thresholded_self_training
from wilds_icon.method.objective import Domain, Objective
from wilds_icon.tasks.detection import Detection
from wilds_icon.tasks.multitask import MultiTask
from wilds_icon.tasks.regression import Regression

seeds, sizes = st.integers(0, 2**16), st.integers(1, 9)


def assays(size, missing):
    labels = torch.randint(2, (size, 4)).double()
    return labels.masked_fill(torch.rand(size, 4) < missing, torch.nan)


@pytest.mark.parametrize(
    ("task", "slow"),
    [
        (Regression(), obvious.regression_pair_loss),
        (MultiTask(4), obvious.multitask_pair_loss),
        (Detection(2), obvious.pair_loss),
    ],
)
@given(seed=seeds, size=sizes, scale=st.sampled_from([0.1, 0.3, 2.0]))
def test_the_pair_loss_and_its_gradient_match_the_obvious_version(task, slow, seed, size, scale):
    torch.manual_seed(seed)
    views = (scale * torch.randn(2, size, task.n_outputs)).requires_grad_()
    pairs = torch.randint(-1, 2, (size, size)).float()
    found, expected = task.pair_loss(*views, pairs), slow(*views.double(), pairs.tolist())
    assert found.item() == pytest.approx(expected.item(), abs=1e-5)
    gradients = [torch.autograd.grad(loss, views)[0] for loss in (found, expected)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)


@given(seed=seeds, size=sizes, missing=st.sampled_from([0, 0.5, 1]))
def test_labels_pair_up_as_the_obvious_version_says(seed, size, missing):
    torch.manual_seed(seed)
    values, labels = torch.rand(size, 1), assays(size, missing)
    expected = obvious.regression_label_pairs(values.flatten().tolist())
    assert Regression().label_pairs(values).tolist() == expected
    assert MultiTask(4).label_pairs(labels).tolist() == obvious.multitask_label_pairs(
        labels.tolist()
    )


@given(seed=seeds, size=sizes, missing=st.sampled_from([0, 0.5, 1]))
def test_missing_labels_cost_nothing_and_give_no_gradient(seed, size, missing):
    torch.manual_seed(seed)
    logits, labels = torch.randn(size, 4, requires_grad=True), assays(size, missing)
    loss = MultiTask(4).loss(logits, labels).mean()
    assert loss.item() == pytest.approx(
        float(obvious.multitask_loss(logits.detach(), labels)), abs=1e-5
    )
    loss.backward()
    assert torch.equal(logits.grad == 0, labels.isnan())


def test_each_assay_has_its_own_confidence():
    logits = torch.tensor([[3.0, 0.1, -3.0, -0.1]])
    loss = thresholded_self_training(MultiTask(4), logits, logits, 0.7)
    assert loss.item() == pytest.approx(-2 * torch.tensor(3.0).sigmoid().log().item() / 4)


def test_regression_takes_labels_with_or_without_their_last_axis():
    outputs, labels = torch.tensor([[1.0], [2.0]]), torch.tensor([0.0, 4.0])
    for shaped in (labels, labels[:, None]):
        assert Regression().loss(outputs, shaped).tolist() == [1, 4]


@given(objects=st.integers(0, 900), background=st.integers(0, 900))
def test_the_new_data_gives_512_regions_of_which_at_most_256_are_objects(objects, background):
    labels = torch.tensor([1] * objects + [0] * background)
    rows = Detection(2).choose_regions(labels)
    assert labels[rows].sum() == min(objects, 256)
    assert len(rows) == len(rows.unique()) == min(512, min(objects, 256) + background)


def test_only_confident_boxes_become_labels():
    boxes, scores = torch.rand(3, 4), torch.tensor([0.9, 0.2, 0.5])
    found = Detection(2).confident_boxes(
        {"boxes": boxes, "labels": torch.ones(3), "scores": scores}
    )
    assert found.keys() == {"boxes", "labels"}
    assert torch.equal(found["boxes"], boxes[[0, 2]])


@pytest.mark.parametrize("detached", [False, True])
def test_a_detached_invariance_trains_the_classifier_alone(detached):
    torch.manual_seed(0)
    config = IconConfig(weights={"invariance": 1}, invariance_detached=detached)
    heads, features = Heads(nn.Linear(8, 2), 2), torch.randn(2, 6, 8, requires_grad=True)
    source, target = (Domain(x, x, torch.arange(6) % 2) for x in features)
    Objective(config, Detection(2))(heads, source, target).total.backward()
    assert heads.classifier.weight.grad.any()
    assert (features.grad is None) == detached


def test_a_models_own_losses_stand_in_for_the_tasks():
    config = IconConfig(weights={"source": 1, "self_training": 0.5})
    source, target = (
        Domain(torch.ones(2, 8), torch.ones(2, 8), loss=torch.tensor(x)) for x in (3.0, 4.0)
    )
    assert Objective(config, Detection(2))(Heads(nn.Linear(8, 2), 2), source, target).total == 5
