"""`wilds-icon adapt`, and the same from Python."""

import random
import shutil
import threading
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import REPO
from own_files import CLASSES, FROZEN, TINY, TUNED, read_csv, reviews, write_domain, write_table
from small import assert_same_weights, summary, weights
from tensorboard.summary.writer.event_file_writer import _AsyncWriterThread

from wilds_icon import api
from wilds_icon.adapting.epochs import SavedEpochHistory
from wilds_icon.errors import UserError
from wilds_icon.judging.scoring import chosen_epoch
from wilds_icon.training import passes as frozen

OTHER_METHODS = "ICON --recipe paper", "ERM", "FixMatch"


@pytest.mark.parametrize(
    "algorithm", ["ICON", *(pytest.param(x, marks=pytest.mark.slow) for x in OTHER_METHODS)]
)
def test_images_are_learnt_and_the_files_agree(cli, folders, algorithm):
    flags = "--n_epochs 3 --steps_per_epoch 20 --batch_size 12 --backbone_lr_share 3 --lr 0.003"
    printed = cli(folders, TINY, flags, "--verdict False --algorithm", algorithm).ok().out
    found, rows, epochs = (
        summary("run"),
        read_csv("run/predictions.csv"),
        pd.read_csv("run/epochs.csv"),
    )
    accuracy = sum(row["id"].startswith(row["prediction"]) for row in rows) / 24
    assert list(rows[0]) == ["id", "prediction", "confidence"]
    assert found["metrics"].keys() == {"source_val", "target"}
    assert found["metrics"]["target"]["acc_avg"] == accuracy > 0.6
    assert epochs["target"][found["selected_epoch"]] == pytest.approx(accuracy)
    assert found["oracle"]["metrics"]["target"]["acc_avg"] == pytest.approx(epochs["target"].max())
    assert "oracle" in printed
    terms = pd.read_csv("run/terms.csv")
    assert ("cluster" in terms, "neighbours" in terms) == (
        "paper" in algorithm,
        algorithm == "ICON",
    )


@pytest.mark.parametrize("flags", ["--freeze_backbone", "--backbone_lr_share 1"])
def test_texts_are_learnt_and_keep_their_order(cli, tables, flags):
    cli(tables, flags, "--n_epochs 3 --steps_per_epoch 20").ok()
    rows = read_csv("run/predictions.csv")
    assert [row["id"] for row in rows] == [str(number) for number in range(40)]
    right = [
        row["prediction"] == label for row, (_, label) in zip(rows, reviews("oven"), strict=True)
    ]
    assert sum(right) / 40 == summary("run")["metrics"]["target"]["acc_avg"] > 0.9


def flatten(folder):
    for path in folder.glob("*/*"):
        path.rename(folder / path.name)


def nest(folder):
    for number, path in enumerate(sorted(folder.glob("*/*"))):
        (folder / f"day{number % 5}" / "camera").mkdir(parents=True, exist_ok=True)
        path.rename(folder / f"day{number % 5}" / "camera" / path.name)


def mislabel(folder):
    for number, path in enumerate(sorted(folder.glob("*/*"))):
        path.rename(folder / CLASSES[number % 3] / path.name)


def clutter(folder):
    (folder / "__MACOSX").mkdir()
    for name in (".DS_Store", "Thumbs.db", "Bike/._1.png", "__MACOSX/1.png"):
        (folder / name).write_text("no image")


@pytest.mark.parametrize(
    ("flags", "changes"),
    [(FROZEN, [flatten, nest, mislabel, clutter]), (f"{TUNED} --n_epochs 1", [flatten])],
    ids=["frozen", "tuned"],
)
def test_neither_the_layout_of_the_new_data_nor_its_labels_change_the_model(
    cli, folders, flags, changes
):
    def by_name(run):
        return {Path(row.pop("id")).name: row for row in read_csv(f"{run}/predictions.csv")}

    cli(folders, flags).ok()
    for change in changes:
        name = change.__name__
        change(Path(shutil.copytree("T", f"T_{name}")))
        cli(folders, flags, f"--target T_{name} --log_dir {name}").ok()
        assert_same_weights("run", name)
        assert by_name(name) == by_name("run")
    assert summary("flatten")["metrics"].keys() == {"source_val"}
    assert "oracle" not in summary("flatten")


@pytest.mark.slow
def test_the_seed_changes_a_run_and_the_number_of_workers_does_not(cli, folders):
    cli(folders, TUNED).ok()
    cli(folders, TUNED, "--workers 2 --log_dir workers").ok()
    cli(folders, TUNED, "--seed 1 --log_dir other").ok()
    assert_same_weights("run", "workers")
    assert not torch.equal(weights()["classifier.bias"], weights("other")["classifier.bias"])


def test_rounding_errors_do_not_grow_into_other_predictions(cli, folders, monkeypatch):
    flags = folders, FROZEN, "--algorithm ERM --lr 0.02"
    cli(*flags).ok()
    infer = frozen.infer
    monkeypatch.setattr(frozen, "infer", lambda *args, **kw: infer(*args, **kw) * (1 + 2e-7))
    cli(*flags, "--log_dir rounded").ok()
    rounded, plain = (api.outputs(run, "T").scores for run in ("rounded", "run"))
    np.testing.assert_allclose(rounded, plain, atol=1e-3)


def test_a_frozen_backbone_stays_and_its_features_are_computed_once(cli, folders):
    def passes(*flags):
        return cli(folders, FROZEN, "--cache_dir cache", *flags).ok().err.count("Computing the")

    assert (passes(), passes("--algorithm ERM --lr 0.1 --log_dir erm")) == (2, 0)
    backbone = [key for key in weights() if key.startswith("backbone.")]
    assert all(torch.equal(weights()[key], weights("erm")[key]) for key in backbone)
    next(Path("T").glob("*/*")).unlink()
    assert passes("--overwrite") == 1
    assert passes("--overwrite --seed 1") == 2  # other random weights


@pytest.mark.parametrize("is_frozen", [False, True])
def test_the_pairs_rank_the_backbone_unless_it_is_frozen(cli, folders, monkeypatch, is_frozen):
    from wilds_icon.method import objective

    widths, rank_pairs = set(), objective.rank_pairs
    monkeypatch.setattr(
        objective, "rank_pairs", lambda x, k: widths.add(x.shape[1]) or rank_pairs(x, k)
    )
    cli(
        folders,
        FROZEN if is_frozen else TUNED,
        "--bottleneck_dim 20 --recipe paper --verdict False",
    ).ok()
    assert widths == {20 if is_frozen else weights()["bottleneck.0.weight"].shape[1]}


@pytest.mark.parametrize("select", ["last", "source_val", "ami"])
def test_the_model_is_that_of_the_chosen_epoch(cli, folders, select):
    flags = folders, FROZEN, "--steps_per_epoch 2 --lr_gamma 0 --icon_warm_up 0 --verdict False"
    cli(*flags, "--n_epochs 6 --select", select).ok()
    epochs, chosen = pd.read_csv("run/epochs.csv"), summary("run")["selected_epoch"]
    assert chosen == (5 if select == "last" else epochs[select][::-1].idxmax())
    cli(*flags, "--select last --log_dir short --n_epochs", chosen + 1).ok()
    assert_same_weights("run", "short")


def test_of_equally_good_epochs_the_last_is_chosen():
    assert chosen_epoch([{"ami": x} for x in (0.1, 0.5, 0.5, -0.2)], "ami") == 2


@pytest.mark.parametrize("flags", [FROZEN, TUNED])
def test_one_image_in_a_class_one_new_image_and_100_to_1_all_train(cli, folders, flags):
    write_domain("many", 1, 100)
    shutil.rmtree("S/Bike")
    shutil.move("many/Bike", "S/Bike")
    for path in [*sorted(Path("S/Desk_Lamp").iterdir())[1:], *sorted(Path("T").glob("*/*"))[1:]]:
        path.unlink()
    cli(folders, flags, "--source_val 0.5 --n_epochs 1").ok()
    assert len(read_csv("run/predictions.csv")) == 1
    assert summary("run")["classes"] == list(CLASSES)
    assert "Desk_Lamp" not in summary("run")["class_accuracy"]["source_val"]


@pytest.mark.parametrize("flags", [FROZEN, f"{TUNED} --icon_self_training pseudo_label"])
def test_fixmatch_trains_with_one_new_image(cli, folders, flags):
    cli(folders, flags, "--algorithm FixMatch --verdict False --target T/Bike/31000.png").ok()
    assert [row["id"] for row in read_csv("run/predictions.csv")] == ["31000.png"]


def test_adapt_and_predict_leave_the_callers_random_state_alone(cli, folders, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", False)
    small = {"model": "test_resnet", "pretrained": False, "image_size": 32, "verdict": False}
    small |= {"freeze_backbone": True, "n_epochs": 1, "steps_per_epoch": 2}

    def state():
        _, keys, *rest = np.random.get_state()
        flags = torch.backends.cudnn.benchmark, torch.backends.cudnn.deterministic
        return random.getstate(), keys.tolist(), rest, torch.get_rng_state().tolist(), flags

    before = state()
    api.adapt("S", "T", "run", **small)
    assert state() == before
    api.predict("run", "T")
    assert state() == before
    with pytest.raises(UserError, match="Cannot load the model"):
        api.adapt("S", "T", "other", **small | {"model": "./S"})
    assert state() == before


@pytest.mark.parametrize(("flags", "status"), [("", 0), ("--optimizer sgd --lr 1e30", 2)])
def test_a_run_leaves_no_tensorboard_thread(cli, folders, flags, status):
    before = set(threading.enumerate())
    assert cli(folders, FROZEN, "--log_every 1", flags).status == status
    assert list(Path("run").rglob("events.out.*"))
    assert _AsyncWriterThread not in map(type, set(threading.enumerate()) - before)


def test_copies_to_a_device_other_than_cuda_wait_until_they_are_done(cli, folders, monkeypatch):
    non_blocking, to = set(), torch.Tensor.to

    def recording(tensor, *args, **kwargs):
        non_blocking.add(kwargs.get("non_blocking", False))
        return to(tensor, *args, **kwargs)

    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.Tensor, "to", recording)
    cli(folders, FROZEN, "--verdict False").ok()
    assert non_blocking == {False}


@pytest.mark.parametrize(
    "flags",
    [
        FROZEN,
        # With no verdict it is ICON that stops, and its third epoch needs SAM's saved momentum.
        f"{TUNED} --n_epochs 3 --verdict False --optimizer sam --recipe paper "
        "--icon_confident_pairs cosine",
    ],
)
def test_an_interrupted_run_resumes_to_the_same_end(cli, aligned_folders, flags, monkeypatch):
    cli(aligned_folders, flags, "--select last --log_dir whole").ok()
    evaluate = SavedEpochHistory.evaluate

    def interrupted(self, epoch):
        if epoch == 1:
            raise KeyboardInterrupt
        return evaluate(self, epoch)

    flags = aligned_folders, flags, "--select last"
    with monkeypatch.context() as patch:
        patch.setattr(SavedEpochHistory, "evaluate", interrupted)
        assert cli(*flags).status == 130
    cli(*flags).refused("--resume")
    cli(*flags, "--resume --lr 0.5").refused("--lr was")
    cli(*flags, "--resume --target S").refused("new data has changed")
    assert "Resuming from epoch 1" in cli(*flags, "--resume").ok().err
    assert_same_weights("run", "whole")
    for name in ("terms.csv", "epochs.csv", "predictions.csv"):
        assert Path("run", name).read_text() == Path("whole", name).read_text()
    assert "has finished" in cli(*flags, "--resume").ok().err


def test_nothing_of_worth_is_replaced_unasked(cli, folders):
    Path("run").mkdir()
    Path("run/predictions.csv").write_text("mine")
    cli(folders, FROZEN).refused("predictions.csv", "--overwrite")
    cli(folders, FROZEN, "--overwrite").ok()
    before = weights()
    cli(folders, FROZEN).refused("summary.json")
    cli(folders, FROZEN, "--overwrite --target nowhere").refused("nowhere")
    torch.testing.assert_close(weights(), before)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--source nowhere", ["no folder or file", "nowhere"]),
        ("--target T.csv", ["both be folders"]),
        ("--source T.csv", ["both be folders"]),
        ("--model test_resnet.no_such_tag", ["Cannot load the model"]),
        ("--model ./S", ["Cannot load the model"]),
        ("--model test_vit --image_size 9", ["test_vit"]),
        ("--bottleneck_dim 4 --recipe paper", ["would match every pair"]),
        ("--algorithm ERM --icon_cluster_weight 1", ["ERM has no `cluster`"]),
        ("--source T/Bike/31000.png", ["one image", "a folder for each class"]),
        ("--select source_val --source_val 0", ["--source_val"]),
        ("--select oracle", ["oracle", "last"]),
        ("--batch_size 1", ["at least 2"]),
        ("--log_dir T.csv", ["--log_dir T.csv is a file"]),
        ("--cache_dir T.csv", ["--cache_dir T.csv is a file"]),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(cli, folders, flags, words):
    write_table("T.csv", reviews("oven"))
    cli(folders, FROZEN, flags).refused(*words)
    assert not Path("run").exists()


def test_a_rate_that_is_far_too_high_ends_the_run(cli, folders):
    cli(folders, TUNED, "--optimizer sgd --lr 1e30").refused("finite", "--lr")
    assert not Path("run/summary.json").exists()


def test_a_dry_run_needs_no_data_and_gives_every_algorithm_the_same_training(cli):
    flags = "adapt --dry_run --target T --log_dir run --source"
    icon, erm = (cli(flags, "S --recipe paper", it).json() for it in ("", "--algorithm ERM"))
    differing = {key for key in icon if icon[key] != erm[key] and not key.startswith("icon_")}
    assert differing == {"algorithm", "verdict", "select"}
    assert (icon["icon_entropy_weight"], icon["icon_invariance_start_epoch"]) == (
        0.015,
        icon["n_epochs"] // 5,
    )
    assert "distilbert" in cli(flags, "S.csv.gz").json()["model"]
    assert "--text_column will have no effect" in cli(flags, "S --text_column a").ok().err


def test_the_python_example_in_the_docs_runs(cli, folders, monkeypatch):
    page = (REPO / "docs" / "python.md").read_text(encoding="utf-8")
    code = page.split("```python")[1].split("```")[0]
    small = {"model": "test_resnet", "pretrained": False, "image_size": 32, "n_epochs": 1}
    adapt, scope = api.adapt, {}
    monkeypatch.setattr(api, "adapt", lambda *args, **kwargs: adapt(*args, **kwargs, **small))
    exec(code.replace("labelled", "S").replace("unS", "T").replace('"new"', '"T"'), scope)
    assert scope["summary"] == summary("run")
    assert [it.prediction for it in scope["predictions"]] == [
        row["prediction"] for row in read_csv("run/predictions.csv")
    ]
    with pytest.raises(UserError, match="Did you mean n_epochs"):
        adapt(Path("S"), Path("T"), "other", n_epoch=1)
    assert adapt("S", "T", "other", dry_run=True, lr=0.5)["lr"] == 0.5
    assert not Path("other").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    "model", ["resnet18.a1_in1k", "timm/resnet18.a1_in1k", "facebook/dinov2-small"]
)
def test_pretrained_backbones_adapt_by_name(cli, folders, model):
    cli(folders, "--freeze_backbone --image_size 56 --n_epochs 2 --model", model).ok()
    assert summary("run")["metrics"]["target"]["acc_avg"] > 0.75
    cli("predict run T --out again.csv").ok()
    assert read_csv("again.csv") == read_csv("run/predictions.csv")


@pytest.mark.gpu
@pytest.mark.parametrize("flags", [FROZEN, f"{TUNED} --optimizer sam"])
def test_adapt_and_predict_run_on_a_gpu(cli, folders, flags):
    assert "on cuda" in cli(folders, flags, "--precision bf16").ok().err
    cli("predict run T --out again.csv").ok()
    assert read_csv("again.csv") == read_csv("run/predictions.csv")
