"""The places where WILDS would silently corrupt an ICON run."""

import numpy as np
import pandas as pd
import pytest
import torch
from small import QUICK, SMALL, checkpoint, summary

from wilds_icon.data.inputs import join, stack
from wilds_icon.method.objective import Objective
from wilds_icon.training import learner as learners
from wilds_icon.training.learner import Learner
from wilds_icon.wilds.data.datasets import Datasets
from wilds_icon.wilds.settings.resolve import resolve
from wilds_icon.wilds.settings.train import TrainConfig
from wilds_icon.wilds.train.builtin_loop import BuiltinLoop

HIDDEN_LABELS = {
    "iwildcam": ("iwildcam_unlabeled_v1.0/metadata.csv", "y"),
    "civilcomments": (
        "civilcomments_unlabeled_v1.0/unlabeled_data_with_identities.csv",
        "toxicity",
    ),
}


def icon(dataset, root):
    return ["train --algorithm ICON -d", dataset, "--root_dir", root, QUICK, SMALL[dataset]]


@pytest.mark.usefixtures("small_models")
@pytest.mark.parametrize(
    "dataset", [pytest.param("iwildcam", marks=pytest.mark.slow), "civilcomments"]
)
def test_shuffling_the_hidden_labels_changes_no_weight(cli, loop, own_miniature, dataset):
    root, (file, column) = own_miniature(dataset), HIDDEN_LABELS[dataset]
    table = pd.read_csv(root / file, index_col=0)
    # Where classes are of equal size, a sampler that balances them looks uniform.
    table.loc[:40, column] = table[column].iloc[0]
    flags = icon(dataset, root), loop, "--groupby_fields y --uniform_over_groups --save_best False"
    for seed in (0, 1):
        table[column] = np.random.default_rng(seed).permutation(table[column])
        table.to_csv(root / file)
        cli(*flags, "--log_dir", f"run{seed}").ok()
    first, second = checkpoint("run0"), checkpoint("run1")
    torch.testing.assert_close(first["algorithm"], second["algorithm"], rtol=0, atol=0)
    torch.testing.assert_close(first["icon"]["heads"], second["icon"]["heads"], rtol=0, atol=0)


@pytest.mark.parametrize("dataset", ["fmow", "iwildcam", "civilcomments", "amazon"])
def test_true_labels_in_the_unlabelled_metadata_are_erased(miniature, dataset):
    flags = {"algorithm": "ICON", "dataset": dataset, "root_dir": miniature(dataset)}
    datasets = Datasets(resolve(flags))
    column = datasets.unlabeled.metadata_fields.index("y")
    assert not datasets.unlabeled.metadata_array[:, column].any()
    assert not hasattr(datasets.unlabeled, "_y_array")
    assert datasets.labeled.metadata_array[:, column].any()


@pytest.mark.usefixtures("small_models", "cli")
def test_civilcomments_draws_each_labelled_class_equally_often(own_miniature):
    root = own_miniature("civilcomments")
    path = root / "civilcomments_v1.0" / "all_data_with_identities.csv"
    table = pd.read_csv(path, index_col=0)
    table.loc[:55, "toxicity"] = 0.0
    table.to_csv(path)
    flags = {"root_dir": root, "model_kwargs": {"n_layers": 1}, "max_token_length": 16}
    config = resolve({"algorithm": "ICON", "dataset": "civilcomments", **flags})
    learner = BuiltinLoop().learner(config, Datasets(config))
    assert learner.data.source.labels.float().mean() < 0.1
    drawn = torch.cat([batch.labels for _ in range(3) for batch in learner.source_loader])
    assert 0.35 < drawn.float().mean() < 0.65


@pytest.mark.slow
def test_pseudo_labels_keep_their_rows_under_frac(cli, loop, miniature, monkeypatch):
    expected, trained_on, step, forward = [], [], Learner.step, Objective.forward

    def compare(self, source, target):
        with torch.no_grad():
            expected.append(self.teacher().eval()(target.views["plain"]).sigmoid())
        return step(self, source, target)

    def record(self, heads, source, target, **kwargs):
        trained_on.append(target.labels)
        return forward(self, heads, source, target, **kwargs)

    flags = icon("ogb-molpcba", miniature("ogb-molpcba")), loop, "--frac 0.5 --precision fp32"
    cli(*flags, "--algorithm ERM --n_epochs 3 --log_dir erm").ok()
    monkeypatch.setattr(Learner, "step", compare)
    monkeypatch.setattr(Objective, "forward", record)
    cli(*flags, "--teacher_model_path erm --soft_pseudolabels").ok()
    assert len(torch.cat(expected).unique(dim=0)) >= 32
    torch.testing.assert_close(trained_on, expected)


@pytest.mark.usefixtures("small_models")
def test_wheat_is_labelled_and_trained_on_unflipped_images(cli, loop, miniature, monkeypatch):
    labelled, trained_on, label_all, step = [], [], learners.label_all, Learner.step

    def labelling(network, task, batches, **options):
        labelled.extend(batch for _ in range(4) for batch in batches)
        return label_all(network, task, batches, **options)

    def stop(learner, source, target):
        if target is None:
            return step(learner, source, target)
        trained_on.extend([learner.data.target.inputs, *learner.target_loader])
        raise KeyboardInterrupt

    monkeypatch.setattr(learners, "label_all", labelling)
    monkeypatch.setattr(Learner, "step", stop)
    flags = icon("globalwheat", miniature("globalwheat")), loop, "--evaluate_all_splits False"
    assert cli(*flags).status == 130
    target, *batches = trained_on
    assert labelled
    for batch in [*labelled, *batches]:
        (images,) = batch.views.values()
        for image, row in zip(images, batch.rows, strict=True):
            red = np.asarray(target.decode(target.contents[row]))[..., 0] / 255
            np.testing.assert_allclose(image[0] * 0.229 + 0.485, red, atol=1e-5)


def test_a_last_batch_of_one_graph_stops_neither_the_teacher_nor_icon(cli, loop, miniature):
    flags = "--frac 0.25 --batch_size 31 --unlabeled_batch_size 15"  # of 32 and 16 molecules
    cli(icon("ogb-molpcba", miniature("ogb-molpcba")), loop, flags).ok()
    assert len(checkpoint()["icon"]["pseudo_labels"]) == 16
    assert summary("logs/teacher")["config"]["batch_size"] == 31


def test_a_batch_of_graphs_carries_no_labels_and_joins_in_order(miniature):
    flags = {"algorithm": "ICON", "dataset": "ogb-molpcba", "root_dir": miniature("ogb-molpcba")}
    datasets = Datasets(resolve(flags))
    graphs = [
        part.get_input(row) for part in (datasets.labeled, datasets.unlabeled) for row in range(3)
    ]
    joined, whole = join([stack(graphs[:3]), stack(graphs[3:])]), stack(graphs)
    assert (joined.y, graphs[0].y.shape) == (None, (1, 128))
    for name in ("x", "edge_index", "edge_attr", "batch"):
        assert torch.equal(joined[name], whole[name])


def test_released_goes_back_to_the_best_epoch_to_relabel(cli, loop, miniature, monkeypatch):
    starts, label_all = [], learners.label_all

    def spy(network, *args, **kwargs):
        starts.append({key: x.clone() for key, x in network.heads.state_dict().items()})
        return label_all(network, *args, **kwargs)

    monkeypatch.setattr(learners, "label_all", spy)
    # The count of `val`'s first region never changes, so the first epoch stays the best.
    flags = "--recipe released --icon_relabel_every 2 --n_epochs 3 --val_metric count_region:Asia"
    cli(icon("fmow", miniature("fmow")), loop, flags, "--save_step 1 --frac 0.3").ok()
    assert TrainConfig.from_flags(summary()["config"]).icon.relabel_from == "best"
    torch.testing.assert_close(starts[1], checkpoint(epoch=0)["icon"]["heads"], rtol=0, atol=0)
    assert not torch.equal(
        starts[1]["classifier.bias"], checkpoint(epoch=1)["icon"]["heads"]["classifier.bias"]
    )


@pytest.mark.slow
def test_a_long_epoch_with_workers_keeps_no_file_open_for_each_batch(cli):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (400, limits[1]))
    try:
        flags = "--n_epochs 1 --frac 0.2 --batch_size 2 --loader_kwargs num_workers=1"
        cli("train --algorithm ERM --dataset digits", flags).ok()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
