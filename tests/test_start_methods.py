"""Loader workers that are not forked, as on macOS, on Windows and from Python 3.14."""

import multiprocessing
import pickle
from argparse import Namespace
from copy import deepcopy
from types import SimpleNamespace

import pytest
import torch
from small import QUICK, REAL, checkpoint
from torchvision.transforms.functional import to_pil_image

from wilds_icon.wilds.data.datasets import Datasets
from wilds_icon.wilds.data.digits import DigitsDataset
from wilds_icon.wilds.data.training_data import truth_of, wilds_training_data
from wilds_icon.wilds.data.views import build_views
from wilds_icon.wilds.settings.resolve import resolve

ONE_PASS = "--n_epochs 1 --evaluate_all_splits False --precision fp32"
DIGITS = f"train --dataset digits --frac 0.05 {ONE_PASS}"
WORKER = "num_workers=1 pin_memory=False"


@pytest.fixture(params=["spawn", "forkserver"])
def start_method(request):
    if request.param not in multiprocessing.get_all_start_methods():
        pytest.skip(f"this system has no {request.param}")
    before = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method(request.param, force=True)
    yield
    multiprocessing.set_start_method(before, force=True)


@pytest.mark.upstream
@pytest.mark.parametrize(
    ("dataset", "transform", "additional"),
    [
        ("poverty", "poverty", "randaugment"),
        ("poverty", "poverty", "fixmatch"),
        ("fmow", "rxrx1", None),
    ],
)
def test_wilds_local_transforms_can_be_pickled(wilds_loop, dataset, transform, additional):
    config = Namespace(**resolve({"dataset": dataset, "algorithm": "ICON"}).to_flags())
    config.target_resolution = None
    data = SimpleNamespace(original_resolution=(32, 32))
    built = wilds_loop.additions.initialize_transform(transform, config, data, True, additional)
    image = torch.randn(8, 32, 32) if transform == "poverty" else to_pil_image(torch.rand(3, 8, 8))
    found, expected = (
        torch.manual_seed(1) and it(deepcopy(image))
        for it in (pickle.loads(pickle.dumps(built)), built)
    )
    torch.testing.assert_close(found, expected)


@pytest.mark.slow
@pytest.mark.upstream
def test_wilds_loop_runs_with_workers_that_are_not_forked(cli, wilds_dir, start_method):
    flags = DIGITS, "--algorithm ICON --wilds_dir", wilds_dir
    cli(*flags, "--log_dir none").ok()
    cli(*flags, "--loader_kwargs", WORKER).ok()
    torch.testing.assert_close(checkpoint()["algorithm"], checkpoint("none")["algorithm"])


@pytest.mark.parametrize("dataset", ["poverty", "civilcomments", "ogb-molpcba"])
def test_the_built_in_loop_can_pickle_each_kind_of_input(miniature, dataset):
    """A real worker takes seconds to spawn. test_resources.py spawns one, for boxes."""
    flags = {"dataset": dataset, "algorithm": "ERM", "root_dir": str(miniature(dataset))}
    config = resolve(
        flags | {"loader_kwargs": {"num_workers": 1, "multiprocessing_context": "spawn"}}
    )
    datasets = Datasets(config)
    subsets = datasets.subsets(config)
    train, shift = (
        subsets.splits["train"],
        wilds_training_data(config, subsets, build_views(config, datasets.labeled)),
    )
    loader = shift.source.in_order()
    order = next(iter(loader.sampler))
    batch = pickle.loads(pickle.dumps(loader.dataset))[order]
    torch.testing.assert_close(batch.labels, truth_of(train)[0][order.rows], equal_nan=True)


@pytest.mark.slow
@pytest.mark.upstream
@pytest.mark.parametrize("dataset", ["poverty", "civilcomments", "ogb-molpcba", "globalwheat"])
@pytest.mark.parametrize("start_method", ["spawn"], indirect=True)
def test_wilds_loop_sends_each_kind_of_input(cli, wilds_dir, miniature, dataset, start_method):
    data = "--dataset", dataset, "--root_dir", miniature(dataset), REAL[dataset]
    flags = "--algorithm ERM" + " --additional_train_transform randaugment" * (dataset == "poverty")
    cli(
        "train --wilds_dir", wilds_dir, QUICK, ONE_PASS, *data, flags, "--loader_kwargs", WORKER
    ).ok()


def test_data_that_cannot_be_pickled_is_explained(cli, loop, monkeypatch):
    initialize = DigitsDataset.__init__

    def with_a_local_function(dataset, *args, **kwargs):
        initialize(dataset, *args, **kwargs)
        dataset.read = lambda: None

    monkeypatch.setattr(DigitsDataset, "__init__", with_a_local_function)
    workers = "--loader_kwargs", WORKER, "multiprocessing_context=spawn"
    cli(DIGITS, loop, "--algorithm ERM", *workers).refused("not forked", "num_workers=0")
