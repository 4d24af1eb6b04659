"""Every release must open these files of format 1. Never write format_1.tar.xz again.

In it, `train` and `adapt` are finished runs of the commands below, and `*_stopped` are the same
runs within their second epoch. The rest is their data and backbone, and two exports of `adapt`.

The same holds for format_2.tar.xz: an export of a `train` run, and its predictions for that T.
And for those of formats 3 and 4: runs of `adapt` that have each newer key, with their data.

Each format_N_stopped.tar.xz is from the last code that wrote that format. It has a run of `TABLE`
within its second epoch, the predictions of that run when it is not stopped, and a pickled
`ICONClassifier` with its probabilities for the rows of both tables.
"""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import REPO
from own_files import contents, read_csv
from small import summary

TRAIN = (
    "train --algorithm ICON --dataset ogb-molpcba --model_kwargs emb_dim=8 num_layers=2 "
    "--frac 0.25 --batch_size 8 --unlabeled_batch_size 8 --n_epochs 2 --teacher_n_epochs 1 "
    "--icon_topk 2 --precision fp32 "
    "--loader_kwargs num_workers=0 --unlabeled_loader_kwargs num_workers=0"
)
ADAPT = (
    "adapt --source S --target T --model backbone --image_size 32 --freeze_backbone "
    "--bottleneck_dim 8 --n_epochs 2 --steps_per_epoch 20 --lr 0.02 --precision fp32"
)
TABLE = (
    "adapt --source old.csv --target new.csv --bottleneck_dim 16 --n_epochs 3 "
    "--steps_per_epoch 10 --lr 0.01"
)


@pytest.fixture(autouse=True)
def examples(tmp_path):
    shutil.unpack_archive(REPO / "tests" / "format_1.tar.xz", tmp_path)


def assert_same_predictions(first, second):
    for new, old in zip(read_csv(first), read_csv(second), strict=True):
        assert (new["id"], new["prediction"]) == (old["id"], old["prediction"])
        assert float(new["confidence"]) == pytest.approx(float(old["confidence"]), abs=0.01)


def test_a_run_of_train_is_evaluated_and_resumed(cli, miniature):
    flags = TRAIN, "--root_dir", miniature("ogb-molpcba"), "--log_dir"
    (path,) = Path("train").glob("*split:test*best_pred.csv")
    stored = np.loadtxt(path, delimiter=",")
    path.unlink()
    cli(*flags, "train --eval_only").ok()
    np.testing.assert_allclose(np.loadtxt(path, delimiter=","), stored, atol=1e-3)
    assert "Resuming from epoch 1, batch 4." in cli(*flags, "train_stopped --resume").ok().err
    assert summary("train_stopped")["last_epoch"] == 1


def test_a_run_of_adapt_is_resumed(cli):
    assert (
        "Resuming from epoch 1, step 25." in cli(ADAPT, "--log_dir adapt_stopped --resume").ok().err
    )
    assert_same_predictions("adapt_stopped/predictions.csv", "adapt/predictions.csv")


@pytest.mark.parametrize("model", ["adapt", "export.safetensors"])
def test_a_run_and_its_export_predict(cli, model):
    cli("predict", model, "T --out again.csv").ok()
    assert_same_predictions("again.csv", "adapt/predictions.csv")


def test_an_export_of_train_predicts(cli):
    shutil.unpack_archive(REPO / "tests" / "format_2.tar.xz")
    cli("predict train.safetensors T --out again.csv").ok()
    assert_same_predictions("again.csv", "train.csv")


@pytest.mark.usefixtures("no_pictures")
@pytest.mark.parametrize("run", ["classes", "number", "labels", "deep", "own"])
def test_a_run_of_format_3_predicts_and_is_reported(cli, run):
    shutil.unpack_archive(REPO / "tests" / "format_3.tar.xz")
    cli("predict", run, summary(run)["config"]["target"], "--out again.csv").ok()
    stored = pd.read_csv(f"{run}/predictions.csv")
    pd.testing.assert_frame_equal(pd.read_csv("again.csv"), stored, atol=0.002)
    cli("report", run).ok()


@pytest.mark.usefixtures("no_pictures")
@pytest.mark.parametrize("run", ["places", "large"])
def test_a_run_of_format_4_predicts_for_both_places_and_is_reported(cli, run):
    shutil.unpack_archive(REPO / "tests" / "format_4.tar.xz")
    cli("predict", run, f"{run}_both.csv --out again.csv").ok()
    stored = pd.read_csv(f"{run}_predicted.csv")
    pd.testing.assert_frame_equal(pd.read_csv("again.csv"), stored, atol=0.002, rtol=0)
    cli("report", run).ok()


@pytest.mark.parametrize(("number", "domain"), [(3, "target"), (4, "auto")])
def test_a_stopped_run_on_a_table_resumes(cli, number, domain):
    """Those runs aligned the categories too, so their predictions were not quite the same."""
    shutil.unpack_archive(REPO / "tests" / f"format_{number}_stopped.tar.xz")
    assert "Resuming from epoch 1, step 14." in cli(TABLE, "--log_dir stopped --resume").ok().err
    resumed, whole = map(pd.read_csv, ("stopped/predictions.csv", "whole_predictions.csv"))
    truth = pd.read_csv("new.csv").label
    assert (resumed.prediction == truth).mean() >= (whole.prediction == truth).mean() > 0.8
    cli("predict stopped new.csv --out again.csv --domain", domain).ok()
    assert pd.read_csv("again.csv").prediction.tolist() == resumed.prediction.tolist()


@pytest.mark.usefixtures("cli")
@pytest.mark.parametrize("number", [3, 4])
def test_a_pickled_estimator_predicts_the_same(number):
    shutil.unpack_archive(REPO / "tests" / f"format_{number}_stopped.tar.xz")
    estimator = pickle.loads(Path("classifier.pkl").read_bytes())
    both = pd.concat(map(pd.read_csv, ("old.csv", "new.csv"))).drop(columns="label")
    expected = pd.read_csv("classifier_probabilities.csv")
    assert estimator.classes_.tolist() == list(expected)
    np.testing.assert_allclose(estimator.predict_proba(both), expected, atol=1e-4)


FORMAT_3 = "--bottleneck_dim 8 --verdict False --n_epochs 1 --steps_per_epoch 30 --lr 0.02"
FORMAT_4 = "--bottleneck_dim 8 --verdict False --n_epochs 2"


@pytest.mark.parametrize(
    ("number", "command"),
    [
        (1, f"{ADAPT} --log_dir adapt"),
        (3, f"adapt --source old.csv --target new.csv --log_dir classes --unknown {FORMAT_3}"),
        (4, f"adapt --source places_old.csv --target places_new.csv --log_dir places {FORMAT_4}"),
    ],
    ids=["1", "3", "4"],
)
def test_resuming_a_finished_run_says_so_and_changes_nothing(cli, number, command):
    shutil.unpack_archive(REPO / "tests" / f"format_{number}.tar.xz")
    before = contents(".")
    assert "has finished" in cli(command, "--resume").ok().err
    assert contents(".") == before


def test_a_released_run_serves_the_old_place_with_its_baseline(cli):
    cli("predict adapt T --out old.csv --domain source").ok()
    assert_same_predictions("old.csv", "adapt/source_only/predictions.csv")
    cli("predict export.safetensors T --out other.csv --domain source").refused("alignment")


def test_the_onnx_example_in_the_docs_reads_the_export(cli, capsys):
    page = (REPO / "docs" / "predict.md").read_text(encoding="utf-8")
    code = page.split("### An image model in ONNX")[1].split("```python")[1].split("```")[0]
    rows = read_csv("adapt/predictions.csv")
    exec(code.replace("model.onnx", "export.onnx"), {"paths": [f"T/{it['id']}" for it in rows]})
    assert capsys.readouterr().out.split() == [row["prediction"] for row in rows]


def test_both_runs_are_reported(cli):
    cli("report adapt train --out page.html").ok()
    page = Path("page.html").read_text(encoding="utf-8")
    assert "gin-virtual" in page
    assert "+25.0 points" in page


@pytest.mark.parametrize(
    ("file", "command"),
    [
        ("adapt/summary.json", "report adapt"),
        ("adapt/evidence.json", "report adapt"),
        ("adapt_stopped/config.json", f"{ADAPT} --log_dir adapt_stopped --resume"),
        ("adapt_stopped/checkpoint.pth", f"{ADAPT} --log_dir adapt_stopped --resume"),
        ("train_stopped/config.json", f"{TRAIN} --log_dir train_stopped --resume"),
        ("train_stopped/*last_model.pth", f"{TRAIN} --log_dir train_stopped --resume"),
    ],
)
def test_a_newer_format_is_refused_and_left_alone(cli, miniature, file, command):
    (path,) = Path().glob(file)
    if path.suffix == ".json":
        path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 2}))
    else:
        torch.save(torch.load(path, weights_only=True) | {"format": 2}, path)
    before, data = path.read_bytes(), ["--root_dir", miniature("ogb-molpcba")]
    cli(command, data if "train" in file else []).refused("format 2", "Upgrade")
    assert path.read_bytes() == before
