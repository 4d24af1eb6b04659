"""Runs that are killed, told to stop, or out of disk, and then resumed."""

import errno
import multiprocessing
import os
import random
import shutil
import signal
import sys
import time
from dataclasses import astuple
from pathlib import Path

import pytest
import torch
from conftest import words_of
from own_files import FROZEN, TUNED, contents
from safetensors.torch import load_file
from small import ICON, SHORT, STATEFUL, checkpoint, summary
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from test_classic import downloaded

from wilds_icon.cli.main import main
from wilds_icon.method.objective import Objective
from wilds_icon.runs.lock import locked

LAST = Path("run/digits_seed:0_epoch:last_model.pth")


def assert_same_run(first="run", second="whole"):
    def results(folder):
        model = Path(folder, "model.safetensors")
        tables = {path.name: path.read_text() for path in Path(folder).glob("*.csv")}
        # WILDS' own logs of each batch are not part of a result.
        tables = {name: text for name, text in tables.items() if not name.endswith("_algo.csv")}
        return load_file(model) if model.exists() else checkpoint(folder)["algorithm"], tables

    (weights, tables), (other_weights, other_tables) = results(first), results(second)
    torch.testing.assert_close(weights, other_weights, rtol=0, atol=0)
    assert tables == other_tables
    assert summary(first)["metrics"] == summary(second)["metrics"]
    assert not [*Path(first).rglob(".*"), *Path(first).rglob("*.previous")]


@pytest.fixture
def losses(monkeypatch):
    """Counts the objective's calls, and runs `losses.at[n]` in the n-th."""

    class Losses:
        def __init__(self):
            self.count, self.at = 0, {}

    counter, forward = Losses(), Objective.forward

    def counted(*args, **kwargs):
        counter.count += 1
        counter.at.pop(counter.count, lambda: None)()
        return forward(*args, **kwargs)

    monkeypatch.setattr(Objective, "forward", counted)
    return counter


def crash():
    raise SystemError


@pytest.fixture(params=["train", pytest.param("adapt", marks=pytest.mark.slow), "frozen"])
def command(request, aligned_folders):
    train = [ICON, STATEFUL, "--log_every 2 --log_dir run"]
    adapt = {
        "adapt": [aligned_folders, TUNED, "--log_every 2"],
        "frozen": [aligned_folders, FROZEN],
    }
    return adapt.get(request.param, train)


@pytest.fixture
def total(cli, command, losses, finished_commands, tmp_path_factory):
    """Puts the command's finished run in the folder `whole`, and returns its number of losses."""
    if (key := ("whole", *command)) not in finished_commands:
        cli(command, "--log_dir whole").ok()
        kept = shutil.move("whole", tmp_path_factory.mktemp("finished"))
        finished_commands[key], losses.count = (losses.count, kept), 0
    count, kept = finished_commands[key]
    shutil.copytree(kept, "whole")
    return count


# `adapt` keeps its checkpoints in one way, whether its backbone is frozen or not.
each_kind_of_checkpoint = pytest.mark.parametrize("command", ["train", "frozen"], indirect=True)


def test_a_signal_saves_the_step_and_no_step_is_repeated(cli, command, losses, total):
    for flags, call, number in [
        ("", total // 6, signal.SIGTERM),
        ("--resume", total * 2 // 3, signal.SIGINT),
        ("--resume", total, signal.SIGTERM),
    ]:
        losses.at[call] = lambda number=number: signal.raise_signal(number)
        assert cli(command, flags).status == 128 + number
    cli(command, "--resume").ok()
    assert losses.count == total
    assert_same_run()


@each_kind_of_checkpoint
def test_a_crash_within_an_epoch_loses_only_the_time_since_the_checkpoint(
    cli, command, losses, total
):
    losses.at[total - 1] = crash
    with pytest.raises(SystemError):
        cli(command, "--checkpoint_minutes 0")
    with Path("run/terms.csv").open("a") as terms:
        terms.write("1,9")  # a row that the crash cut short
    cli(command, "--resume").ok()
    assert losses.count == total + 1
    assert_same_run()
    run, whole = (EventAccumulator(f"{it}/tensorboard").Reload() for it in ("run", "whole"))
    assert [it[1:] for it in map(astuple, run.Scalars("train/source"))] == [
        it[1:] for it in map(astuple, whole.Scalars("train/source"))
    ]


@each_kind_of_checkpoint
def test_a_truncated_checkpoint_gives_way_to_the_one_before(cli, command, losses, total):
    losses.at[total - 1] = crash
    with pytest.raises(SystemError):
        cli(command, "--checkpoint_minutes 0")
    newest = LAST if LAST.exists() else Path("run/checkpoint.pth")
    os.truncate(newest, newest.stat().st_size // 2)
    assert "Going back to the checkpoint before" in cli(command, "--resume").ok().err
    assert_same_run()


@each_kind_of_checkpoint
def test_a_full_disk_ends_the_run_and_leaves_the_checkpoint(
    cli, command, losses, total, monkeypatch
):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        losses.at[total - 1] = lambda: patch.setattr(os, "fsync", full)
        cli(command).refused("No space left", "still whole", "--resume")
    assert "Resuming from epoch 1" in cli(command, "--resume").ok().err
    assert_same_run()


def test_a_damaged_checkpoint_with_none_before_it_is_not_replaced_unasked(cli, cli_once):
    cli_once(ICON, "--log_dir run")
    LAST.write_bytes(b"PK")
    before = contents("run")
    cli(ICON, "--log_dir run --resume").refused("is damaged", "--overwrite")
    assert contents("run") == before


def test_adapt_refuses_other_settings_while_the_baseline_trains(cli, folders, losses):
    losses.at[3] = lambda: signal.raise_signal(signal.SIGTERM)
    assert cli(folders, FROZEN).status == 143
    cli(folders, FROZEN, "--resume --recipe paper").refused("--recipe was ensemble")


def test_damaged_frozen_features_are_computed_again(cli, folders):
    cli(folders, FROZEN, "--cache_dir cache --log_dir whole").ok()
    for path in Path("cache").iterdir():
        os.truncate(path, 9)
    cli(folders, FROZEN, "--cache_dir cache").ok()
    assert_same_run()


@each_kind_of_checkpoint
def test_two_runs_cannot_share_a_folder(cli, command):
    with locked(Path("run")):
        for flag in ("", "--resume", "--overwrite"):
            cli(command, flag).refused("Another run is using run")
        assert sorted(path.name for path in Path("run").iterdir()) == [".lease", ".lock"]
    assert not Path("run").exists()


@pytest.mark.upstream
@pytest.mark.parametrize("flags", ["ERM --scheduler FixMatchLR", "FixMatch", "PseudoLabel"])
def test_wilds_own_algorithms_resume_to_the_same_end(cli, wilds_dir, flags, monkeypatch):
    flags = SHORT, "--wilds_dir", wilds_dir, "--algorithm", flags
    cli(*flags, "--log_dir whole").ok()
    step, steps = torch.optim.SGD.step, []

    def interrupted(self):
        steps.append(self)
        if len(steps) == 12:
            signal.raise_signal(signal.SIGTERM)
        return step(self)

    monkeypatch.setattr(torch.optim.SGD, "step", interrupted)
    assert cli(*flags, "--log_dir run").status == 143
    cli(*flags, "--log_dir run --resume").ok()
    assert len(steps) == 12 + 8
    assert_same_run()


def run_in_a_group_of_its_own(words):
    os.setsid()
    with Path("stderr.txt").open("w", buffering=1) as sys.stderr:
        os._exit(main(words))


def start(*arguments):
    """Start a command in another process. A forked one need not import torch again."""
    context = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "fork")
    process = context.Process(target=run_in_a_group_of_its_own, args=[list(words_of(arguments))])
    process.start()
    return process


def steps_logged():
    tables = Path("run").rglob("terms.csv")
    return sum(len(path.read_bytes().splitlines()) for path in tables if path.exists())


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.slow
@pytest.mark.parametrize("name", ["train", "adapt", "classic"])
def test_a_run_that_is_killed_three_times_ends_bit_for_bit_the_same(cli, folders, name):
    torch.set_num_threads(1)  # a forked process cannot use its parent's threads
    downloaded(Path("DIR"))
    workers = "--loader_kwargs num_workers=1 --unlabeled_loader_kwargs num_workers=1"
    *flags, place = {
        "train": [ICON, STATEFUL, workers, "--frac 0.1 --n_epochs 3 --log_every 1", "--log_dir"],
        "adapt": [folders, TUNED, "--steps_per_epoch 12 --workers 2 --log_every 1", "--log_dir"],
        "classic": [
            "classic DIR -d OfficeHome -s Ar -t Cl -a test_resnet --no-pretrained --image-size 32",
            "--epochs 2 -i 15 -b 4 -j 2 -p 1 --eqinv --con-mode sim --log-root .",
            "--exp-name",
        ],
    }[name]
    cli(flags, place, "whole").ok()
    rows = sum(len(it.read_bytes().splitlines()) for it in Path("whole").rglob("terms.csv"))
    flags += [place, "run --resume --checkpoint_minutes 0.001"]
    chance, resumed = random.Random(name), []
    signals = [signal.SIGKILL] * 3 + [signal.SIGTERM]
    for fifth, number in enumerate(signals, 1):
        process, moment = start(flags), rows * (fifth - chance.random() / 2) / 5
        while process.is_alive() and steps_logged() < moment:
            time.sleep(chance.random() / 50)
        os.killpg(process.pid, number)  # the workers too, as a scheduler does
        process.join()
        resumed.append("Resuming from" in Path("stderr.txt").read_text())
        assert process.exitcode == (143 if number == signal.SIGTERM else -number)
    assert resumed == [False, True, True, True]
    cli(flags).ok()
    assert_same_run()
