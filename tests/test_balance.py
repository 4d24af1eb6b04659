"""`--icon_balanced`: T's batches are drawn by its pseudo-labels."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from small import QUICK, SMALL, checkpoint, interrupt

from wilds_icon.data.sampling import MOST_REPEATS, balancing_weights
from wilds_icon.training.learner import Learner

STUDENT = (
    "train --algorithm ICON --dataset digits --frac 0.2 --icon_self_training noisy_student "
    "--icon_balanced --icon_soft_labels --teacher_n_epochs 1 --n_epochs 2"
)


@given(st.lists(st.integers(1, 500), min_size=1, max_size=5))
def test_classes_are_drawn_equally_often_unless_a_row_would_repeat_too_much(counts):
    labels = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts)) * 2
    weights = balancing_weights(labels)
    assert weights.sum().item() == pytest.approx(1)
    assert weights.max() <= weights.min() * MOST_REPEATS * len(counts) * (1 + 1e-9)
    shares = torch.stack([part.sum() for part in weights.split(counts)])
    common = torch.tensor(counts) * len(counts) * MOST_REPEATS >= sum(counts)
    assert shares[common].tolist() == pytest.approx([shares.max().item()] * int(common.sum()))
    assert torch.equal(balancing_weights(torch.eye(10)[labels] * 0.9 + 0.01), weights)


def test_each_epoch_draws_by_its_own_labels(cli, loop, monkeypatch):
    rare, step = {0: [], 1: []}, Learner.step

    def relabel(learner, *_):
        rows = torch.arange(len(learner.data.target))
        learner.pseudo_labels = (rows % 10 == learner.position.epoch).long()

    def watched(learner, source, target):
        epoch = learner.position.epoch
        if target is not None:  # the teacher has no T
            rare[epoch] += (target.rows % 10 == epoch).tolist()
        return step(learner, source, target)

    monkeypatch.setattr(Learner, "_relabel", relabel)
    monkeypatch.setattr(Learner, "step", watched)
    cli(STUDENT, loop).ok()
    assert [sum(drawn) / len(drawn) for drawn in rare.values()] == pytest.approx(
        [0.5] * 2, abs=0.07
    )


@pytest.mark.slow
def test_a_run_that_stops_within_an_epoch_draws_the_same_batches_again(cli):
    cli(STUDENT, "--log_dir whole").ok()
    interrupt(cli, STUDENT)
    assert "Resuming from epoch 1, batch 3." in cli(STUDENT, "--resume").ok().err
    torch.testing.assert_close(
        checkpoint()["algorithm"], checkpoint("whole")["algorithm"], rtol=0, atol=0
    )


def test_a_task_without_classes_is_refused(cli, miniature):
    flags = "-d poverty --icon_balanced --root_dir", miniature("poverty"), QUICK, SMALL["poverty"]
    cli("train --algorithm ICON", *flags).refused("--icon_balanced needs one class")
