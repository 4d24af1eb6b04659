"""Several processes on a CPU give what one gives."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import REPO, words_of
from hypothesis import given
from hypothesis import strategies as st
from own_files import TINY, read_csv
from safetensors.torch import load_file
from small import checkpoint, summary

from wilds_icon.data.batches import TARGET, Split, TrainingData
from wilds_icon.data.inputs import FrozenInputs
from wilds_icon.data.sampling import CyclingSampler
from wilds_icon.method.config import IconConfig
from wilds_icon.runtime import processes
from wilds_icon.tasks.classification import Classification

TORCHRUN = "torch.distributed.run --standalone --nproc_per_node"


def launch(launcher, *arguments):
    command = [sys.executable, "-m", *words_of([launcher, *arguments])]
    return subprocess.run(command, capture_output=True, text=True, check=False, timeout=900)


def several(*arguments, count=2):
    done = launch(f"{TORCHRUN} {count}", *arguments)
    assert done.returncode == 0, done.stderr
    return done


@given(length=st.integers(1, 40), count=st.integers(1, 9))
def test_shards_and_blocks_cover_every_row_once_and_in_order(length, count):
    shards, blocks = [], []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(processes, "count", lambda: count)
        for rank in range(count):
            patch.setattr(processes, "rank", lambda rank=rank: rank)
            shards.append(processes.shard(length))
            blocks += processes.block(length)
    assert len({len(shard) for shard in shards}) == 1
    assert np.concatenate(shards)[:length].tolist() == blocks == list(range(length))


def test_a_worker_that_cannot_ask_for_the_rank_still_makes_its_shard(monkeypatch):
    split = Split(FrozenInputs(torch.randn(2, 8, 3)))
    draw = CyclingSampler(TrainingData(Classification(2), split, split), IconConfig(), 0, 1, 8)
    with monkeypatch.context() as patch:
        patch.setattr(processes, "rank", lambda: 1)
        patch.setattr(processes, "count", lambda: 2)
        (second,) = draw.requests(TARGET, 0, 0, None)
    (whole,) = draw.requests(TARGET, 0, 0, None)
    assert torch.equal(split[second].views["weak"], split[whole].views["weak"][4:])


@pytest.mark.slow
def test_two_processes_give_the_loss_and_the_gradients_of_one(miniature, tmp_path):
    for name in ("ogb-molpcba", "globalwheat"):
        root = miniature(name)
    several(REPO / "tests" / "one_step.py", root, tmp_path)
    cases = sorted(tmp_path.glob("*_alone.pt"))
    assert len(cases) == 5
    for path in cases:
        alone = torch.load(path)
        assert any(gradient.any() for gradient in alone["gradients"].values())
        for rank in (0, 1):
            shared = torch.load(str(path).replace("alone", str(rank)))
            torch.testing.assert_close(shared, alone, atol=2e-5, rtol=1e-3)


@pytest.mark.slow
def test_three_processes_train_a_teacher_and_a_student_and_predict_each_row_once(cli):
    flags = (
        "train --dataset digits --algorithm ICON --frac 0.2 --n_epochs 2 --precision fp32 "
        "--icon_self_training noisy_student --teacher_n_epochs 2 --checkpoint_minutes 0.02"
    )
    done = several("-m wilds_icon", flags, count=3)
    assert done.stdout.count("The run is in") == done.stderr.count("data with the teacher") == 1
    assert [row["epoch"] for row in read_csv("logs/test_eval.csv")] == ["0", "1"]
    assert len(checkpoint()["icon"]["pseudo_labels"]) == 288
    assert summary()["metrics"]["id_val"]["acc_avg"] > 0.8
    path = Path("logs/digits_split:test_seed:0_epoch:best_pred.csv")
    together = path.read_text()
    path.unlink()
    cli(flags, "--eval_only").ok()
    assert path.read_text() == together
    assert "holds a finished run" in launch(f"{TORCHRUN} 2 -m wilds_icon", flags).stderr


@pytest.mark.slow
def test_two_processes_try_a_run_with_a_given_teacher_and_balanced_batches(cli):
    flags = "train --dataset digits --frac 0.1 --n_epochs 1"
    cli(flags, "--algorithm ERM --log_dir erm").ok()
    student = "--algorithm ICON --icon_self_training noisy_student --icon_balanced"
    done = several("-m wilds_icon", flags, student, "--teacher_model_path erm --trial")
    assert done.stdout.count("The trial passed") == 1
    assert [path.name for path in Path().iterdir()] == ["erm"]


@pytest.mark.slow
def test_accelerate_launches_adapt_with_the_result_of_one_process(cli, folders):
    flags = folders, TINY, "--freeze_backbone --n_epochs 2 --steps_per_epoch 3 --select last"
    launcher = "accelerate.commands.launch --multi_gpu --num_processes 2 --main_process_port 0"
    done = launch(launcher, "-m wilds_icon", *flags)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("predictions are in") == 1
    cli(*flags, "--log_dir alone").ok()
    shared, alone = (load_file(f"{run}/model.safetensors") for run in ("run", "alone"))
    torch.testing.assert_close(
        shared["classifier.weight"], alone["classifier.weight"], atol=1e-4, rtol=0
    )
    cli("predict run T --out again.csv").ok()
    assert read_csv("again.csv") == read_csv("run/predictions.csv")
