"""`train --trial`, and the arithmetic of its forecast. `benchmarks/forecast.py` times it."""

import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from small import QUICK, SMALL, summary, with_loops

from wilds_icon.runtime import stopwatch
from wilds_icon.runtime.stopwatch import Timing
from wilds_icon.training.learner import Learner
from wilds_icon.wilds.train.trial import Size, forecast_seconds

DIGITS = "--algorithm ICON --dataset digits --frac 0.03 --batch_size 16 --unlabeled_batch_size 16"
TRIAL = f"train --trial {DIGITS}"
EIGHT = SMALL | {
    "camelyon17": "--model small_cnn --target_resolution 16 16 --frac 0.2 --unlabeled_frac 0.0002",
    "iwildcam": f"{SMALL['iwildcam']} --icon_umap_dim 8",
}
WITH_TEACHER = {"teacher: training", "teacher: evaluation", "teacher: saving", "labelling"}


def stages(outcome):
    return set(re.findall(r"^  (\S.*?) +\d+:\d\d:\d\d", outcome.ok().out, re.MULTILINE))


@pytest.mark.slow
@pytest.mark.usefixtures("small_models", "linear_umap")
@with_loops(EIGHT, also_in_wilds=["iwildcam", "civilcomments", "ogb-molpcba"])
def test_a_trial_goes_through_every_stage_and_leaves_nothing(cli, loop, miniature, dataset):
    before = list(Path().iterdir())
    flags = "-d", dataset, "--root_dir", miniature(dataset), QUICK, EIGHT[dataset]
    outcome = cli("train --trial --algorithm ICON", loop, *flags)
    expected = {"set-up", "training", "evaluation", "saving", "in all"}
    expected |= set() if dataset in ("amazon", "civilcomments") else WITH_TEACHER | {"teacher"}
    expected |= set() if dataset in ("poverty", "globalwheat", "ogb-molpcba") else {"review"}
    assert stages(outcome) == expected | ({"UMAP"} if dataset == "iwildcam" else set())
    for words in ("Loading the checkpoint", "Peak memory", "Disk", "The trial passed"):
        assert words in outcome.out
    assert list(Path().iterdir()) == before


def test_a_trial_turns_on_at_once_the_terms_that_the_run_reaches(cli, monkeypatch):
    started, step = set(), Learner.step

    def watched(learner, *batches):
        started.add(learner.icon.started(learner.position.epoch))
        return step(learner, *batches)

    monkeypatch.setattr(Learner, "step", watched)
    cli(TRIAL, "--n_epochs 30 --icon_cluster_start_epoch 29 --icon_invariance_start_epoch 30").ok()
    (terms,) = started
    assert "cluster" in terms
    assert "invariance" not in terms


def test_a_trial_leaves_the_run_in_its_folder_as_it_is(cli):
    cli("train", DIGITS, "--n_epochs 1").ok()
    before = {path: path.stat().st_mtime_ns for path in Path("logs").rglob("*")}
    cli(TRIAL).refused("holds a finished run")
    cli(TRIAL, "--overwrite").ok()
    assert {path: path.stat().st_mtime_ns for path in Path("logs").rglob("*")} == before
    cli(TRIAL, "--eval_only").refused("--eval_only")


def test_a_run_that_will_not_fit_is_told_what_to_change(cli, monkeypatch):
    def run_out(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    cli(TRIAL).refused("of disk", "--log_dir")
    monkeypatch.setattr(Learner, "step", run_out)
    halved = "--batch_size 8 --unlabeled_batch_size 8 --gradient_accumulation_steps 2"
    cli(TRIAL).refused("does not fit in memory", halved)
    assert not list(Path().iterdir())


def test_a_sweep_starts_its_replicates_only_after_the_trial_has_passed(cli, launched):
    flags = "sweep --trial --log_dir runs --n_epochs 1", DIGITS
    outcome = cli(*flags, "--model_kwargs width=3")
    assert (outcome.status, launched) == (2, ["trial"])
    assert "no replicate was started" in outcome.err
    cli(*flags).ok()
    assert launched[1:] == ["trial", "seed_0", "seed_1", "seed_2"]
    assert [summary(f"runs/seed_{seed}")["seed"] for seed in range(3)] == [0, 1, 2]


def test_the_forecast_grows_with_the_data_and_counts_warming_up_once():
    timings = [
        Timing("set-up", None, 5.0),
        Timing("training", "train", 17.0, [14.0, 1.0, 1.0, 1.0]),
        Timing("saving", None, 0.5),
        Timing("training", "train", 7.0, [4.0, 1.0, 1.0, 1.0]),
        Timing("saving", None, 0.5),
    ]
    rounds = dict.fromkeys(("training", "saving"), Size(2, 10))
    # An epoch has 400 batches of a second, and 3 seconds in which the loader starts.
    expected = {"set-up": 5, "training": 10 + 10 * 403, "saving": 5}
    assert forecast_seconds(timings, {"train": Size(40, 4000)}, rounds) == expected


def test_a_stage_is_not_charged_for_the_stages_within_it(monkeypatch):
    clock = iter(range(100))
    monkeypatch.setattr(stopwatch, "time", SimpleNamespace(perf_counter=lambda: next(clock)))
    with stopwatch.recording() as timings, stopwatch.timed("teacher"), stopwatch.timed("training"):
        stopwatch.lap()
        stopwatch.lap()
    seconds = {timing.stage: timing.seconds for timing in timings}
    assert seconds == {"set-up": 2, "teacher": 2, "teacher: training": 3}
