"""What a run holds of the machine: copies under way, threads and open files."""

import sys
import threading
from pathlib import Path

import pandas as pd
import pytest
import torch
from tensorboard.summary.writer.event_file_writer import _AsyncWriterThread

from wilds_icon.runtime.devices import to_device
from wilds_icon.training.learner import Learner
from wilds_icon.wilds.data.datasets import Datasets
from wilds_icon.wilds.data.training_data import truth_of, wilds_training_data
from wilds_icon.wilds.data.views import build_views
from wilds_icon.wilds.settings.resolve import resolve

TINY = "train --dataset digits --algorithm ICON --frac 0.03 --n_epochs 1 --log_every 1"


class Recorder:
    """Stands for a tensor, and notes how it was asked to move."""

    def to(self, device, non_blocking=False):
        self.non_blocking = non_blocking
        return self


@pytest.mark.parametrize(("device", "expected"), [("cuda:1", True), ("mps", False), ("cpu", False)])
def test_only_copies_to_cuda_do_not_block(device, expected):
    view = Recorder()
    to_device({"weak": [view]}, torch.device(device))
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


@pytest.fixture
def many_plots(own_miniature):
    """globalwheat's miniature with 600 training images, whose labels are 1,200 tensors."""
    root = own_miniature("globalwheat")
    (path,) = root.glob("globalwheat_v*/official_train.csv")
    pd.concat([pd.read_csv(path)] * 75).to_csv(path, index=False)
    return root


@pytest.fixture
def few_files():
    """Allows only 200 more open files, here and in the workers."""
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    sharing = torch.multiprocessing.get_sharing_strategy()
    torch.multiprocessing.set_sharing_strategy("file_descriptor")  # WILDS' loop changes it
    highest = max(int(path.name) for path in Path("/dev/fd").iterdir())
    resource.setrlimit(resource.RLIMIT_NOFILE, (highest + 200, limits[1]))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    torch.multiprocessing.set_sharing_strategy(sharing)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems share tensors without a file")
@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.slow
def test_boxes_hold_no_files_open(many_plots, few_files, method):
    workers = {"num_workers": 1, "multiprocessing_context": method}
    workers["timeout"] = 10 if method == "fork" else 120  # a worker with no files left hangs
    flags = {"dataset": "globalwheat", "algorithm": "ERM", "root_dir": str(many_plots)}
    config = resolve(flags | {"loader_kwargs": workers, "batch_size": 120})
    datasets = Datasets(config)
    subsets = datasets.subsets(config)
    train, shift = (
        subsets.splits["train"],
        wilds_training_data(config, subsets, build_views(config, datasets.labeled)),
    )
    kept = [labels for batch in shift.source.in_order() for labels in batch.labels]
    assert len(kept) == 600
    torch.testing.assert_close(kept, truth_of(train)[0])
