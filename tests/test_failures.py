"""A failure says where it happened and reaches every process, and we leave others' settings be."""

import errno
import logging
import multiprocessing
import re
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import transformers
from huggingface_hub.utils import are_progress_bars_disabled
from torch import distributed

from wilds_icon.errors import UserError
from wilds_icon.models.safeguards import quiet_transformers
from wilds_icon.runtime import processes
from wilds_icon.runtime.files import append_row
from wilds_icon.wilds.train.checkpoints import write_predictions

BRIEF = "--algorithm ERM --n_epochs 1 --steps_per_epoch 2 --estimate False"
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs fork and /dev/full")


def in_main_first(work):
    with processes.main_first():
        work()


def meet(rank, folder):
    """Write what this process sees of each failure, and show that the two can go on together."""
    processes.PATIENCE = patience = timedelta(seconds=20)
    store = distributed.FileStore(str(folder / "store"), 2)
    distributed.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=patience)
    seen = []
    for together, culprit, error in [
        (in_main_first, 0, UserError("no such model")),
        (in_main_first, 0, KeyError("a bug")),
        (in_main_first, 1, UserError("no such folder")),
        (processes.on_main, 0, KeyError("a bug")),
    ]:

        def work(culprit=culprit, error=error):
            if rank == culprit:
                raise error

        try:
            together(work)
        except Exception as raised:
            seen.append(f"{type(raised).__name__}: {raised}")
    (folder / f"{rank}.txt").write_text("\n".join([*seen, str(processes.collect(rank))]))


@on_linux
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_failure_of_one_process_is_raised_in_all(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    fork = multiprocessing.get_context("fork")
    both = [fork.Process(target=meet, args=(rank, tmp_path)) for rank in range(2)]
    for process in both:
        process.start()
    for process in both:
        process.join(60)
        process.kill()
    bugs = ["KeyError: 'a bug'", "RuntimeError: Process 0 failed: KeyError('a bug')"]
    for rank, bug in enumerate(bugs):
        expected = ["UserError: no such model", bug, "UserError: no such folder", bug, "[0, 1]"]
        assert (tmp_path / f"{rank}.txt").read_text().splitlines() == expected


def with_no_room(path):
    """Make the next write of this file fail as it does on a full disk."""
    path = Path(path)
    path.parent.mkdir(exist_ok=True)
    path.with_name(f".{path.name}.partial").symlink_to("/dev/full")


@on_linux
def test_a_full_disk_is_reported_with_the_files_name(cli, numbers):
    for name in ("config.json", "epochs.csv", "model.safetensors", "predictions.csv"):
        with_no_room(f"run/{name}")
        cli(numbers, BRIEF, "--overwrite").refused("No space left", f"run/{name}")
    cli(numbers, BRIEF, "--overwrite").ok()
    for command in ("predict run T.csv --out a.csv", "export run --out a.safetensors"):
        with_no_room(name := command.split()[-1])
        cli(command).refused("No space left", name)


@on_linux
def test_so_it_is_for_a_growing_table_and_for_boxes(tmp_path):
    (tmp_path / "terms.csv").symlink_to("/dev/full")
    with pytest.raises(OSError, match=r"terms\.csv") as raised:
        append_row(tmp_path / "terms.csv", {"epoch": 0})
    assert raised.value.errno == errno.ENOSPC
    with_no_room(tmp_path / "boxes.pth")
    with pytest.raises(OSError, match=r"No space left.*boxes\.pth"):
        write_predictions(tmp_path / "boxes.pth", [{"boxes": torch.zeros(9999, 4)}])


def settings():
    loggers = [logging.getLogger(name) for name in ("", "transformers", "torch.onnx", "wilds_icon")]
    bars = transformers.logging.is_progress_bar_enabled(), are_progress_bars_disabled()
    return [(logger.level, logger.propagate) for logger in loggers], bars


@pytest.mark.parametrize("has_hook", [True, False])
def test_quiet_transformers_hides_its_own_bars_and_not_a_downloads(monkeypatch, capsys, has_hook):
    if not has_hook:
        monkeypatch.delattr(transformers.logging, "set_tqdm_hook")
    before = settings()
    with quiet_transformers():
        list(transformers.logging.tqdm([1], desc="inside"))
        assert not are_progress_bars_disabled()
    list(transformers.logging.tqdm([1], desc="outside"))
    assert re.findall("inside|outside", capsys.readouterr().err)[0] == "outside"
    assert settings() == before


def test_commands_are_quiet_and_leave_the_programs_logging_as_it_was(cli, tables, caplog):
    caplog.set_level(logging.WARNING, "transformers")
    caplog.set_level(logging.WARNING, "torch.onnx")
    caplog.set_level(logging.WARNING, "wilds_icon")
    before = settings()
    assert "Loading weights" not in cli(tables, BRIEF, "--bottleneck_dim 0").ok().err
    assert not cli("export run --out folder").ok().err
    assert settings() == before


def test_an_export_to_onnx_leaves_torchs_logger_as_it_was(cli, numbers, caplog, monkeypatch):
    def fail(*_, **__):
        raise RuntimeError(f"at the level {logging.getLogger('torch.onnx').level}")

    pytest.importorskip("onnxscript")
    cli(numbers, BRIEF).ok()
    caplog.set_level(logging.INFO, "torch.onnx")
    monkeypatch.setattr(torch.onnx, "export", fail)
    cli("export run --out model.onnx").refused(f"at the level {logging.ERROR}")
    assert logging.getLogger("torch.onnx").level == logging.INFO
