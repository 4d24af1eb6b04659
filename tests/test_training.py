"""Whole runs on a share of digits, in each loop."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from own_files import contents
from sklearn.datasets import load_digits
from small import ICON, SHORT, STATEFUL, interrupt, summary
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from wilds_icon.method import objective
from wilds_icon.method.terms import TERMS
from wilds_icon.training import learner
from wilds_icon.wilds.data import digits

# Enough digits and steps to learn from.
LEARNS = "--frac 0.1 --unlabeled_batch_size 8"


def checkpoint(folder, name="last", seed=0):
    return torch.load(Path(folder, f"digits_seed:{seed}_epoch:{name}_model.pth"), weights_only=True)


def weights(folder, name="last", seed=0):
    saved = checkpoint(folder, name, seed)
    tensors = [*saved["algorithm"].values(), *saved.get("icon", {}).get("heads", {}).values()]
    return torch.cat([tensor.flatten() for tensor in tensors])


@pytest.fixture
def whole(cli_once, loop):
    """Puts a finished run with all kinds of state in the folder `whole`, and returns its flags."""
    flags = ICON, STATEFUL, loop, "--log_every 1"
    assert "nothing to resume" in cli_once(*flags, "--log_dir whole --resume").err
    return flags


def test_a_run_writes_its_files_and_they_agree(cli, loop):
    outcome = cli(ICON, loop, "--n_epochs 3 --seed 3 --log_every 5").ok()
    found = summary("logs")
    assert outcome.err.startswith(f"Loop: {found['loop']}, because")
    assert found["loop"] == ("builtin" if "builtin" in loop else "wilds")
    assert (found["format"], found["algorithm"], found["seed"]) == (1, "ICON", 3)
    assert found["versions"]["torch"] == torch.__version__.split("+")[0]
    assert found["selected_by"] == "val.acc_avg"
    scores = pd.read_csv("logs/val_eval.csv", float_precision="round_trip")["acc_avg"]
    assert found["selected_epoch"] == scores.idxmax() == checkpoint("logs", "best", 3)["epoch"]
    assert found["metrics"]["val"]["acc_avg"] == scores.max()
    assert found["last_metrics"]["val"]["acc_avg"] == scores[2]
    assert found["metrics"].keys() == {"train", "id_val", "val", "test"}
    assert "Average acc" in Path("logs/log.txt").read_text()

    terms = pd.read_csv("logs/terms.csv")
    assert terms["step"].tolist() == [5, 8, 13, 16, 21, 24]
    expected = {*TERMS[:-3], "objective", "pairs_same", "pairs_ignored", "clusters_in_use"}
    assert expected <= set(terms.columns)
    curve = EventAccumulator("logs/tensorboard").Reload().Scalars("train/cluster")
    assert [point.value for point in curve] == pytest.approx(terms["cluster"].tolist())


@pytest.mark.slow
def test_predictions_are_in_the_splits_order(cli, loop):
    cli(ICON, loop, "--frac 1 --n_epochs 1 --batch_size 96 --unlabeled_batch_size 4").ok()
    for split in ("id_val", "val", "test"):
        predictions = np.loadtxt(f"logs/digits_split:{split}_seed:0_epoch:best_pred.csv")
        accuracy = (predictions == digits.DigitsDataset().get_subset(split).y_array.numpy()).mean()
        assert accuracy == pytest.approx(summary("logs")["metrics"][split]["acc_avg"])
        assert accuracy > 0.5


def test_the_same_seed_gives_the_same_run_and_another_does_not(cli, whole):
    cli(*whole, "--log_dir same").ok()
    cli(*whole, "--log_dir other --seed 1").ok()
    assert torch.equal(weights("whole"), weights("same"))
    assert Path("whole/terms.csv").read_text() == Path("same/terms.csv").read_text()
    assert not torch.equal(weights("whole"), weights("other", seed=1))


def test_shuffling_the_hidden_labels_changes_no_weight(cli, whole, monkeypatch):
    shuffled = load_digits()
    hidden = digits._uci()[2] == digits.SPLITS["test"]
    shuffled.target[hidden] = np.random.default_rng(0).permutation(shuffled.target[hidden])
    monkeypatch.setattr(digits, "load_digits", lambda: shuffled)
    cli(*whole, "--log_dir shuffled").ok()
    assert (digits.DigitsDataset().y_array[5000:].numpy() != load_digits().target).mean() > 0.5
    for name in ("best", "last"):
        assert torch.equal(weights("whole", name), weights("shuffled", name))


@pytest.mark.parametrize("algorithm", ["ERM", "FixMatch", "PseudoLabel", "NoisyStudent"])
def test_each_baseline_learns_digits(cli, loop, algorithm):
    cli(SHORT, LEARNS, loop, "--teacher_n_epochs 2 --algorithm", algorithm).ok()
    assert summary("logs")["metrics"]["id_val"]["acc_avg"] > 0.7
    assert Path("logs/teacher").exists() == (algorithm == "NoisyStudent")


@pytest.mark.parametrize(
    "flags",
    [
        "--precision bf16",
        "--optimizer AdamW --lr 0.003 --scheduler cosine_schedule_with_warmup",
        "--optimizer Adam --lr 0.003 --scheduler StepLR --scheduler_kwargs gamma=0.5",
        "--scheduler ReduceLROnPlateau --scheduler_metric_name acc_avg --max_grad_norm 1",
        "--train_loader group --groupby_fields y --n_groups_per_batch 9",
        "--icon_self_training noisy_student --teacher_n_epochs 1 --soft_pseudolabels",
    ],
)
@pytest.mark.slow
def test_wilds_flags_change_the_run_and_it_still_learns(cli, cli_once, flags):
    cli_once(ICON, LEARNS, "--log_dir plain")
    cli(ICON, LEARNS, flags).ok()
    assert not torch.equal(weights("logs"), weights("plain"))
    assert summary("logs")["metrics"]["id_val"]["acc_avg"] > 0.4


@pytest.mark.slow
def test_loader_workers_do_not_change_the_run(cli):
    cli(ICON, "--log_dir plain").ok()
    cli(ICON, "--loader_kwargs num_workers=2 --unlabeled_loader_kwargs num_workers=1").ok()
    assert torch.equal(weights("logs"), weights("plain"))


@pytest.mark.slow
def test_umap_gives_the_rows_that_the_pairs_read(cli, monkeypatch):
    ranked, rank_pairs = [], objective.rank_pairs
    monkeypatch.setattr(objective, "rank_pairs", lambda x, k: ranked.append(x) or rank_pairs(x, k))
    torch.set_num_threads(3)
    cli(ICON, "--icon_umap_dim 8 --icon_topk 2").ok()
    assert torch.get_num_threads() == 3
    assert {features.shape for features in ranked} == {(18, 8)}
    # Each of the 43 new samples has one row in each of the two epochs.
    assert len(torch.cat(ranked).unique(dim=0)) == 2 * 43


@pytest.mark.slow
def test_the_teacher_is_trained_once_and_labels_before_the_student_does(cli, loop, monkeypatch):
    labellers, label_all = [], learner.label_all

    def spy(network, *args, **kwargs):
        labellers.append(network.heads.classifier.weight.detach().clone())
        return label_all(network, *args, **kwargs)

    monkeypatch.setattr(learner, "label_all", spy)
    flags = ICON, STATEFUL, loop, "--n_epochs 4 --save_step 1 --seed 0 --batch_size 32"
    cli(*flags).ok()
    teacher = summary("logs/teacher")["config"]
    assert (teacher["algorithm"], teacher["n_epochs"], teacher["batch_size"]) == ("ERM", 1, 32)
    assert teacher["gradient_accumulation_steps"] == 1
    assert teacher["additional_train_transform"] == "randaugment"
    expected = [checkpoint("logs/teacher", "best"), checkpoint("logs", 1)]
    for found, saved in zip(labellers, expected, strict=True):
        assert torch.equal(found, saved["algorithm"]["model.fc.weight"])

    before, first = contents("logs/teacher"), weights("logs")
    assert "Reusing the teacher" in cli(*flags, "--overwrite").ok().err
    assert contents("logs/teacher") == before
    cli(*flags, "--log_dir given --teacher_model_path logs/teacher").ok()
    assert torch.equal(weights("given"), first)
    assert not Path("given/teacher").exists()


def test_the_student_starts_from_the_teacher_which_got_the_initial_weights(cli, loop):
    cli(SHORT, "--algorithm ERM --n_epochs 1 --log_dir start").ok()
    start = Path("start/digits_seed:0_epoch:last_model.pth")
    cli(ICON, STATEFUL, loop, "--lr 0 --n_epochs 1 --pretrained_model_path", start).ok()
    assert summary("logs/teacher")["config"]["pretrained_model_path"] == str(start)
    student, teacher = checkpoint("logs")["algorithm"], checkpoint("logs/teacher")["algorithm"]
    assert torch.equal(student["model.fc.weight"], teacher["model.fc.weight"])
    count = "model.dense.2.num_batches_tracked"
    assert teacher[count] > checkpoint("start")["algorithm"][count]


def test_a_teacher_with_other_settings_is_not_reused(cli):
    cli(ICON, STATEFUL, "--n_epochs 1").ok()
    for path in Path("logs").glob("*.*"):
        path.unlink()
    cli(ICON, STATEFUL, "--teacher_n_epochs 2").refused("teacher", "--n_epochs was 1, not 2")


def test_a_finished_run_is_replaced_only_when_asked(cli, cli_once, loop):
    cli_once(ICON, loop, "--save_step 1")
    others = [Path("logs/notes_eval.csv"), Path("logs/digits_seed:10_epoch:best_model.pth")]
    for path in others:
        path.write_text("epoch,mine\n")
    before = contents("logs")
    cli(ICON, loop, "--seed 1").refused("finished run", "--overwrite")
    cli(ICON, loop, "--overwrite --pretrained_model_path", Path("logs/log.txt")).refused("log.txt")
    cli(ICON, loop, "--overwrite --model_kwargs depth=3").refused("depth")
    own = Path("logs/digits_seed:0_epoch:best_model.pth")
    cli(ICON, loop, "--overwrite --pretrained_model_path", own).refused("would replace it")
    cli(ICON, loop, "--resume --lr 0.5").refused("--lr was 0.03, not 0.5")
    cli(ICON, loop, "--resume --algorithm ERM").refused("--algorithm was ICON, not ERM")
    cli(ICON, loop, "--eval_only --frac 0.05").refused("--frac was 0.03, not 0.05")
    assert contents("logs") == before

    cli(ICON, loop, "--seed 1 --n_epochs 1 --overwrite").ok()
    assert (summary("logs")["seed"], len(pd.read_csv("logs/terms.csv"))) == (1, 1)
    assert not list(Path("logs").glob("*seed:0*"))
    assert all(path.read_text() == "epoch,mine\n" for path in others)


@pytest.mark.parametrize("name", ["log.txt", "config.json", "val_eval.csv"])
def test_a_users_own_file_is_not_replaced_unasked(cli, name):
    Path(name).write_text("[1]")
    cli(ICON, "--log_dir .").refused(name, "--overwrite")
    assert contents(".") == {Path(name): b"[1]"}


@pytest.mark.parametrize("algorithm", ["ICON", "ERM"])
def test_a_run_interrupted_while_it_evaluates_resumes_to_every_split(
    cli, loop, algorithm, monkeypatch
):
    flags = SHORT, loop, "--algorithm", algorithm
    score = digits.DigitsDataset.eval

    def interrupted(self, y_pred, *rest):
        if len(y_pred) == 43 and any(Path("logs").glob("*last_model.pth")):  # `test`, in epoch 1
            raise KeyboardInterrupt
        return score(self, y_pred, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(digits.DigitsDataset, "eval", interrupted)
        assert cli(*flags).status == 130
    assert checkpoint("logs")["epoch"] == 0
    cli(*flags, "--resume").ok()
    assert summary("logs")["last_epoch"] == checkpoint("logs")["epoch"] == 1
    assert summary("logs")["last_metrics"].keys() == {"train", "id_val", "val", "test"}


@pytest.mark.parametrize(
    "flags",
    [
        "--algorithm ICON --train_loader group",
        "--algorithm ICON --evaluate_all_splits False --eval_splits train test",
        "--algorithm ERM --optimizer Adam",
        "--algorithm NoisyStudent --teacher_n_epochs 1 --batch_size 134",  # a last batch of one
    ],
)
def test_less_usual_flags_run_in_either_loop(cli, loop, flags):
    cli(SHORT, loop, "--n_epochs 1", flags).ok()
    assert {"val", "test"} <= summary("logs")["metrics"].keys()


@pytest.mark.parametrize(
    ("algorithm", "split"), [("ICON", "val"), ("ERM", "val"), ("ERM", "train")]
)
def test_naming_a_split_to_evaluate_does_not_step_the_schedule_again(cli, loop, algorithm, split):
    halving = f"--lr 0.04 --scheduler StepLR --scheduler_kwargs gamma=0.5 --algorithm {algorithm}"
    splits = f"--scheduler_metric_split {split} --eval_splits {split} test test"
    cli(SHORT, loop, halving, splits, "--evaluate_all_splits False").ok()
    saved = checkpoint("logs")
    optimizer = saved["icon"]["optimizer"] if "icon" in saved else saved["wilds"]["states"][0]
    assert optimizer["param_groups"][0]["lr"] == pytest.approx(0.01)
    for name in ("val", "test"):
        assert pd.read_csv(f"logs/{name}_eval.csv")["epoch"].tolist() == [0, 1]


def test_an_interrupted_run_resumes_to_the_same_end(cli, whole):
    interrupt(cli, *whole, after=5)
    cli(*whole).refused("--resume", "--overwrite")
    cli(*whole, "--resume").ok()
    assert torch.equal(weights("logs"), weights("whole"))
    assert Path("logs/terms.csv").read_text() == Path("whole/terms.csv").read_text()
    assert summary("logs")["metrics"] == summary("whole")["metrics"]


def test_eval_only_repeats_the_predictions_and_keeps_the_best_ones(cli, cli_once, loop):
    cli_once(ICON, loop, "--save_step 1")
    assert summary("logs")["selected_epoch"] == 1
    files = [Path(f"logs/digits_split:test_seed:0_epoch:{name}_pred.csv") for name in (0, "best")]
    first, best = (path.read_text() for path in files)
    for path in files:
        path.unlink()
    cli(ICON, loop, "--eval_only").ok()
    cli(ICON, loop, "--eval_only --eval_epoch 0").ok()
    assert [path.read_text() for path in files] == [first, best]
    assert first != best


def test_a_loss_that_stops_being_finite_names_its_term_and_keeps_the_checkpoint(
    cli, cli_once, loop, monkeypatch
):
    cli_once(ICON, loop, "--save_step 1")
    Path("logs").rename("healthy")
    entropy = objective._Terms.entropy
    monkeypatch.setattr(objective._Terms, "entropy", lambda it: entropy(it) / (it.epoch == 0))
    cli(ICON, loop).refused("epoch 1. Terms: entropy.", "digits_seed:0_epoch:last_model.pth")
    assert torch.equal(weights("logs"), weights("healthy", 0))
    assert not Path("logs/summary.json").exists()


@pytest.mark.parametrize("algorithm", ["ICON", "ERM"])
def test_a_rate_that_is_far_too_high_ends_the_run(cli, loop, algorithm):
    cli(SHORT, loop, "--lr 1e30 --algorithm", algorithm).refused("stopped being finite", "--lr")
    assert not list(Path("logs").glob("*.pth"))


def test_weights_ruined_by_an_epochs_last_step_are_not_saved(cli, loop):
    flags = "--lr 1e38 --weight_decay 1e9 --gradient_accumulation_steps 99"
    cli(ICON, loop, flags).refused("weights stopped being finite in epoch 0")
    assert not list(Path("logs").glob("*.pth"))


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_icon_learns_on_a_gpu(cli, loop, precision):
    cli(
        ICON,
        STATEFUL,
        loop,
        "--frac 1 --batch_size 64 --unlabeled_batch_size 64 --precision",
        precision,
    ).ok()
    assert summary("logs")["metrics"]["id_val"]["acc_avg"] > 0.9


@pytest.mark.slow
def test_icon_adapts_to_the_uci_digits(cli):
    """The README's claim, on a seed that played no part in choosing the recipe."""
    for name in ("ICON", "ERM"):
        cli("train --dataset digits --seed 77 --algorithm", name, "--log_dir", name).ok()
    for epoch in ("metrics", "last_metrics"):
        icon, erm = (summary(name)[epoch]["test"]["acc_avg"] for name in ("ICON", "ERM"))
        assert icon >= 0.95
        assert 1 - icon <= (1 - erm) / 2
