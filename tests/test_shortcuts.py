"""What is done for speed or memory leaves the result as it is."""

import numpy as np
import pandas as pd
import pytest
import torch
from own_files import TUNED
from simulated_cuda import simulated_cuda
from sklearn.datasets import load_digits
from small import ICON, SHORT, STATEFUL, summary, weights
from test_resume import assert_same_run

from wilds_icon.method.config import IconConfig
from wilds_icon.method.pairs import rank_pairs
from wilds_icon.training import embedding, learner
from wilds_icon.training.embedding import Embedder, centred_if_degenerate


@pytest.mark.parametrize("limit", [50, 1000])
def test_umap_sees_a_bounded_number_of_rows_and_keeps_their_order(linear_umap, monkeypatch, limit):
    monkeypatch.setattr(embedding, "CHUNK", 40)
    features = torch.randn(33, 12), torch.randn(207, 12)
    icon = IconConfig(umap_dim=8, umap_samples=limit, umap_components=0)
    embedder = Embedder(icon, 0, [33, 207], lambda domain, rows: features[domain][rows])
    for domain, whole in enumerate(features):
        for batch in whole.split(10):
            embedder.add(domain, batch)
    torch.testing.assert_close(embedder.finish(), [it[:, :8] for it in features])
    assert linear_umap[0] == ("fit", min(limit, 240))
    assert np.max([rows for _, rows in linear_umap[1:]], initial=0) == (40 if limit == 50 else 0)


@pytest.mark.slow
def test_the_quick_umap_pairs_digits_of_one_class():
    """A random pair is right in 10% of cases, and one from UMAP with a PCA start in about 66%."""
    pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
    pixels, icon = pixels.float(), IconConfig(umap_dim=50, umap_samples=500)
    others, right = ~torch.eye(len(labels), dtype=torch.bool), []
    for seed in range(6):
        embedder = Embedder(icon, seed, [len(pixels)], lambda _, rows: pixels[rows])
        embedder.add(0, pixels)
        same = (rank_pairs(embedder.finish()[0], 5) == 1) & others
        assert same.float().mean() > 0.02
        right.append((labels[:, None] == labels)[same].float().mean())
    assert np.mean(right) > 0.75


def test_an_embedding_far_from_the_origin_does_not_pair_every_sample(cli, linear_umap, monkeypatch):
    finish, offset = Embedder.finish, 1000 * torch.arange(8.0)
    monkeypatch.setattr(Embedder, "finish", lambda self: [x + offset for x in finish(self)])
    assert "so it is centred" in cli(ICON, "--icon_umap_dim 8 --icon_topk 2").ok().err
    assert pd.read_csv("logs/terms.csv")["rank_same"].max() < 0.3


def test_centring_finds_the_classes_beside_a_far_island():
    generator, labels = torch.Generator().manual_seed(0), torch.arange(200) % 5
    rows = torch.eye(8)[labels] + 0.05 * torch.randn(200, 8, generator=generator)
    rows[:, 7] += 10
    rows[190:, 6] -= 500  # this would drag a mean away from all the other rows
    _, target = centred_if_degenerate([rows, rows], 1, labels)
    assert torch.equal(rank_pairs(target[:190], 1) > 0, labels[:190, None] == labels[:190])


@pytest.mark.parametrize("sizes", [[20] * 5, [90, 10]])
def test_an_embedding_that_pairs_as_many_as_the_labels_do_is_left_alone(sizes):
    labels = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    rows = 5 + torch.eye(8)[labels]
    assert all(torch.equal(it, rows) for it in centred_if_degenerate([rows, rows], 1, labels))


def test_relabelling_and_umap_share_a_pass(cli, linear_umap, monkeypatch):
    passes, in_order = [], learner.Learner._in_order

    def counted(self, domain, rows=None):
        passes.append((self.position.epoch, domain))
        return in_order(self, domain, rows)

    monkeypatch.setattr(learner.Learner, "_in_order", counted)
    cli(ICON, STATEFUL, "--icon_umap_dim 8 --icon_topk 2 --icon_relabel_every 1").ok()
    assert passes == [(0, 1), (0, 0), (0, 1), (1, 0), (1, 1)]  # the first is the teacher's


@pytest.mark.parametrize(
    "flags",
    [
        "FixMatch",
        "ICON --icon_cluster_backbone_epoch 1",
        "ICON --icon_cluster_backbone_epoch none --icon_consistency_detached False "
        "--icon_entropy_weight 0 --icon_invariance_weight 0",
    ],
)
def test_a_weak_view_that_only_guesses_needs_no_gradient(cli, monkeypatch, flags):
    cli(SHORT, "--log_dir run --algorithm", flags).ok()
    monkeypatch.setattr(IconConfig, "learns_from_weak_view", lambda *_: True)
    cli(SHORT, "--log_dir whole --algorithm", flags).ok()
    assert_same_run()


@pytest.mark.slow
def test_a_compiled_backbone_trains_the_same_model(cli, folders):
    """The traced graphs run as they are, since building their kernels takes a CPU minutes."""
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    flags = folders, TUNED, "--n_epochs 1 --optimizer sgd --verdict False"
    cli(*flags).ok()
    with torch.compiler.set_stance(force_backend=backend):
        cli(*flags, "--compile --log_dir compiled").ok()
    assert graphs
    torch.testing.assert_close(weights("compiled"), weights("run"), atol=1e-3, rtol=1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "flags",
    ["--precision bf16", "--optimizer AdamW --lr 0.003 --optimizer_kwargs eps=1e-8", "--compile"],
)
def test_a_gpu_trains_with_autocast_fused_optimisers_and_compile(cli, flags):
    assert "on cuda" in cli(ICON, "--frac 0.5 --n_epochs 3", flags).ok().err
    assert summary("logs")["metrics"]["id_val"]["acc_avg"] > 0.7


@pytest.mark.slow
def test_rows_beyond_the_sample_are_placed_among_their_own_kind():
    generator = torch.Generator().manual_seed(0)
    labels = torch.arange(900) % 6
    features = 2 * torch.randn(6, 200, generator=generator)[labels]
    features += torch.randn(900, 200, generator=generator)

    def embed(device="cpu"):
        icon = IconConfig(umap_dim=8, umap_samples=200)
        embedder = Embedder(icon, 0, [300, 600], lambda i, rows: features[rows + 300 * i])
        embedder.add(0, features[:300].to(device))
        embedder.add(1, features[300:].to(device))
        return torch.cat(embedder.finish())

    found = embed()
    centres = torch.stack([found[labels == label].mean(0) for label in range(6)])
    assert torch.equal(torch.cdist(found, centres).argmin(1), labels)
    assert torch.equal(embed(), found)
    with simulated_cuda():
        assert torch.equal(embed("cuda"), found)
