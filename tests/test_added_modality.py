"""A kind of input and a term that are defined here, and not in the package, work everywhere."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import REPO
from own_files import FROZEN, read_csv
from small import summary

from wilds_icon import ICONClassifier, api
from wilds_icon.errors import UserError
from wilds_icon.method.terms import ADDED_TERMS, register_term
from wilds_icon.modalities import MODALITIES


def jittered(points, view):
    batch = torch.stack(list(points))
    return batch + {"plain": 0, "weak": 0.05, "strong": 0.3}[view] * torch.randn_like(batch)


class PointList(list):
    """Points in memory, each a list of four numbers."""


class Points(api.Modality):
    """A .points file has a line for each point: its class, and then its four coordinates."""

    name, form, default_model = "points", "a file of points", "perceptron"

    def recognises(self, path):
        return path.suffix == ".points"

    def read(self, path, text_column, label_column, *, labelled):
        lines = map(str.split, path.read_text().splitlines())
        return [api.Sample(n, [*map(float, xs)], (name,)) for n, (name, *xs) in enumerate(lines)]

    def recognises_object(self, data):
        return isinstance(data, PointList)

    def fingerprint(self, content):
        return 0, np.array(content).tobytes()

    def load_backbone(self, config):
        return self.rebuild_backbone({}), {}

    def rebuild_backbone(self, description):
        return torch.nn.Sequential(torch.nn.Linear(4, 16), torch.nn.Tanh())

    def inputs(self, contents, description, *, random_crop=False):
        return api.RawInputs(contents, torch.tensor, jittered)

    def preview(self, content):
        return {"text": f"a point at x = {content[0]:.1f}"}


@pytest.fixture(autouse=True)
def points(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    api.register_modality(Points())
    register_term(
        "spread", lambda source, target: (source.features.std() - target.features.std()) ** 2
    )
    for name, shift in (("S", 0), ("T", 0.5)):
        labels = np.arange(90) % 3
        xs = (
            2 * np.eye(4)[labels]
            + shift
            + np.random.default_rng(int(2 * shift)).normal(0, 0.3, (90, 4))
        )
        pd.DataFrame(xs, labels).to_csv(tmp_path / f"{name}.points", sep=" ", header=False)
    yield "adapt --source S.points --target T.points --log_dir run"
    MODALITIES.pop("points", None)
    ADDED_TERMS.clear()


@pytest.mark.parametrize("frozen", [False, True])
def test_a_toy_modality_trains_with_a_toy_term(cli, frozen):
    found = api.adapt(
        "S.points", "T.points", "run", icon_spread_weight=1, n_epochs=3, freeze_backbone=frozen
    )
    assert found["metrics"]["target"]["acc_avg"] > 0.95
    assert found["config"]["model"] == "perceptron"
    assert pd.read_csv("run/terms.csv")["spread"].gt(0).all()
    cli("export run --out model.onnx").refused("a file of points", "ONNX")
    del MODALITIES["points"]
    with pytest.raises(UserError, match="register_modality"):
        api.predict("run", "T.points")


def in_memory(name):
    table = pd.read_csv(name, sep=" ", header=None, index_col=0, float_precision="round_trip")
    return PointList(table.to_numpy().tolist()), table.index.to_numpy()


@pytest.mark.usefixtures("no_pictures")
def test_it_is_the_same_in_memory_and_is_predicted_exported_and_reported(cli):
    (old, labels), (new, _) = in_memory("S.points"), in_memory("T.points")
    settings = {"n_epochs": 1, "verdict": False}
    api.adapt("S.points", "T.points", "files", **settings)
    api.adapt((old, labels), new, "run", **settings)
    rows = read_csv("run/predictions.csv")
    assert rows == read_csv("files/predictions.csv")

    cli("export run --out model.safetensors").ok()
    for data in (new, "T.points"):
        found = api.predict("model.safetensors", data)
        assert [row.prediction for row in found] == [row["prediction"] for row in rows]
    cli("report run").ok()
    assert "a point at x = " in Path("run/report.html").read_text(encoding="utf-8")


def test_the_estimator_takes_it_from_memory():
    (old, labels), (new, truth) = in_memory("S.points"), in_memory("T.points")
    model = ICONClassifier(n_epochs=1).fit(old, labels, X_target=new)
    assert model.model_.description["input"] == "points"
    assert model.score(new, truth) > 0.95

    both, domains = PointList(new + old), np.repeat([-1, 1], 90)
    joined = ICONClassifier(n_epochs=1).fit(both, np.r_[truth, labels], sample_domain=domains)
    expected = np.r_[model.predict_proba(new, -1), model.predict_proba(old, 1)]
    np.testing.assert_array_equal(joined.predict_proba(both, domains), expected)


def test_the_example_in_the_docs_adapts(cli):
    page = (REPO / "docs" / "python.md").read_text(encoding="utf-8")
    exec(page.split("## A kind of input")[1].split("```python")[1].split("```")[0], {})
    assert summary("run")["metrics"]["target"]["acc_avg"] > 0.95


@pytest.mark.usefixtures("no_pictures")
@pytest.mark.parametrize("name", [*MODALITIES, "points"])
def test_every_modality_goes_from_its_files_to_a_report(cli, request, name):
    """A new modality needs a fixture here, which writes its S and T and returns their flags."""
    flags = request.getfixturevalue(
        {"image": "folders", "text": "tables", "table": "numbers", "points": "points"}[name]
    )
    cli(flags, FROZEN if name == "image" else "--n_epochs 1 --steps_per_epoch 10").ok()
    cli("export run --out model.safetensors").ok()
    cli("predict model.safetensors --out again.csv", summary("run")["config"]["target"]).ok()
    assert read_csv("again.csv") == read_csv("run/predictions.csv")
    cli("report run").ok()
    assert Path("run/report.html").read_text(encoding="utf-8").count("% sure") == 24
