"""What a run holds of the machine: copies under way, threads and open files."""

import threading

import pytest
import torch
from tensorboard.summary.writer.event_file_writer import _AsyncWriterThread

from wilds_icon.training.learner import Learner

TINY = "train --dataset digits --algorithm ICON --frac 0.05 --n_epochs 1 --log_every 1"


class Recorder:
    """Stands for a tensor, and notes how it was asked to move."""

    def to(self, device, non_blocking=False):
        self.non_blocking = non_blocking
        return self


@pytest.mark.parametrize(("device", "expected"), [("cuda:1", True), ("mps", False), ("cpu", False)])
def test_only_copies_to_cuda_do_not_block(device, expected):
    learner, view = Learner.__new__(Learner), Recorder()
    learner.device = torch.device(device)
    learner._moved({"weak": [view]})
    assert view.non_blocking is expected


@pytest.mark.parametrize("crashes", [False, True])
def test_a_run_leaves_no_tensorboard_thread(cli, loop, monkeypatch, crashes):
    def writers():
        return {thread for thread in threading.enumerate() if type(thread) is _AsyncWriterThread}

    before, during, step = writers(), set(), Learner.step

    def watched(*args):
        loss = step(*args)
        during.update(writers() - before)
        if crashes:
            raise SystemError
        return loss

    monkeypatch.setattr(Learner, "step", watched)
    if crashes:
        with pytest.raises(SystemError):
            cli(TINY, loop)
    else:
        cli(TINY, loop).ok()
    assert during
    assert not during & writers()
