"""Every release must open these files of format 1. Never write format_1.tar.xz again.

In it, `train` and `adapt` are finished runs of the commands below, and `*_stopped` are the same
runs within their second epoch. The rest is their data and backbone, and two exports of `adapt`.

The same holds for format_2.tar.xz: an export of a `train` run, and its predictions for that T.
And for those of formats 3 and 4: runs of `adapt` that have each newer key, with their data.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import REPO
from own_files import read_csv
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


@pytest.fixture(autouse=True)
def examples(tmp_path, monkeypatch):
    shutil.unpack_archive(REPO / "tests" / "format_1.tar.xz", tmp_path)
    monkeypatch.setattr("wilds_icon.outputs.report.figures.domain_map", lambda _: "")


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


@pytest.mark.parametrize("run", ["classes", "number", "labels", "deep", "own"])
def test_a_run_of_format_3_predicts_and_is_reported(cli, run):
    shutil.unpack_archive(REPO / "tests" / "format_3.tar.xz")
    cli("predict", run, summary(run)["config"]["target"], "--out again.csv").ok()
    stored = pd.read_csv(f"{run}/predictions.csv")
    pd.testing.assert_frame_equal(pd.read_csv("again.csv"), stored, atol=0.002)
    cli("report", run).ok()


@pytest.mark.parametrize("run", ["places", "large"])
def test_a_run_of_format_4_predicts_for_both_places_and_is_reported(cli, run):
    shutil.unpack_archive(REPO / "tests" / "format_4.tar.xz")
    cli("predict", run, f"{run}_both.csv --out again.csv").ok()
    stored = pd.read_csv(f"{run}_predicted.csv")
    pd.testing.assert_frame_equal(pd.read_csv("again.csv"), stored, atol=0.002, rtol=0)
    cli("report", run).ok()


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
