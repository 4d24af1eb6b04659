"""The lock on a run's folder, on file systems whose own locks work, are local, or are missing."""

import errno
import os
import subprocess
import sys
from pathlib import Path

import pytest

from wilds_icon.errors import UserError
from wilds_icon.runs import lock
from wilds_icon.runs.lock import locked

fcntl = pytest.importorskip("fcntl")
# Takes the locks of a run on another machine without flock, and dies.
KILLED_ELSEWHERE = """
import os, socket, sys
socket.gethostname = lambda: "another-machine"
import filelock
held = [filelock.SoftFileLock(f"{sys.argv[1]}/.lock")]
held.append(filelock.SoftFileLease(f"{sys.argv[1]}/.lease", lease_duration=0.5))
for each in held:
    each.acquire()
os._exit(0)
"""


@pytest.fixture(autouse=True)
def short_lease(monkeypatch):
    monkeypatch.setattr(lock, "LEASE_SECONDS", 0.5)


def without_flock(monkeypatch, number=errno.ENOSYS):
    def flock(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(fcntl, "flock", flock)


def names(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK])
def test_the_lock_of_a_run_killed_on_another_machine_expires(tmp_path, monkeypatch, number):
    subprocess.run([sys.executable, "-c", KILLED_ELSEWHERE, tmp_path], check=True)
    (tmp_path / ".last.pth.partial").touch()
    without_flock(monkeypatch, number)
    with locked(tmp_path):
        pass
    assert names(tmp_path) == []


@pytest.mark.parametrize("flock", ["shared", "local", "missing"])
def test_a_second_launch_is_refused_and_touches_nothing(tmp_path, monkeypatch, flock):
    if flock == "missing":
        without_flock(monkeypatch)
    elif flock == "local":  # every machine is granted it
        monkeypatch.setattr(fcntl, "flock", lambda *_: None)
    with locked(tmp_path):
        (tmp_path / ".last.pth.partial").touch()
        before = names(tmp_path)
        with pytest.raises(UserError, match="Another run"), locked(tmp_path):
            pass
        assert names(tmp_path) == before


def test_a_launch_that_its_checks_refuse_removes_nothing(cli):
    Path("logs").mkdir()
    files = [".last.pth.partial", ".lock", "summary.json"]
    for name in files:
        Path("logs", name).touch()
    cli("train --algorithm ICON --dataset digits").refused("finished run")
    assert names(Path("logs")) == files
