"""A user's mistake gets one message with the cause and the fix, status 2, and no run folder."""

import urllib.error
from pathlib import Path

import pytest
import torch

from wilds_icon.wilds.models.backbones import build_backbone
from wilds_icon.wilds.models.weights import export_weights

DIGITS = "train --algorithm ICON --dataset digits"
CAMELYON = "train --algorithm ICON --dataset camelyon17"
TEACHER = "--icon_self_training noisy_student --teacher_model_path"


@pytest.fixture(autouse=True)
def nothing_is_written(tmp_path):
    yield
    assert not (tmp_path / "logs").exists()


def unreachable(*args, **kwargs):
    raise urllib.error.URLError("no route to host")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--dataset camelyon", ["camelyon17", "digits", "Did you mean camelyon17?"]),
        ("--algorithm icon", ["ICON", "FixMatch"]),
        ("--unlabeled_split test_unlabelled", ["test_unlabelled", "test_unlabeled"]),
        ("--unlabeled_split val_unlabeled", ["one of: test_unlabeled"]),
        ("--unlabeled_split none", ["needs unlabelled data"]),
        ("--eval_splits tset", ["tset", "train, id_val, val, test"]),
        ("--split_scheme oficial", ["oficial", "official"]),
        ("--val_metric accuracy", ["acc_avg"]),
        ("--groupby_fields hospital", ["domain, y"]),
        ("--batch_size 1", ["--batch_size 1", "no pairs", "at least 2"]),
        ("--unlabeled_batch_size 1", ["--unlabeled_batch_size 1", "no pairs"]),
        ("--frac 0.0005", ["--frac", "too few"]),
        ("--unlabeled_frac 0.0005", ["Only 1 samples", "--unlabeled_frac"]),
        ("--frac 1.5", ["between 0 and 1"]),
        ("--lr nan", ["finite"]),
        ("--n_epochs 0", ["at least 1"]),
        ("--n_epochs many", ["--n_epochs", "many"]),
        ("--icon_cluster_weight -1", ["--icon_cluster_weight", "at least 0"]),
        ("--icon_topk 128", ["every pair", "128 features"]),
        ("--icon_confident_pairs sim", ["rank", "cosine", "prob"]),
        ("--icon_threshold 0.5 --self_training_threshold 0.6", ["same setting"]),
        ("--icon_topkk 3", ["--icon_topkk"]),
        ("--n_epoch 3", ["--n_epoch"]),
        ("--recipe released", ["digits has no other"]),
        ("--model resnet19", ["resnet18"]),
        ("--model densenet121 --model_kwargs pretrained=False", ["--target_resolution"]),
        ("--model resnet18 --model_kwargs pretrained=False weights=foo", ["--model_kwargs"]),
        ("--algorithm ERM --batch_size 1", ["--batch_size 1", "BatchNorm"]),
        ("--algorithm ERM --val_metric acc", ["acc_avg"]),
        ("--algorithm ERM --optimizer_kwargs momentun=0.9", ["momentun"]),
        ("--transform none", ["cannot honour --transform"]),
        ("--unlabeled_loader_kwargs drop_last=True", ["drop_last"]),
        ("--loader_kwargs in_order=False", ["in_order"]),
        (
            "--train_loader group --groupby_fields domain --n_groups_per_batch 2 --distinct_groups",
            ["--n_groups_per_batch is 2", "one of: 1."],
        ),
        ("--eval_epoch 3", ["needs --eval_only"]),
        ("--randaugment_n 3", ["cannot honour --randaugment_n"]),
        ("--model_kwargs depth", ["KEY=VALUE"]),
        ("--optimizer_kwargs momentun=0.9", ["momentun"]),
        ("--loader_kwargs workers=2", ["workers"]),
        ("--loss_function lm_cross_entropy", ["cannot honour --loss_function"]),
        ("--device 0 1", ["one GPU"]),
        ("--device 99", ["--device 99 does not exist"]),
        ("--eval_only", ["no checkpoint file", "epoch:best_model.pth"]),
        ("--pretrained_model_path swav.pth", ["no checkpoint file at swav.pth"]),
        ("--dataset camelyon17 --recipe released", ["SwAV", "--pretrained_model_path"]),
    ],
)
def test_a_bad_flag_is_named(cli, loop, flags, words):
    cli(DIGITS, loop, flags).refused(*words)


@pytest.mark.parametrize(
    "flag", ["--coral_penalty_weight 1", "--model convnet", "--use_unlabeled_y", "--algorithm AFN"]
)
def test_the_built_in_loop_refuses_what_it_cannot_honour(cli, flag):
    cli(DIGITS, flag).refused(flag.split()[0])


def test_training_on_the_true_labels_of_the_target_needs_a_checkout(cli):
    flags = "--algorithm ERM --unlabeled_split test_unlabeled --use_unlabeled_y"
    cli(DIGITS, flags).refused("--use_unlabeled_y", "--wilds_dir")


def test_a_baseline_cannot_be_turned_into_another_method(cli):
    flags = "--algorithm ERM --self_training_lambda 1 --unlabeled_split test_unlabeled"
    cli(DIGITS, flags).refused("ERM has no `self_training` term")


def test_flags_without_effect_are_pointed_out(cli):
    idle = "--teacher_n_epochs 2 --unlabeled_frac 0.5 --scheduler_kwargs a=1 --icon_topk 3"
    lines = cli(DIGITS, "--dry_run --algorithm ERM", idle).ok().err.splitlines()
    (note,) = [line for line in lines if "no effect" in line]
    assert all(flag in note for flag in idle.split()[::2])
    assert "no effect" not in cli(DIGITS, "--dry_run --unlabeled_frac 0.5 --icon_topk 3").ok().err


def test_the_two_required_flags_are_asked_for(cli):
    cli("train").refused("--algorithm and --dataset")


def test_missing_data_gets_the_path_the_size_and_the_way_by_hand(cli, loop, tmp_path):
    folder = tmp_path / "data" / "camelyon17_v1.0"
    cli(CAMELYON, loop).refused(folder, "10.7 GB", "--download", "by hand", "RELEASE_v1.0.txt")


def test_missing_unlabelled_data_is_found_before_the_teacher_trains(cli, loop, miniature):
    Path("data").mkdir()
    Path("data/camelyon17_v1.0").symlink_to(miniature("camelyon17") / "camelyon17_v1.0")
    cli(CAMELYON, loop).refused("camelyon17_unlabeled_v1.0", "69.4 GB")


def test_a_download_that_fails_says_so(cli, loop, monkeypatch):
    monkeypatch.setattr("urllib.request.urlopen", unreachable)
    cli(CAMELYON, loop, "--download").refused("could not be downloaded", "by hand")


def test_a_folder_that_is_no_checkout(cli, script, monkeypatch):
    script(DIGITS.removeprefix("train"), "--wilds_dir .").refused("--wilds_dir .", "run_expt.py")
    cli(DIGITS, "--loop wilds").refused("needs a WILDS checkout")
    monkeypatch.setenv("WILDS_DIR", "nowhere")
    cli(DIGITS).refused("WILDS_DIR nowhere", "run_expt.py")
    cli(DIGITS, "--loop builtin --dry_run").ok()


@pytest.mark.parametrize("flag", ["--pretrained_model_path", TEACHER])
def test_a_file_that_is_no_checkpoint(cli, loop, flag):
    Path("page.pth").write_text("<html>502 Bad Gateway</html>")
    cli(DIGITS, loop, flag, "page.pth").refused("page.pth is not a checkpoint")


@pytest.mark.parametrize(
    "flag", ["--pretrained_model_path", TEACHER, "--algorithm NoisyStudent --teacher_model_path"]
)
def test_a_checkpoint_that_does_not_fit(cli, loop, flag):
    weights = export_weights("small_cnn", *build_backbone("small_cnn", {}, 2))
    torch.save({"algorithm": weights}, "two.pth")
    cli(DIGITS, loop, flag, "two.pth").refused("model.fc.weight (2, 128) for (10, 128)")


@pytest.mark.parametrize("algorithm", ["ICON", "ERM"])
def test_weights_that_cannot_be_fetched(cli, loop, algorithm, monkeypatch, tmp_path):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setattr(torch.hub, "download_url_to_file", unreachable)
    flags = "--model resnet18 --model_kwargs pretrained=True --algorithm"
    cli(DIGITS, loop, flags, algorithm).refused(
        "could not be fetched", tmp_path, "pretrained=False"
    )


def test_a_log_dir_that_is_a_file(cli):
    Path("file").write_text("mine")
    cli(DIGITS, "--log_dir file/run").refused("Name a folder")
    assert Path("file").read_text() == "mine"


@pytest.mark.upstream
def test_wilds_loop_refuses_several_processes(cli, wilds_dir, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    cli(DIGITS, "--wilds_dir", wilds_dir).refused("one process", "--loop builtin")
