"""What must hold on a GPU alone: no fetched code, no needless workers, and the GPUs asked for."""

import json
import multiprocessing
import os
from dataclasses import replace
from types import SimpleNamespace

import pytest
import tokenizers
import torch
import transformers
from joblib import Parallel, delayed
from own_files import measurements
from own_models import save_model
from simulated_cuda import simulated_cuda
from sklearn.model_selection import cross_val_score
from small import QUICK
from test_gpu_runs import DIGITS
from torch import nn

from wilds_icon.data.batches import split_of
from wilds_icon.estimators import ICONClassifier
from wilds_icon.modalities import MODALITIES
from wilds_icon.models import loading
from wilds_icon.runtime.devices import default_device
from wilds_icon.wilds.settings.resolve import resolve
from wilds_icon.wilds.train.stages import claim_device

PROPERTIES = SimpleNamespace(total_memory=1, multi_processor_count=1)


def runs_on_the_gpu(backbone):
    backbone.cuda()
    images = torch.zeros(2, 3, 32, 32, device="cuda")
    return all(backbone.train(mode)(images).is_cuda for mode in (True, False))


@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize("way", ["backbone", "module", "attention in its config"])
def test_a_transformer_fetches_no_kernels(tmp_path, way):
    save_model(tmp_path, "vit")
    if way == "attention in its config":
        file = tmp_path / "config.json"
        wish = {"attn_implementation": "kernels-community/flash-attn2"}
        file.write_text(json.dumps(json.loads(file.read_text()) | wish))
    if way == "module":
        own = transformers.AutoModelForImageClassification.from_pretrained(tmp_path)
        before = getattr(own, "use_kernels", None)
        backbone = loading.module_parts(own, image_size=32).backbone
        assert getattr(own, "use_kernels", None) == before
    else:
        backbone, _ = loading.load_backbone(str(tmp_path), pretrained=True, image_size=32)
    assert runs_on_the_gpu(backbone)


@pytest.mark.upstream
@pytest.mark.usefixtures("gpu", "small_models")
@pytest.mark.parametrize("algorithm", ["ERM", "ICON"])
def test_a_checkouts_transformer_fetches_none_either(cli, miniature, wilds_dir, algorithm):
    data = "-d civilcomments --max_token_length 16 --root_dir", miniature("civilcomments")
    cli("train --wilds_dir", wilds_dir, *data, QUICK, "--algorithm", algorithm).ok()


def default_workers(kind):
    """Return the number of loader workers that a model of this kind of input gets on a GPU."""
    description = {"input": kind, "crop": 32, "resize": 32}
    description["tokenizer"] = tokenizers.Tokenizer(tokenizers.models.BPE()).to_str()
    with simulated_cuda():
        return split_of(MODALITIES[kind], [], description, None).loader_kwargs["num_workers"]


def test_only_images_get_loader_workers():
    assert default_workers("image") > 0
    assert default_workers("table") == default_workers("text") == 0


def test_a_pools_daemon_starts_no_workers_of_its_own(monkeypatch):
    monkeypatch.setitem(multiprocessing.current_process()._config, "daemon", True)
    assert default_workers("image") == 0


class OnASimulatedGpu(ICONClassifier):
    """The simulation holds in one process, so each of joblib's needs its own."""

    def fit(self, X, y):
        with simulated_cuda():
            return super().fit(X, y)

    def predict(self, X, sample_domain=None):
        with simulated_cuda():
            return super().predict(X)


@pytest.mark.slow
def test_cross_validation_runs_in_several_processes():
    table = measurements()
    estimator = OnASimulatedGpu(n_epochs=1)
    features, labels = table.drop(columns="label"), table["label"]
    scores = cross_val_score(estimator, features, labels, cv=2, n_jobs=2, error_score="raise")
    assert scores.min() > 0.9
    assert Parallel(2)([delayed(default_workers)("image")]) == [0]


@pytest.mark.upstream
def test_a_checkouts_algorithm_runs_on_the_gpus_that_were_named(cli, wilds_dir, monkeypatch):
    """CUDA has started by the time that WILDS sets CUDA_VISIBLE_DEVICES, and so ignores it."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: PROPERTIES)
    command = DIGITS, "--algorithm ERM --n_epochs 1 --wilds_dir", wilds_dir
    shared_among = set()

    def forward(parallel, inputs):
        shared_among.add(tuple(parallel.device_ids))
        return parallel.module(inputs)

    monkeypatch.setattr(nn.DataParallel, "forward", forward)
    with simulated_cuda(3) as cuda:
        cli(*command, "--device 1 2").ok()
    assert shared_among == {(1, 2)}
    assert cuda.used == {1, 2}
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "4,5,6"
    cli(*command, "--eval_only").ok()


@pytest.mark.upstream
def test_graphs_are_not_shared_among_gpus(cli, miniature, wilds_dir):
    data = "-d ogb-molpcba --root_dir", miniature("ogb-molpcba")
    with simulated_cuda(2):
        outcome = cli("train --algorithm ERM --device 0 1 --wilds_dir", wilds_dir, *data)
    outcome.refused("Give --device one number")


@pytest.mark.parametrize("numbers", [(2,), (1, 2)])
def test_the_first_of_the_named_gpus_holds_the_model(numbers):
    config = replace(resolve({"algorithm": "ERM", "dataset": "digits"}), device=numbers)
    with simulated_cuda(3) as cuda:
        claim_device(config)
        assert torch.zeros(1, device=default_device()).device.index == numbers[0]
    assert cuda.used == set(numbers)
