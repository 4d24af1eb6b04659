"""`suggest`, and learning from `--target_labels`."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from own_files import FROZEN, TUNED, measurements, read_csv, write_table
from small import assert_same_weights, interrupt, summary

from wilds_icon import api
from wilds_icon.judging.worth_labelling import worth_labelling


@pytest.fixture
def new_kind(numbers, tmp_path):
    """A third of T is a kind of oak that looks like ash, but for a column that never mattered."""
    table = measurements(seed=1)
    odd = table.label == "ash"
    table = table.assign(d=table.d + 2.5 * odd, label=table.label.mask(odd, "oak"))
    table.assign(id=[f"={n}" for n in range(150)]).to_csv(tmp_path / "T.csv", index=False)
    return numbers


def fill(path, truth):
    table = pd.read_csv(path, dtype=str)
    table["label"] = [truth[name.lstrip("'")] for name in table.id]
    table.to_csv(path, index=False)


def test_suggested_labels_are_learnt_and_never_scored(cli, new_kind):
    cli(new_kind, "--n_epochs 2").ok()
    cli("suggest run --n 9 --out few.csv").ok()
    rows, truth = read_csv("few.csv"), pd.read_csv("T.csv").set_index("id").label
    assert [list(row.items())[1:] for row in rows] == [[("label", "")]] * 9
    cli(new_kind, "--log_dir taught --target_labels few.csv").refused("no label filled in")
    fill("few.csv", truth)
    cli(new_kind, "--log_dir taught --target_labels few.csv").ok()

    found, predictions = summary("taught"), pd.read_csv("taught/predictions.csv")
    assert sorted(found["target_labels"]) == sorted(row["id"][1:] for row in rows)
    scored = ~truth.index.isin(found["target_labels"])
    right = (predictions.prediction.to_numpy() == truth.to_numpy())[scored]
    assert found["metrics"]["target"]["acc_avg"] == pytest.approx(right.mean())
    assert summary("run")["metrics"]["target"]["acc_avg"] < 0.7 < 0.8 < right.mean()
    assert "target_labels" in pd.read_csv("taught/source_only/terms.csv")
    assert set(api.suggest("taught", 141)) == set(truth.index[scored])


def test_only_the_given_labels_reach_the_model(cli, new_kind):
    write_table("few.csv", [("=0", "oak"), ("=1", "ELM"), ("=2", "")], ("id", "label"))
    cli(new_kind, "--n_epochs 2 --steps_per_epoch 5 --target_labels few.csv").ok()
    api.adapt(
        "S.csv",
        pd.read_csv("T.csv").assign(label="ash"),
        "other",
        target_labels={"=0": "oak", "=1": "elm"},
        n_epochs=2,
        steps_per_epoch=5,
    )
    assert_same_weights("run", "other")


@pytest.mark.parametrize(
    "flags",
    [
        FROZEN,
        pytest.param(
            f"{TUNED} --steps_per_epoch 4 --algorithm FixMatch --verdict False",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_run_on_images_with_labels_resumes_to_the_same_end(cli, aligned_folders, flags):
    write_table("few.csv", [("Bike\\31000.png", "Bike")], ("id", "label"))
    flags = aligned_folders, flags, "--target_labels few.csv --select last"
    cli(*flags, "--log_dir whole").ok()
    interrupt(cli, *flags)
    write_table("few.csv", [("Bike/31001.png", "Bike")], ("id", "label"))
    cli(*flags, "--resume").refused("has changed")
    write_table("few.csv", [("Bike/31000.png", "Bike")], ("id", "label"))
    cli(*flags, "--resume").ok()
    assert_same_weights("run", "whole")


@pytest.mark.parametrize(
    ("rows", "words"),
    [
        ([("=999", "oak")], ["not in the new data: =999"]),
        ([("=1", "fir")], ["lacks: fir", "ash, elm, oak"]),
        ([("=1", "oak"), ("=1", "elm")], ["different labels: =1"]),
    ],
)
def test_a_wrong_row_is_named(cli, new_kind, rows, words):
    write_table("few.csv", rows, ("id", "label"))
    cli(new_kind, "--target_labels few.csv").refused(*words)
    assert not Path("run").exists()


def test_texts_stand_beside_their_ids_and_the_data_may_move(cli, tables, monkeypatch):
    cli(tables, "--freeze_backbone --n_epochs 1 --verdict False").ok()
    texts = pd.read_csv("T.csv").text
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    cli("suggest ../run --n 5 --out few.csv").ok()
    assert [row["text"] for row in read_csv("few.csv")] == texts[pd.read_csv("few.csv").id].tolist()
    shutil.move("../T.csv", "moved.csv")
    cli("suggest ../run --n 5 --out again.csv").refused("--target")
    cli("suggest ../run --n 5 --out again.csv --target moved.csv").ok()
    assert read_csv("again.csv") == read_csv("few.csv")


@pytest.mark.parametrize("seed", range(3))
def test_each_cluster_gets_a_sample_however_small_it_is(seed):
    rng, clusters = np.random.default_rng(seed), np.repeat(range(4), [200, 100, 10, 10])
    features = np.eye(4)[clusters] + rng.normal(0, 0.02, (320, 4))
    rows = worth_labelling(features, np.full((320, 2), 0.5), "classification", 4, clusters < 0)
    assert sorted(clusters[rows]) == [0, 1, 2, 3]


def test_suggest_writes_each_label_column_and_reads_it_back(cli, numbers):
    table = measurements()
    table.assign(p=(table.a > 11.5) * 1, q=(table.b > 11.5) * 1).to_csv("S.csv", index=False)
    flags = numbers, "--n_epochs 1 --verdict False --task multilabel --label_columns p q"
    cli(*flags).ok()
    cli("suggest run --n 2 --out few.csv").ok()
    few = pd.read_csv("few.csv")
    assert list(few) == ["id", "p", "q"]
    few.assign(p=1, q=0).to_csv("few.csv", index=False)
    cli(*flags, "--target_labels few.csv --log_dir taught").ok()
    given = {few.id[0]: ["p"], few.id[1]: "p", 149: np.nan}
    same = {"task": "multilabel", "label_columns": ["p", "q"], "n_epochs": 1, "verdict": False}
    api.adapt("S.csv", "T.csv", "other", target_labels=pd.Series(given), **same)
    assert_same_weights("taught", "other")


def test_texts_go_by_their_ids_and_an_older_run_keeps_its_row_numbers(cli, tables):
    pd.read_csv("T.csv").assign(id=range(1, 41)).to_csv("T.csv", index=False)
    write_table("few.csv", [(1, "positive")], ("id", "label"))
    flags = tables, "--freeze_backbone --n_epochs 1 --steps_per_epoch 2 --verdict False"
    cli(*flags, "--target_labels few.csv").ok()
    assert read_csv("run/predictions.csv")[0]["id"] == "1"
    assert summary("run")["target_labels"] == ["1"]

    cli(*flags, "--target_labels few.csv --find_ids False --overwrite").ok()
    settings = json.loads(Path("run/config.json").read_text())
    del settings["config"]["find_ids"], settings["given"]
    Path("run/config.json").write_text(json.dumps(settings))
    Path("run/summary.json").unlink()
    cli(*flags, "--target_labels few.csv --resume").ok()
    assert read_csv("run/predictions.csv")[0]["id"] == "0"
    assert summary("run")["target_labels"] == [1]
    assert set(api.suggest("run", 40)) == set(range(40)) - {1}
