"""Noisy Student and gradient accumulation in `adapt` and `classic`."""

from pathlib import Path

import pandas as pd
import pytest
import torch
from own_files import CLASSES, FROZEN, TUNED, read_csv
from small import assert_same_weights, interrupt, summary, weights
from test_classic import TINY as CLASSIC
from test_classic import downloaded

from wilds_icon.training.learner import Learner

TAUGHT = "--icon_self_training noisy_student --icon_self_training_weight 1"


@pytest.mark.parametrize("flags", [FROZEN, TUNED])
def test_the_student_learns_the_classes_of_the_baseline(cli, folders, flags, monkeypatch):
    views, labels, step = set(), [], Learner.step

    def watched(learner, source, target):
        if target is not None:
            views.update(target.views)
            labels.append(learner.pseudo_labels)
        return step(learner, source, target)

    monkeypatch.setattr(Learner, "step", watched)
    cli(folders, flags, "--algorithm NoisyStudent --verdict False").ok()
    assert views == {"strong"}
    assert torch.equal(labels[0], labels[-1])
    confidence, classes = labels[0].max(1)
    taught = sorted((CLASSES[c], f"{p:.4f}") for c, p in zip(classes, confidence, strict=True))
    rows = read_csv("run/source_only/predictions.csv")
    assert taught == sorted((row["prediction"], row["confidence"]) for row in rows)
    assert "verdict" not in summary("run")


@pytest.mark.parametrize(
    "flags",
    [
        f"{FROZEN} {TAUGHT} --icon_relabel_every 0 --icon_balanced --gradient_accumulation_steps 2",
        pytest.param(
            f"{TUNED} {TAUGHT} --icon_relabel_from best --gradient_accumulation_steps 2 "
            "--optimizer sam",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_student_that_accumulates_resumes_to_the_same_end(cli, aligned_folders, flags):
    cli(aligned_folders, flags, "--select last --log_dir whole").ok()
    interrupt(cli, aligned_folders, flags, "--select last", after=5)
    assert "Resuming from epoch 1" in cli(aligned_folders, flags, "--select last --resume").ok().err
    assert_same_weights("run", "whole")
    assert Path("run/terms.csv").read_text() == Path("whole/terms.csv").read_text()


@pytest.mark.parametrize("optimizer", ["sgd", "sam"])
def test_a_step_averages_its_batches(cli, tables, optimizer):
    """Every batch is all of S, with no augmentation or dropout, so three are the same as one."""
    flags = "--freeze_backbone --algorithm ERM --batch_size 64 --n_epochs 1 --steps_per_epoch 4"
    for count in (1, 3):
        more = f"--gradient_accumulation_steps {count} --log_dir run{count} --lr 0.1 --optimizer"
        cli(tables, flags, more, optimizer).ok()
    one, three = (weights(f"run{count}") for count in (1, 3))
    torch.testing.assert_close(three["classifier.weight"], one["classifier.weight"])
    tracked = "bottleneck.1.num_batches_tracked"
    assert three[tracked] == 3 * one[tracked]
    assert pd.read_csv("run3/terms.csv")["step"].tolist() == [4]


@pytest.mark.parametrize("flags", ["--algorithm NoisyStudent", "--self-training noisy_student"])
def test_classic_has_both(cli, flags):
    downloaded(Path("DIR"))
    cli(
        "classic DIR -d OfficeHome -s Ar -t Cl", CLASSIC, flags, "--gradient-accumulation-steps 2"
    ).ok()
    config = summary("logs/Ar2Cl")["config"]
    assert (config["icon_self_training"], config["gradient_accumulation_steps"]) == (
        "noisy_student",
        2,
    )
    state = torch.load("logs/Ar2Cl/checkpoint.pth")["training"]
    assert len(state["pseudo_labels"]) == len(read_csv("logs/Ar2Cl/source_only/predictions.csv"))
