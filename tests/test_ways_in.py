"""`adapt` on tables of features, lists of images, other tasks, several sources and objects."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from own_files import CLASSES, FROZEN, measurements, read_csv, reviews, write_domain, write_table
from PIL import Image
from safetensors.torch import load_file
from small import summary

from wilds_icon import api
from wilds_icon.adapting.settings import resolve_adapt
from wilds_icon.adapting.starting_model import starting_model
from wilds_icon.adapting.training_data import training_data
from wilds_icon.data.sampling import hold_out
from wilds_icon.errors import UserError
from wilds_icon.modalities import MODALITIES
from wilds_icon.pipeline import datasets_from, read_data

QUICK = "--n_epochs 1 --verdict False"
IMAGES = {"model": "test_resnet", "pretrained": False, "image_size": 32, "freeze_backbone": True}
IMAGES |= {"n_epochs": 2, "steps_per_epoch": 10, "verdict": False}


def score(run="run", metric="acc_avg"):
    return summary(run)["metrics"]["target"][metric]


def test_a_table_adapts_with_no_flag_and_serves_both_places(cli, numbers):
    cli(numbers).ok()
    found = summary("run")
    assert found["source_only"]["metrics"]["target"]["acc_avg"] < 0.7 < 0.97 < score()
    assert found["saved_model"]["source_val"] == found["metrics"]["source_val"]
    for domain, low, high in (("auto", 0.97, 1), ("target", 0, 0.8), ("source", 0.97, 1)):
        cli("predict run S.csv --overwrite --out old.csv --domain", domain).ok()
        assert low <= (pd.read_csv("old.csv").prediction == measurements().label).mean() <= high
    cli("export run --out old.safetensors --domain source").ok()
    cli("predict old.safetensors S.csv --out again.csv").ok()
    assert read_csv("again.csv") == read_csv("old.csv")


def test_probabilities_and_features_are_in_the_inputs_order(cli, numbers):
    cli(numbers, QUICK, "--stack False").ok()
    cli("predict run T.csv --out p.csv --probabilities --features f.npy --domain target").ok()
    table, features = pd.read_csv("p.csv"), np.load("f.npy")
    assert list(table) == ["id", "prediction", "confidence", "p_ash", "p_elm", "p_oak"]
    assert table.iloc[:, 3:].idxmax(axis=1).tolist() == ("p_" + table.prediction).tolist()
    weights = load_file("run/model.safetensors")
    logits = torch.from_numpy(features) @ weights["classifier.weight"].T
    expected = (logits + weights["classifier.bias"]).softmax(1)
    np.testing.assert_allclose(table.iloc[:, 3:], expected, atol=1e-5)
    found = api.outputs("run", "T.csv", domain="target")
    np.testing.assert_allclose(found.scores, expected, atol=1e-5)


def test_a_table_as_people_save_it_gives_the_same_predictions(cli, numbers):
    old, new = measurements(), measurements(drift=5, seed=1)
    old.loc[::7, "a"], new.loc[::5, "b"], new.loc[::9, "site"] = np.nan, np.nan, "east"
    old.to_csv("S.csv", index=False)
    new.to_csv("T.csv", index=False)
    cli(numbers, QUICK).ok()
    assert score() > 0.9
    old.to_csv("S2.csv", sep=";", decimal=",", na_rep="?")
    new.iloc[:, ::-1].drop(columns="label").to_excel("T2.xlsx", index=False, na_rep="NA")
    assert "east" in cli("adapt --source S2.csv --target T2.xlsx --log_dir other", QUICK).ok().err
    assert read_csv("other/predictions.csv") == read_csv("run/predictions.csv")


def test_arrays_are_the_same_in_any_file_and_in_memory(cli, numbers):
    old, new = (pd.read_csv(name) for name in ("S.csv", "T.csv"))
    x, y, x_new = old.iloc[:, :4].to_numpy(), old.label.to_numpy(str), new.iloc[:, :4].to_numpy()
    np.savez("S.npz", X=x, y=y)
    for name, array in (("X", x), ("y", y), ("T", x_new)):
        np.save(name, array)
    cli("adapt --source S.npz --target T.npy --log_dir run", QUICK).ok()
    cli("adapt --source X.npy --source_labels y.npy --target T.npy --log_dir apart", QUICK).ok()
    labels = torch.arange(150) % 3
    rows = torch.utils.data.TensorDataset(torch.from_numpy(x), labels)
    rows.classes = ["ash", "elm", "oak"]
    for name, source in {"pair": (x, y), "torch": rows}.items():
        api.adapt(source, torch.from_numpy(x_new), name, n_epochs=1, verdict=False)
    for run in ("apart", "pair", "torch"):
        assert read_csv(f"{run}/predictions.csv") == read_csv("run/predictions.csv")


def list_images(folder):
    rows = [(path.as_posix(), path.parent.name) for path in sorted(Path(folder).glob("*/*"))]
    table = pd.DataFrame([(f"../{path}", name) for path, name in rows], columns=["file", "label"])
    Path("lists").mkdir(exist_ok=True)
    table = table.assign(scan=[f"{n:03}" for n in range(len(rows))], patient=table.index // 2)
    table.to_csv(f"lists/{folder}.csv", index=False)
    return table


def test_a_list_of_images_trains_as_its_folder_does_and_keeps_its_ids(cli, folders):
    cli(folders, FROZEN).ok()
    _, new = list_images("S"), list_images("T")
    flags = "adapt --source lists/S.csv --target lists/T.csv --image_column file --id_column scan"
    cli(flags, FROZEN, "--log_dir listed").ok()
    listed, plain = read_csv("listed/predictions.csv"), read_csv("run/predictions.csv")
    assert [row.pop("id") for row in listed] == new.scan.tolist()
    assert listed == [{k: x for k, x in row.items() if k != "id"} for row in plain]
    cli("predict listed lists/T.csv --out again.csv").ok()
    assert read_csv("again.csv") == read_csv("listed/predictions.csv")
    new[["file"]].to_csv("lists/bare.csv", index=False)
    for data in ("T", "lists/bare.csv"):
        assert [x.prediction for x in api.predict("listed", data)] == [
            x["prediction"] for x in plain
        ]


def test_no_patient_is_on_both_sides_of_the_held_out_split(cli, numbers):
    table = measurements().assign(patient=np.arange(150) // 5, d=np.arange(150) // 5)
    table.to_csv("S.csv", index=False)
    config = resolve_adapt({"group_column": "patient", "log_dir": "run"}, MODALITIES["table"])
    labelled, new, _ = datasets_from(config, read_data(config, ["S.csv"], "T.csv"))
    data = training_data(config, starting_model(config, labelled).model, labelled, new, None)
    features, held_out = data.source.inputs.features[0], data.held_out
    assert features.shape[1] == 6  # four numbers and two sites
    assert len(held_out) == 15
    assert set(features[held_out, 3].tolist()).isdisjoint(features[data.training_rows, 3].tolist())


@given(st.lists(st.integers(1, 60), min_size=2, max_size=6), st.integers(0, 99), st.booleans())
def test_each_class_keeps_a_sample_and_gives_its_share(counts, seed, grouped):
    classes = np.random.default_rng(seed).permutation(np.repeat(range(len(counts)), counts))
    groups = np.arange(len(classes)) // 3 if grouped else None
    rows = hold_out(classes, 0.2, seed, stratify=True, groups=groups)
    held = np.bincount(classes[rows], minlength=len(counts))
    assert (held < counts).all()
    if grouped:
        assert set(groups[rows]).isdisjoint(np.delete(groups, rows))
    else:
        assert np.abs(held - 0.2 * np.array(counts)).max() <= 2


@pytest.mark.usefixtures("no_pictures")
@pytest.mark.parametrize(
    "flags",
    ["", pytest.param("--recipe paper", marks=pytest.mark.slow), "--algorithm NoisyStudent"],
)
def test_a_regression_predicts_the_number(cli, numbers, flags):
    for name, seed in (("S.csv", 0), ("T.csv", 1)):
        table = measurements(seed=seed)
        table.assign(label=(-500 * table.a).round(1)).to_csv(name, index=False)
    cli(numbers).refused("--task regression")
    assert "R squared" in cli(numbers, "--task regression --n_epochs 3", flags).ok().out
    truth, found = pd.read_csv("T.csv").label, pd.read_csv("run/predictions.csv")
    error = np.sqrt(((found.prediction - truth) ** 2).mean())
    assert score(metric="rmse") == pytest.approx(error, rel=1e-4)
    assert error < 0.35 * truth.std()
    assert found.confidence.isna().all()
    again = [row.prediction for row in api.predict("run", "T.csv")]
    np.testing.assert_allclose(again, found.prediction, rtol=1e-5)
    cli("report run").ok()
    assert "up to -" in Path("run/report.html").read_text(encoding="utf-8")


@pytest.mark.usefixtures("no_pictures")
def test_several_labels_a_sample_are_the_same_in_a_list_or_in_columns(cli, numbers):
    for name, seed in (("S", 0), ("T", 1)):
        table = measurements(seed=seed).drop(columns="label")
        marks = pd.DataFrame({"big a": table.a > 11.5, "north": table.site == "north"})
        lists = [list(marks.columns[row]) for row in marks.to_numpy()]
        table.assign(label=["|".join(row) for row in lists]).to_csv(f"{name}.csv", index=False)
        table.assign(label=lists).to_parquet(f"{name}.parquet")
        table.join(marks.astype(int)).to_csv(f"{name}.tsv", sep="\t", index=False)
    flags = "--task multilabel --n_epochs 2", "--verdict False"
    cli(numbers, *flags).ok()
    cli("adapt --source S.parquet --target T.parquet --log_dir lists", *flags).ok()
    columns = {"task": "multilabel", "label_columns": ["big a", "north"]}
    api.adapt("S.tsv", "T.tsv", "columns", n_epochs=2, verdict=False, **columns)
    rows = read_csv("run/predictions.csv")
    assert rows == read_csv("lists/predictions.csv") == read_csv("columns/predictions.csv")
    assert (
        np.mean([x["prediction"] == ";".join(y) for x, y in zip(rows, lists, strict=True)]) > 0.95
    )
    assert score(metric="F1-macro_all") == score("columns", "F1-macro_all") > 0.95
    assert api.predict("columns", "T.tsv")[0].prediction == lists[0]
    cli("report run").ok()


def test_a_fine_tuned_backbone_learns_a_number(cli, tables):
    for name, topic in (("S.csv", "book"), ("T.csv", "oven")):
        write_table(name, [(text, 10 + 20 * (x == "positive")) for text, x in reviews(topic)])
    cli(tables, "--task regression --recipe modern --n_epochs 1 --head_first_steps 100").ok()
    assert score(metric="rmse") < 5


def test_folders_may_be_named_by_numbers(cli, folders):
    for domain in ("S", "T"):
        for name, number in zip(CLASSES, (10, 20, 30), strict=True):
            Path(domain, name).rename(Path(domain, str(number)))
    cli(folders, FROZEN, "--task regression").ok()
    errors = pd.read_csv("run/predictions.csv").prediction - np.repeat([10, 20, 30], 8)
    assert score(metric="mae") == pytest.approx(errors.abs().mean(), rel=1e-4)


def test_every_source_is_learnt(cli, numbers):
    cli(numbers, QUICK).ok()
    table = measurements()
    table[table.label != "oak"].to_csv("first.csv", index=False)
    table[table.label == "oak"].iloc[:, ::-1].to_parquet("second.parquet")
    flags = "adapt --source first.csv --source second.parquet --target T.csv --log_dir both"
    cli(flags, QUICK).ok()
    assert read_csv("both/predictions.csv") == read_csv("run/predictions.csv")
    assert summary("both")["config"]["source"] == ["first.csv", "second.parquet"]
    table.drop(columns="a").to_parquet("second.parquet")
    cli(flags, "--overwrite").refused("Only one of", "columns a")


def test_sites_above_the_classes_are_never_learnt_as_classes(cli, folders):
    for number in (1, 2):
        write_domain(f"sites/site{number}", number)
    flags = "adapt --target T --log_dir run", FROZEN
    cli(*flags, "--source sites").refused("--class_level 2")
    cli(*flags, "--source sites --class_level 2").ok()
    assert summary("run")["classes"] == list(CLASSES)
    api.adapt([Path("sites/site1"), "sites/site2"], "T", "listed", **IMAGES)
    assert summary("listed")["classes"] == list(CLASSES)


def test_data_sets_of_images_are_read_with_their_class_names(cli, folders):
    import datasets
    from torchvision.datasets import ImageFolder

    images = [Image.open(path).convert("RGB") for path in sorted(Path("S").glob("*/*"))]
    features = datasets.Features(
        image=datasets.Image(), label=datasets.ClassLabel(names=[*CLASSES])
    )
    hub = datasets.Dataset.from_dict({"image": images, "label": np.arange(24) // 8}, features)
    for name, source in {"hub": hub, "folder": ImageFolder("S")}.items():
        found = api.adapt(source, ImageFolder("T"), name, **IMAGES)
        assert found["classes"] == list(CLASSES)
        assert found["n_scored"] == 24
    api.adapt("S", "T", "run", **IMAGES)
    listed, plain = (pd.read_csv(f"{run}/predictions.csv") for run in ("folder", "run"))
    pd.testing.assert_frame_equal(listed.assign(id=listed.id.str.removeprefix("T/")), plain)


def test_texts_are_the_same_in_a_data_set_a_frame_or_a_list(cli, tables, text_model):
    import datasets

    flags = {"model": text_model, "freeze_backbone": True, "n_epochs": 1, "verdict": False}
    api.adapt("S.csv", "T.csv", "run", **flags)
    frame, new = pd.read_csv("S.csv"), [text for text, _ in reviews("oven")]
    hub = datasets.Dataset.from_pandas(frame).class_encode_column("label")
    for name, source in {"hub": hub, "frame": frame, "pair": (frame.text, frame.label)}.items():
        api.adapt(source, new, name, **flags)
        assert read_csv(f"{name}/predictions.csv") == read_csv("run/predictions.csv")
    with pytest.raises(UserError, match=r"as a pair, \(X, y\)"):
        api.adapt(new, new, "other", **flags)
    with pytest.raises(UserError, match="40 samples in the labelled data, and 3 labels"):
        api.adapt((new, [0, 1, 0]), new, "other", **flags)
