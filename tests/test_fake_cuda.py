"""Steps of each kind of task on a fake GPU, which finds a tensor on the wrong device."""

from unittest.mock import patch

import pytest
import torch
from fake_cuda import CUDA, fake_cuda
from small import small_detector

from wilds_icon import processes
from wilds_icon.data.augment.batched import OPERATIONS
from wilds_icon.data.augment.stains import StainJitter
from wilds_icon.data.device_views import DRAWS, BatchViews
from wilds_icon.data.wilds.datasets import Datasets
from wilds_icon.method.config import TERMS
from wilds_icon.models import backbones
from wilds_icon.runs.builtin_loop import BuiltinLoop
from wilds_icon.settings.resolve import resolve
from wilds_icon.training.passes import apply_to_all, label_all

pytestmark = pytest.mark.skipif(torch.version.cuda is None, reason="needs a torch built for CUDA")
COMMON = {
    "algorithm": "ICON",
    "precision": "fp32",
    "batch_size": 2,
    "unlabeled_batch_size": 2,
    "log_every": 1,
    "max_grad_norm": 1.0,
    "loader_kwargs": {"num_workers": 0},
    "unlabeled_loader_kwargs": {"num_workers": 0},
} | {f"icon_{term}_start_epoch": 0 for term in TERMS}
EVERY_TERM = {f"icon_{term}_weight": 0.5 for term in TERMS} | {"icon_confident_pairs": "cosine"}
CASES = {
    "classes": {"dataset": "digits", "icon_self_training": "noisy_student", **EVERY_TERM},
    "fixmatch": {"dataset": "digits", "icon_self_training": "fixmatch", **EVERY_TERM},
    "numbers": {"dataset": "poverty", "model": "small_cnn", "target_resolution": (32, 32)},
    "graphs": {"dataset": "ogb-molpcba", "model_kwargs": {"emb_dim": 32, "num_layers": 2}},
    "texts": {"dataset": "civilcomments", "max_token_length": 16, "model_kwargs": {"n_layers": 1}},
    "boxes": {"dataset": "globalwheat"},
    "guessed_boxes": {"dataset": "globalwheat", "icon_self_training": "pseudo_label"},
}


@pytest.fixture
def steps(miniature, tmp_path, monkeypatch):
    """Labels and embeds T, takes two steps, and predicts a batch."""
    monkeypatch.setattr(processes, "connect", lambda: CUDA)
    monkeypatch.setattr(backbones, "faster_rcnn", small_detector)

    def run(case):
        name = CASES[case]["dataset"]
        root = tmp_path if name == "digits" else miniature(name)
        config = resolve(COMMON | CASES[case] | {"root_dir": str(root), "log_dir": str(tmp_path)})
        datasets = Datasets(config)
        with fake_cuda(integer=3):  # the number of the last graph in a batch of S and T
            store = BuiltinLoop().store(config, datasets)
            learner, network = store.learner, store.learner.network
            source, target = next(iter(learner.source_loader)), next(iter(learner.target_loader))
            source, target = (it._replace(rows=torch.arange(2)) for it in (source, target))
            one_view = [target._replace(views={"plain": next(iter(target.views.values()))})]
            if config.icon.needs_teacher:
                learner.pseudo_labels = label_all(
                    network,
                    learner.shift.task,
                    one_view,
                    soft=config.icon.soft_labels,
                )
            if config.icon.umap_dim or case == "classes":
                learner.embeddings = [torch.rand(2, 8), torch.rand(2, 8)]
            for _ in range(2):
                loss = learner.step(source, target)
                loss.total.backward()
                store.optimization.step()
            apply_to_all(network, network, one_view)
            learner.monitor.close()
        return store.optimization.optimizer, loss

    return run


@pytest.mark.parametrize("case", CASES)
def test_every_tensor_of_a_step_is_on_the_right_device(steps, case):
    optimizer, loss = steps(case)
    assert {term.device for term in loss.terms.values()} == {CUDA}
    assert optimizer.defaults["fused"]
    assert optimizer.state


def test_a_tensor_that_is_made_on_the_cpu_is_caught(steps):
    eye = torch.eye
    with (
        patch("torch.eye", lambda *sizes, device=None, **rest: eye(*sizes, **rest)),
        pytest.raises(RuntimeError, match="same device"),
    ):
        steps("classes")


def test_a_module_that_stays_on_the_cpu_is_caught(steps):
    with (
        patch("wilds_icon.method.objective.Objective.to", lambda self, device: self),
        pytest.raises(RuntimeError, match="same device"),
    ):
        steps("classes")


@pytest.mark.parametrize("random_crop", [False, True])
def test_the_devices_views_keep_every_tensor_on_it(random_crop):
    views = BatchViews(
        side=12,
        n_operations=1,
        random_crop=random_crop,
        colour_jitter=True,
        normalisation=((0.5,) * 3, (0.2,) * 3),
    )
    count = len(OPERATIONS)
    draws = torch.rand(count, views.n_draws)
    draws[:, sum(DRAWS)] = (torch.arange(count) + 0.5) / count  # each operation once
    with fake_cuda():
        squares = torch.zeros(count, 3, 8, 8, dtype=torch.uint8).to(CUDA)
        made = views(squares, "strong", draws, StainJitter())
    assert (made.device, made.shape) == (CUDA, (count, 3, 12, 12))
