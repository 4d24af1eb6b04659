"""Which model a run starts from, which cached features it reads, and what a baseline is given."""

import json
from pathlib import Path

import pandas as pd
import pytest
import torch
from own_files import FROZEN, TINY, measurements, write_table
from own_models import save_model
from small import summary

from wilds_icon import api
from wilds_icon.estimators import ICONClassifier
from wilds_icon.models.model import read_description
from wilds_icon.models.timm_models import name_in_timm

BRIEF = "--algorithm ERM --n_epochs 1 --steps_per_epoch 2 --estimate False"
BASELINES = ["ERM", "FixMatch", "NoisyStudent"]


def columns_of(description):
    return [column["name"] for column in description["columns"]]


def test_a_run_named_mlp_is_not_the_default_model(cli, numbers):
    cli(numbers, BRIEF, "--log_dir mlp").ok()
    cli(numbers, BRIEF, "--log_dir mlp --overwrite").ok()
    for name in ("S.csv", "T.csv"):
        pd.read_csv(name).assign(e=lambda table: table.a - table.b).to_csv(name, index=False)
    for flags in ("", "--resume"):
        cli(numbers, BRIEF, flags).ok()
        assert "e" in columns_of(read_description(Path("run")))
    table = measurements().assign(e=lambda table: table.a - table.b)
    fitted = ICONClassifier(n_epochs=1).fit(table.drop(columns="label"), table.label)
    assert "e" in columns_of(fitted.model_.description)

    cli(numbers, BRIEF, "--log_dir next --model mlp").refused("./mlp", "leave out --model")
    assert "head of ./mlp is kept" in cli(numbers, BRIEF, "--log_dir next --model ./mlp").ok().err
    flags = {"algorithm": "ERM", "model": Path("mlp"), "dry_run": True}
    assert api.adapt("S.csv", "T.csv", "next", **flags)["model"] == "./mlp"


def test_a_run_may_be_named_after_its_timm_model(cli, folders):
    flags = folders, FROZEN, BRIEF
    for more in ("", "--resume", "--overwrite"):
        assert "is kept" not in cli(*flags, "--log_dir test_resnet", more).ok().err
    assert name_in_timm("test_resnet") == "test_resnet"  # as `train` asks
    cli(*flags).refused("./test_resnet", "timm/test_resnet")
    assert "is kept" not in cli(*flags, "--model timm/test_resnet").ok().err


def test_a_run_that_began_with_an_ambiguous_name_resumes_once_it_is_spelt_out(cli, folders):
    flags = folders, FROZEN, BRIEF
    cli(*flags).ok()
    cli(*flags, "--log_dir test_resnet").ok()
    assert "has finished" in cli(*flags, "--resume --model timm/test_resnet").ok().err
    cli(*flags, "--resume --model timm/test_vit").refused("--model was")


def test_a_folder_that_hides_a_name_on_the_hub_is_pointed_out(cli, tables, offline):
    cli(tables, "--model some/encoder --log_dir some/encoder").refused("hides", "--log_dir")


def cached():
    return len(list(Path("cache").iterdir()))


def test_two_poolings_of_one_backbone_share_no_features(cli, folders, joint_model):
    flags = folders, joint_model, BRIEF, "--freeze_backbone"
    cli(*flags, "--cache_dir cache --log_dir mean --algorithm ICON --recipe paper").ok()
    cli(*flags, "--cache_dir cache --algorithm ICON --use_names False").ok()
    cli(*flags, "--log_dir alone --algorithm ICON --use_names False").ok()
    assert Path("run/predictions.csv").read_text() == Path("alone/predictions.csv").read_text()


def test_the_cache_follows_a_models_settings_and_not_its_place_or_the_classes(cli, folders):
    flags = folders, BRIEF, "--image_size 32 --cache_dir cache --overwrite --keep_head False"
    flags += ("--freeze_backbone",)
    save_model(Path("first"), "vit")
    cli(*flags, "--model first").ok()
    save_model(Path("moved"), "vit", id2label=dict(enumerate("xyz")))
    Path("S/Bike").rename("S/Cycle")
    cli(*flags, "--model moved").ok()
    assert cached() == 2
    save_model(Path("other"), "vit", hidden_act="relu")  # with the same weights
    cli(*flags, "--model other").ok()
    assert cached() == 4


@pytest.mark.parametrize("source", ["S", "S.csv", "S.npy"])
@pytest.mark.parametrize("algorithm", BASELINES)
def test_a_baseline_differs_from_the_default_only_in_its_method(cli, algorithm, source):
    flags = "adapt --dry_run --target T --log_dir run --source", source
    icon, baseline = cli(*flags).json(), cli(*flags, "--algorithm", algorithm).json()
    differing = {key for key in icon if icon[key] != baseline[key] and not key.startswith("icon_")}
    # ERM's epoch owes nothing to the new data, and self-training teaches only a network.
    own = {"select"} if algorithm == "ERM" else {"stack"}
    assert differing - own - {"verdict"} == {"algorithm", "align", "ensemble", "calibrate"}
    assert not any(baseline[key] for key in ("align", "ensemble", "icon_neighbours_weight"))


def test_a_baseline_is_frozen_and_multilingual_where_the_default_is(
    cli, tables, text_model, monkeypatch
):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr("wilds_icon.modalities.texts.MULTILINGUAL", str(text_model))
    monkeypatch.setattr("wilds_icon.modalities.texts.Texts.default_model", "./nowhere")
    texts = ["Der Ofen ist gut", "Ein Buch"] * 2
    write_table("T.csv", [(text, "") for text in texts])
    cli(tables[0].removesuffix("--model"), BRIEF).ok()
    config = summary("run")["config"]
    assert (config["freeze_backbone"], config["model"]) == (True, str(text_model))
    unadapted = ICONClassifier(n_epochs=1).fit(texts, [0, 1] * 2)
    assert unadapted.model_.description["config"]["dim"] == 32


def test_a_baseline_has_an_image_text_models_own_features(cli, folders, joint_model):
    cli(folders, joint_model, BRIEF, "--freeze_backbone").ok()
    assert read_description(Path("run"))["pooling"] == "joint"


@pytest.mark.parametrize("algorithm", BASELINES)
def test_a_baseline_of_an_earlier_release_resumes_with_its_own_values(cli, algorithm):
    flags = "adapt --dry_run --source S --target T --log_dir run --resume --algorithm", algorithm
    began = cli(*flags, TINY, "--recipe paper").json()
    assert (began["n_epochs"], began["head_first_steps"]) == (10, 0)
    assert cli(*flags, TINY).json()["head_first_steps"] == 500
    Path("run").mkdir()
    Path("run/config.json").write_text(json.dumps({"format": 1, "config": began}))
    assert cli(*flags, TINY).json() == began
