"""`wilds-icon pretrain`."""

import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import pandas as pd
import pytest
import torch
from accelerate import PartialState
from small import QUICK, checkpoint

from wilds_icon.runs.lock import locked
from wilds_icon.wilds.pretrain import Pretrainer

SMALL = "--model small_cnn --loader_kwargs num_workers=0 --batch_size 16 --prototypes 6"
FMOW = f"-d fmow {SMALL} --model_kwargs pretrained=False --crop_counts 2 1 --crop_sizes 32 16"
SHORT = "--n_epochs 2 --frac 0.3 --unlabeled_frac 0.3"


def weights(path):
    return torch.load(path, weights_only=True)["state_dict"]


@pytest.fixture
def pretrain(cli, miniature):
    return lambda *flags: cli("pretrain", FMOW, "--root_dir", miniature("fmow"), *flags)


@pytest.mark.slow
def test_swav_lowers_its_loss_on_camelyon17_and_icon_starts_from_it(cli, loop, miniature):
    data = "-d camelyon17 --unlabeled_frac 0.0005 --frac 0.4 --root_dir", miniature("camelyon17")
    swav = "--crop_counts 2 --crop_sizes 16 --n_epochs 6 --log_dir swav"
    path = cli("pretrain", *data, SMALL, swav).ok().out.split()[-1]
    losses = pd.read_csv("swav/camelyon17_swav.csv")["loss"]
    assert losses.iloc[-1] < 0.95 * losses.iloc[0]

    icon = "--algorithm ICON --recipe released --model small_cnn --target_resolution 16 16 --lr 0"
    cli("train", *data, loop, QUICK, icon, "--pretrained_model_path", path).ok()
    started, learnt = checkpoint()["algorithm"], weights(path)
    for key in ("convolutions.0.weight", "dense.1.weight"):
        assert torch.equal(started[f"model.{key}"], learnt[f"base_model.{key}"])


@pytest.mark.slow
def test_eight_bands_pretrain_and_their_weights_go_into_the_teacher(cli, loop, miniature):
    data = "-d poverty --frac 0.2 --root_dir", miniature("poverty")
    swav = "--model resnet18_ms --crop_sizes 32 16 --crop_counts 2 1 --n_epochs 1 --log_dir swav"
    # On a CPU in bfloat16, the loss on crops this small has once stopped being finite.
    cli("pretrain", *data, SMALL, swav, "--precision fp32").ok()
    erm = "--algorithm ERM --lr 0 --target_resolution 32 32 --evaluate_all_splits False"
    cli("train", *data, loop, QUICK, erm, "--pretrained_model_path swav/poverty_swav.pth").ok()
    first = weights("swav/poverty_swav.pth")["base_model.conv1.weight"]
    assert torch.equal(checkpoint()["algorithm"]["model.conv1.weight"], first)


def test_an_interrupted_run_resumes_to_the_same_end(pretrain, monkeypatch):
    pretrain(SHORT, "--log_dir whole").ok()
    train_epoch = Pretrainer.train_epoch

    def interrupted(self, epoch):
        if epoch == 1:
            raise KeyboardInterrupt
        return train_epoch(self, epoch)

    with monkeypatch.context() as patch:
        patch.setattr(Pretrainer, "train_epoch", interrupted)
        assert pretrain(SHORT).status == 130
    pretrain(SHORT).refused("--resume", "--overwrite")
    pretrain(SHORT, "--resume --lr 0.1").refused("--lr was 0.3375")
    assert "Resuming from epoch 1" in pretrain(SHORT, "--resume").ok().err
    ends = weights("logs/fmow_swav.pth"), weights("whole/fmow_swav.pth")
    torch.testing.assert_close(*ends, rtol=0, atol=0)


@pytest.mark.slow
def test_two_processes_share_an_epoch(miniature, tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc_per_node=2"]
    flags = [*FMOW.split(), "--root_dir", miniature("fmow"), "--n_epochs=2", "--log_dir", tmp_path]
    command = [*torchrun, "--local_addr=127.0.0.1", "-m", "wilds_icon", "pretrain", *flags]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stderr.count("SwAV: 180 images, 5 steps an epoch.") == 1
    assert len(pd.read_csv(tmp_path / "fmow_swav.csv")) == 2


def test_two_runs_cannot_share_a_folder(pretrain):
    with locked(Path("logs")):
        pretrain("--n_epochs 1").refused("Another run is using logs")


def test_processes_wait_hours_for_the_one_that_downloads(pretrain, monkeypatch):
    timeouts = []

    def meet(self, cpu=False, timeout=timedelta(minutes=10), **_):
        timeouts.append(timeout)
        raise KeyboardInterrupt

    monkeypatch.setattr(PartialState, "__init__", meet)
    monkeypatch.setattr(PartialState, "_shared_state", {})
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    pretrain()
    assert timeouts == [timedelta(hours=12)]


def test_the_defaults_are_wilds_settings(cli):
    config = cli("pretrain --dry_run -d iwildcam").json()
    names = "model", "unlabeled_split", "n_epochs", "batch_size", "lr", "prototypes", "crop_sizes"
    expected = ["resnet50", "extra_unlabeled", 400, 24, 0.1125, 1860, [448, 96]]
    assert [config[name] for name in names] == expected


@pytest.mark.parametrize(
    ("flags", "word"),
    [
        ("-d amazon", "camelyon17, iwildcam, fmow, poverty"),
        ("--crop_sizes 32", "--crop_counts and --crop_sizes"),
        ("--crop_counts 1 4", "two large crops"),
        ("--batch_size 500", "too few"),
        ("--model densenet121", "cannot take these crops"),
        ("--icon_topk 3", "--icon_topk"),
    ],
)
def test_a_mistake_is_named(pretrain, flags, word):
    pretrain(flags).refused(word)
    assert not Path("logs").exists()
