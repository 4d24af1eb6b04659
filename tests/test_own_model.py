"""`adapt` from the user's own classifier, and exports that its library opens."""

import copy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from own_files import CLASSES, FROZEN, measurements, read_csv
from small import summary
from torch import nn

from wilds_icon import api
from wilds_icon.errors import UserError

QUICK = "--freeze_backbone --n_epochs 1"


def fine_tuned(text_model, names):
    """A classifier of reviews whose outputs are in the order positive, negative."""
    torch.manual_seed(0)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        text_model, id2label=dict(enumerate(names))
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(text_model, pad_token="[PAD]")
    table, optimizer = pd.read_csv("S.csv"), torch.optim.Adam(model.parameters(), 0.01)
    batch = tokenizer(table.text.tolist(), padding=True, return_tensors="pt")
    for _ in range(40):
        optimizer.zero_grad()
        labels = torch.tensor((table.label == "negative").to_numpy()).long()
        model(batch.input_ids, batch.attention_mask, labels=labels).loss.backward()
        optimizer.step()
    model.save_pretrained("mine")
    tokenizer.save_pretrained("mine")


def assert_pipeline_agrees(pipeline, inputs, run, tolerance=2e-4):
    rows = read_csv(f"{run}/predictions.csv")
    for found, row in zip(pipeline(inputs, top_k=1), rows, strict=True):
        assert found[0]["label"].lower() == row["prediction"].lower()
        assert found[0]["score"] == pytest.approx(float(row["confidence"]), abs=tolerance)


def test_a_fine_tuned_classifier_is_the_baseline_and_comes_back_in_its_own_form(cli, tables):
    fine_tuned(tables[1], ["POSITIVE", "NEGATIVE"])
    printed = cli(tables, QUICK, "--model mine").ok()
    assert "Your model as it came" in printed.out
    assert "fitted anew" not in printed.err
    assert summary("run")["verdict"]["baseline"] == "own"
    texts = pd.read_csv("T.csv").text.tolist()
    theirs = transformers.pipeline("text-classification", "mine")
    assert_pipeline_agrees(theirs, texts, "run/source_only")
    cli("export run --out adapted").ok()
    ours = transformers.pipeline("text-classification", "adapted")
    assert type(ours.model) is type(theirs.model)
    assert_pipeline_agrees(ours, texts, "run")
    cli("export run --out adapted").refused("not empty")


def test_a_head_with_other_names_is_kept_only_once_they_are_given(cli, tables):
    fine_tuned(tables[1], ["LABEL_0", "LABEL_1"])
    assert "--model_classes" in cli(tables, QUICK, "--model mine").ok().err
    assert summary("run")["verdict"]["baseline"] == "ERM"
    cli(tables, QUICK, "--model mine --model_classes positive negative --overwrite").ok()
    assert summary("run")["verdict"]["baseline"] == "own"
    assert summary("run/source_only")["metrics"]["target"]["acc_avg"] > 0.9


@pytest.mark.parametrize("flags", ["", "--bottleneck_dim 0"])
def test_an_exported_folder_gives_our_predictions(cli, aligned_folders, flags, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(Path.cwd()))
    cli(aligned_folders, FROZEN, flags).ok()
    line = cli("export run --out folder").ok().out.splitlines()[-1]
    assert ("trust_remote_code" in line) == (not flags)
    paths = [f"T/{row['id']}" for row in read_csv("run/predictions.csv")]
    assert_pipeline_agrees(eval(line, {"pipeline": transformers.pipeline}), paths, "run")


def test_an_earlier_run_goes_on_to_a_third_place_and_may_gain_a_class(cli, numbers):
    cli(numbers, "--n_epochs 2").ok()
    measurements(drift=-4, seed=2).iloc[:, ::-1].to_csv("third.csv", index=False)
    cli("predict run third.csv --out before.csv").ok()
    flags = "adapt --source S.csv --target third.csv --model run --n_epochs 2 --log_dir"
    cli(flags, "next").ok()
    assert read_csv("next/source_only/predictions.csv") == read_csv("before.csv")
    found = summary("next")
    assert found["source_only"]["metrics"]["target"]["acc_avg"] < 0.8
    assert found["metrics"]["target"]["acc_avg"] > 0.95

    table = measurements()
    table.assign(
        label=table.label.mask((table.label == "oak") & (table.site == "north"), "fir")
    ).to_csv("S.csv")
    cli(flags, "more --n_epochs 6").ok()
    assert summary("more")["class_accuracy"]["source_val"]["fir"] == 1


def test_any_module_is_adapted_as_a_copy(cli, numbers):
    old, new = (pd.read_csv(name).drop(columns="site") for name in ("S.csv", "T.csv"))
    module = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 3))
    weights = torch.eye(4), torch.zeros(4), torch.eye(3, 4), torch.zeros(3)
    module.load_state_dict(dict(zip(module.state_dict(), weights, strict=True)))
    before = copy.deepcopy(module.state_dict())
    found = api.adapt(old, new, "run", model=module, n_epochs=2)
    torch.testing.assert_close(module.state_dict(), before)
    as_it_came = module(torch.tensor(new.iloc[:, :4].to_numpy()).float()).argmax(1)
    accuracy = (as_it_came.numpy() == np.arange(150) % 3).mean()
    assert found["source_only"]["metrics"]["target"]["acc_avg"] == pytest.approx(accuracy)
    assert accuracy < 0.7 < 0.95 < found["metrics"]["target"]["acc_avg"]
    cli("predict run T.csv --out again.csv").refused("model=")
    again = [row.prediction for row in api.predict("run", new, model=module)]
    assert again == pd.read_csv("run/predictions.csv").prediction.tolist()
    with pytest.raises(UserError, match="does not fit this module"):
        api.predict("run", new, model=nn.Linear(4, 3))


@pytest.mark.parametrize("seed", [0, *(pytest.param(x, marks=pytest.mark.slow) for x in (1, 2, 3))])
def test_an_untrained_module_is_taught_from_the_start(cli, seed, caplog):
    old, new = (measurements(drift=x).drop(columns="site") for x in (0, 5))
    torch.manual_seed(seed)
    with caplog.at_level("INFO", "wilds_icon"):
        found = api.adapt(old, new, "run", model=nn.Linear(4, 3))
    assert "fitted anew" in caplog.text
    assert found["source_only"]["metrics"]["target"]["acc_avg"] < 0.7
    assert found["metrics"]["target"]["acc_avg"] > 0.97


def test_an_untrained_module_learns_a_number(cli):
    old, new = (measurements(seed=x).iloc[:, :4].to_numpy() for x in (0, 1))
    torch.manual_seed(0)
    domains = ((x, x @ [5, -3, 0, 1]) for x in (old, new))
    found = api.adapt(*domains, "run", model=nn.Linear(4, 1), task="regression")
    assert found["metrics"]["target"]["r2"] > 0.9


def test_a_module_without_a_head_is_a_backbone_for_images(cli, folders):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Conv2d(3, 16, 5), nn.ReLU(), nn.AdaptiveAvgPool2d(1))
    found = api.adapt("S", "T", "run", model=module, image_size=32, n_epochs=1, steps_per_epoch=5)
    assert (found["classes"], found["verdict"]["baseline"]) == (list(CLASSES), "ERM")
    again = [row.prediction for row in api.predict("run", "T", model=module)]
    assert again == [row["prediction"] for row in read_csv("run/predictions.csv")]
