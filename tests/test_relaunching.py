"""Coming back to a run: with other workers, on Windows, to evaluate it, or after a NaN on `val`."""

import json
import math
import re
import shutil
import tarfile
from pathlib import Path

import pytest
import torch
from small import DIGITS, ICON, SHORT, checkpoint, interrupt, summary

from wilds_icon.wilds import submission
from wilds_icon.wilds.data.digits import DigitsDataset
from wilds_icon.wilds.settings.resolve import resolve
from wilds_icon.wilds.submission import faults
from wilds_icon.wilds.train import folder as folders
from wilds_icon.wilds.train.checkpoints import write_predictions
from wilds_icon.wilds.train.folder import TrainFolder

ERM = f"{SHORT} --algorithm ERM"
WORKERS = (
    "--loader_kwargs num_workers=1 prefetch_factor=3 pin_memory=False "
    "--unlabeled_loader_kwargs num_workers=1 pin_memory=False"
)


def stop_after_one_epoch(cli, *flags):
    interrupt(cli, *flags, after=0)


def names_with_colons(folder="."):
    return [path.name for path in Path(folder).rglob("*") if ":" in path.name]


@pytest.fixture
def windows(monkeypatch):
    monkeypatch.setattr(folders, "COLONS_ALLOWED", False)


@pytest.mark.slow
def test_a_run_resumes_with_other_workers_and_keeps_its_teacher(cli, loop):
    flags = ICON, loop, "--icon_self_training noisy_student --teacher_n_epochs 1"
    cli(*flags, "--log_dir whole").ok()
    stop_after_one_epoch(cli, *flags)
    assert "Reusing the teacher" in cli(*flags, WORKERS, "--resume").ok().err
    found, expected = checkpoint()["algorithm"], checkpoint("whole")["algorithm"]
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_a_sweep_skips_replicates_that_had_other_workers(cli, launched):
    flags = f"sweep {DIGITS} --algorithm ERM --n_epochs 1 --log_dir runs"
    cli(flags).ok()
    assert cli(flags, WORKERS).ok().out.count("skipped") == 3


def test_replicates_may_differ_in_workers_but_not_in_what_is_loaded():
    def faults_with(**loader_kwargs):
        flags = [{"seed": 0}, {"seed": 1}, {"seed": 2, "loader_kwargs": loader_kwargs}]
        configs = [resolve({"dataset": "fmow", "algorithm": "ICON", **it}) for it in flags]
        return faults("fmow", [TrainFolder(config) for config in configs])

    assert faults_with(num_workers=16, persistent_workers=True) == []
    assert "--loader_kwargs was" in faults_with(num_workers=16, drop_last=False)[0]


def test_a_run_on_windows_has_no_colons_and_resumes(cli, loop, windows):
    flags = ICON, loop, "--icon_self_training noisy_student --teacher_n_epochs 1 --save_step 1"
    stop_after_one_epoch(cli, *flags)
    assert names_with_colons() == []
    cli(*flags, "--resume").ok()
    cli(*flags, "--eval_only").ok()
    cli(*flags, "--eval_only --eval_epoch 0").ok()
    cli(*flags, "--teacher_model_path logs/teacher --n_epochs 1 --log_dir student").ok()
    assert names_with_colons() == []
    assert Path("logs/digits_split_test_seed_0_epoch_best_pred.csv").exists()
    assert summary()["last_epoch"] == 1


@pytest.mark.parametrize("last_is_gone", [False, True])
def test_a_folder_from_windows_resumes_elsewhere(cli, loop, last_is_gone):
    stop_after_one_epoch(cli, ICON, loop)
    for name in names_with_colons("logs"):
        Path("logs", name).rename(Path("logs", name.replace(":", "_")))
    if last_is_gone:
        last = Path("logs/digits_seed_0_epoch_last_model.pth")
        last.replace(f"{last}.previous")
    assert "nothing to resume" not in cli(ICON, loop, "--resume").ok().err
    assert names_with_colons() == []
    assert checkpoint()["epoch"] == 1


def test_a_submission_from_windows_has_the_leaderboards_names_in_its_archive(tmp_path, windows):
    (tmp_path / "predictions").write_text("1\n")
    names = {
        "fmow": "fmow_split:id_val_seed:0_epoch:best_pred.csv",
        "poverty": "poverty_split:test_fold:A_epoch:best_pred.csv",
    }
    for dataset in (*names, "fmow"):  # one at a time, and then one again
        entry = submission.Entry(dataset, "ICON", {names[dataset]: tmp_path / "predictions"})
        packed = submission.write([entry], tmp_path / "entry")
    assert names_with_colons(tmp_path) == []
    with tarfile.open(packed) as archive:
        assert set(archive.getnames()) == {f"{dataset}/{name}" for dataset, name in names.items()}


@pytest.mark.parametrize("command", [ICON, ERM], ids=["ICON", "ERM"])
def test_eval_only_evaluates_a_given_file(cli, loop, command):
    cli(command, loop, "--log_dir run").ok()
    shutil.copy("run/digits_seed:0_epoch:best_model.pth", "model.pth")
    torch.save(checkpoint("run", "best")["algorithm"], "bare.pth")
    name = "digits_split:test_seed:0_epoch:best_pred.csv"
    for stem in ("model", "bare"):
        flags = f"--eval_only --pretrained_model_path {stem}.pth --log_dir {stem}"
        assert f"Evaluating {stem}.pth" in cli(command, loop, flags).ok().err
        assert Path(stem, name).read_text() == Path("run", name).read_text()


def test_eval_only_never_takes_one_model_for_another(cli, loop):
    cli(ICON, loop, "--n_epochs 1 --log_dir first").ok()
    weights = checkpoint("first")["algorithm"]
    torch.save(weights, "start.pth")
    torch.save(weights, "other.pth")
    backbone = {key.replace("model.", "base_model.", 1): x for key, x in weights.items()}
    torch.save(dict(list(backbone.items())[:-2]), "swav.pth")
    own = ICON, loop, "--n_epochs 1 --pretrained_model_path start.pth"
    cli(*own).ok()
    assert "Evaluating logs/digits_seed:0_epoch:best_model.pth" in cli(*own, "--eval_only").ok().err

    flags = ICON, loop, "--eval_only --pretrained_model_path"
    cli(*flags, "other.pth").refused("did not start from other.pth", "--log_dir")
    cli(*flags, "absent.pth --log_dir new").refused("no checkpoint file at absent.pth")
    cli(*flags, "swav.pth --log_dir new").refused("swav.pth", "no classifier")
    cli(*flags, "other.pth --log_dir new --eval_epoch 0").refused("no run", "--eval_epoch")
    cli(*flags, "other.pth --log_dir new --load_featurizer_only").refused("no run")
    assert not Path("new").exists()


@pytest.fixture
def val_scores(monkeypatch):
    """A list whose values stand in turn for the accuracy on `val` of a trained model."""
    scores, evaluate = [], DigitsDataset.eval

    def scored(dataset, predictions, labels, metadata, *args, **kwargs):
        metrics, text = evaluate(dataset, predictions, labels, metadata, *args, **kwargs)
        on_val = len(labels) == round(0.03 * len(dataset.get_subset("val")))
        if on_val and not torch.equal(predictions, labels) and scores:
            metrics["acc_avg"] = scores.pop(0)
        return metrics, text

    monkeypatch.setattr(DigitsDataset, "eval", scored)
    return scores


ONLY_VAL = "--evaluate_all_splits False"


@pytest.mark.parametrize(
    ("scores", "flags", "selected"),
    [
        ([math.nan, 0.5, math.nan], "", 1),
        ([math.nan, 0.5, 0.6], "--val_metric_decreasing True", 1),
        ([0.4, math.inf, 0.5], "", 2),
        ([math.nan] * 3, "", 0),
    ],
)
def test_any_finite_score_beats_one_that_is_not(cli, loop, val_scores, scores, flags, selected):
    val_scores += scores
    outcome = cli(ERM, loop, ONLY_VAL, "--n_epochs 3", flags).ok()
    assert checkpoint(epoch="best")["epoch"] == summary()["selected_epoch"] == selected
    assert re.search("acc_avg on `val` is (nan|inf)", outcome.err)


def test_a_stored_nan_is_beaten_after_a_resume(cli, loop, val_scores):
    val_scores += [math.nan, 0.5]
    stop_after_one_epoch(cli, ICON, loop, ONLY_VAL)
    stored = checkpoint() | {"best_val_metric": math.nan}
    torch.save(stored, "logs/digits_seed:0_epoch:last_model.pth")
    cli(ICON, loop, ONLY_VAL, "--resume").ok()
    assert checkpoint(epoch="best")["epoch"] == summary()["selected_epoch"] == 1


@pytest.mark.filterwarnings("ignore:An input array is constant")
def test_submit_refuses_predictions_whose_score_on_val_is_nan(cli, miniature):
    flags = {"dataset": "poverty", "algorithm": "ERM", "root_dir": str(miniature("poverty"))}
    for fold in "ABCDE":
        run = TrainFolder(resolve(flags | {"dataset_kwargs": {"fold": fold}}), f"runs/{fold}")
        run.path.mkdir(parents=True)
        run.summary.write_text(json.dumps({"format": 1, "config": run.config.to_flags()}))
        dataset = submission._open(run, None)
        for split in dataset.split_dict:
            labels = dataset.get_subset(split).y_array
            # A constant has no correlation with anything.
            write_predictions(run.predictions(split, "best"), labels * (fold != "C"))
    outcome = cli("submit runs --out entry").refused("val_fold:C", "no finite r_wg")
    assert "fold:A" not in outcome.err
