"""What is made from a run: `predict`, `export` and `report`."""

import json
import re
import shutil
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import pytest
import timm
import torch
from conftest import REPO
from own_files import FROZEN, TUNED, read_csv, reviews, write_table
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from small import DIGITS

from wilds_icon.outputs.report import figures

# With no shift, and time to learn, every class is among the predictions.
EVERY_CLASS = f"{FROZEN} --target S --steps_per_epoch 80 --select last"


def example(title):
    page = (REPO / "docs" / "predict.md").read_text(encoding="utf-8")
    return page.split(f"### {title}")[1].split("```python")[1].split("```")[0]


def without_this_package(code):
    """Runs code in another process, where importing wilds_icon fails, and returns its lines."""
    script = f"import sys\nsys.modules['wilds_icon'] = None\n{code}"
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


@pytest.mark.parametrize(
    "flags", [FROZEN, f"{TUNED} --n_epochs 1 --verdict False --precision bf16"]
)
def test_predict_repeats_the_run_from_its_folder_or_its_export_alone(cli, folders, flags):
    cli(folders, flags).ok()
    shutil.rmtree("S")
    Path("run").rename("moved")
    cli("predict moved T --out new/again.csv").ok()
    assert Path("new/again.csv").read_bytes() == Path("moved/predictions.csv").read_bytes()
    cli("export moved --out model.safetensors").ok()
    assert {key.split(".")[0] for key in load_file("model.safetensors")} == {
        "backbone",
        "bottleneck",
        "classifier",
    }
    first = read_csv("moved/predictions.csv")[0]
    shutil.rmtree("moved")
    cli("predict model.safetensors --out one.csv", Path("T", first["id"])).ok()
    assert read_csv("one.csv")[0]["prediction"] == first["prediction"]


def test_a_timm_folder_with_arguments_of_its_own_is_built_again(cli, folders):
    model = timm.create_model("test_vit", depth=1, img_size=32)
    arguments = {"depth": 1, "img_size": 32}
    timm.models._hub.save_for_hf(model, "mine", model_args=arguments, safe_serialization=True)
    cli(folders, FROZEN, "--model mine --pretrained True").ok()
    cli("predict run T --out again.csv").ok()
    assert read_csv("again.csv") == read_csv("run/predictions.csv")


def test_predict_needs_neither_the_text_models_folder_nor_the_columns_name_again(
    cli, tables, text_model
):
    for name, topic in (("S.csv", "book"), ("T.csv", "oven")):
        write_table(name, reviews(topic), ("review", "stars"))
    shutil.copytree(text_model, "model")
    cli(
        tables,
        "--model model --n_epochs 1 --verdict False --text_column review --label_column stars",
    ).ok()
    shutil.rmtree("model")
    cli("predict run T.csv --out again.csv").ok()
    assert read_csv("again.csv") == read_csv("run/predictions.csv")
    write_table("odd.csv", [("", "x"), ("so " * 2000, "x")], ("review", "other"))
    cli("predict run odd.csv --out odd_out.csv").ok()
    assert [row["id"] for row in read_csv("odd_out.csv")] == ["0", "1"]


def test_no_model_file_names_the_folder_of_its_backbone(cli, tables, text_model):
    def names_folder(path):
        return text_model.name.encode() in Path(path).read_bytes()

    cli(tables, "--n_epochs 1 --recipe paper --verdict False").ok()
    assert not names_folder("run/model.safetensors")

    with safe_open("run/model.safetensors", "pt") as file:
        metadata = file.metadata()
    for origin in (str(text_model), "someone/on-the-hub"):  # as earlier releases recorded them
        config = json.dumps(json.loads(metadata["config"]) | {"_name_or_path": origin})
        weights = {key: x.clone() for key, x in load_file("run/model.safetensors").items()}
        save_file(weights, "run/model.safetensors", metadata | {"config": config})
        cli("export run --out export.safetensors --overwrite").ok()
        assert not names_folder("export.safetensors")
    assert b"someone/on-the-hub" in Path("export.safetensors").read_bytes()


@pytest.mark.parametrize("title", ["An image model in ONNX", "A timm model in safetensors"])
@pytest.mark.slow
def test_the_docs_examples_give_the_runs_classes_for_images(cli, folders, title):
    cli(folders, EVERY_CLASS, "--verdict False").ok()
    out = Path("model.onnx" if "ONNX" in title else "model.safetensors")
    cli("export run --out", out).ok()
    assert b"site-packages" not in out.read_bytes()
    rows = read_csv("run/predictions.csv")
    paths = [f"S/{row['id']}" for row in rows]
    found = without_this_package(f"paths = {paths}\n{example(title)}")
    assert found == [row["prediction"] for row in rows]
    assert len(set(found)) == 3


@pytest.mark.slow
def test_the_docs_example_gives_the_runs_classes_for_texts(cli, tables):
    cli(tables, "--freeze_backbone --n_epochs 2").ok()
    cli("export run --out model.onnx").ok()
    texts = [text for text, _ in reviews("oven")]
    found = without_this_package(f"texts = {texts}\n{example('A text model in ONNX')}")
    assert found == [row["prediction"] for row in read_csv("run/predictions.csv")]
    assert len(set(found)) == 2


def test_mistakes_with_a_run_are_named_and_lose_nothing(cli, folders, monkeypatch):
    cli(folders, FROZEN).ok()
    mine = write_table("mine.csv", reviews("oven"))
    before = mine.read_bytes()
    cli("predict run T --out mine.csv").refused("--overwrite")
    cli("report run --out mine.csv").refused("not a report")
    assert mine.read_bytes() == before
    cli("predict run mine.csv --out a.csv").refused("takes a folder of images")
    cli("predict S T --out a.csv").refused("finished run")
    cli("predict mine.csv T --out a.csv").refused("not a model of ours")
    cli("export run --out a.pt").refused(".safetensors or .onnx")
    with monkeypatch.context() as patch:
        patch.setattr(torch, "__version__", torch.torch_version.TorchVersion("2.6.0+cu124"))
        cli("export run --out a.onnx").refused("torch 2.7 or later")
    cli("report S").refused("no summary.json")
    metadata = safe_open("run/model.safetensors", "pt").metadata() | {"format": "5"}
    save_file({"a": torch.ones(1)}, "newer.safetensors", metadata)
    cli("predict newer.safetensors T --out a.csv").refused("newer format 5")
    assert not list(Path().glob("a.*"))


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(Path(path).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


@pytest.mark.usefixtures("no_pictures")
def test_names_stay_text_in_the_csv_and_the_report(cli, folders):
    for old, new in (("Alarm_Clock", "=1+1"), ("Bike", "<b>"), ("Desk_Lamp", "-1")):
        Path("S", old).rename(Path("S", new))
    shutil.copytree("S", "odd")
    next(Path("odd/<b>").iterdir()).rename('odd/@SUM(1)"><script>$\\x$.png')
    cli(folders, EVERY_CLASS, "--target odd --log_dir <i>").ok()
    rows = read_csv("<i>/predictions.csv")
    assert {row["prediction"] for row in rows} == {"'=1+1", "<b>", "-1"}
    assert not [row["id"] for row in rows if row["id"][0] in "=+-@"]
    cli("report <i>").ok()
    page = Page("<i>/report.html")
    assert not {tag for tag, _ in page.tags} & {"b", "i", "script"}
    assert all(name in page.text for name in ("=1+1", "<b>", "<script>", "<i>"))


@pytest.mark.usefixtures("no_pictures")
def test_a_sweeps_folder_stands_for_its_finished_runs(cli):
    for folder in ("sweep/seed_0", "sweep/seed_1", "sweep/seed_2/teacher"):
        cli("train --algorithm ERM --n_epochs 1", DIGITS, "--log_dir", folder).ok()
    cli("report sweep").ok()
    assert set(re.findall(r"seed_\d", Page("sweep/report.html").text)) == {"seed_0", "seed_1"}
    cli("report sweep/seed_2").refused("not a finished run")


@pytest.mark.usefixtures("no_pictures")
def test_one_page_covers_runs_of_every_kind_and_needs_no_other_file(cli, folders, tables):
    cli(folders, FROZEN).ok()
    write_table("T.csv", [(f"<u>{text}",) for text, _ in reviews("oven")], ["text"])
    cli(tables, "--freeze_backbone --n_epochs 1 --algorithm ERM --log_dir texts").ok()
    cli("train --algorithm ICON --n_epochs 1", DIGITS).ok()
    for name in ("S", "T"):
        shutil.rmtree(name)
    for _ in range(2):  # a report may replace a report
        cli("report run texts logs --out page.html").ok()
    page = Page("page.html")
    sources = [it["src"] for tag, it in page.tags if tag == "img"]
    assert {source.split(";")[0] for source in sources} == {"data:image/jpeg", "data:image/png"}
    assert page.text.count("Did adapting help?") == page.text.count("A map of both") == 3
    assert not [tag for tag, it in page.tags if "href" in it or tag in ("script", "u")]
    assert page.text.count("Accuracy on the new data") == 1
    accuracy = json.loads(Path("run/summary.json").read_text())["class_accuracy"]["target"]["Bike"]
    assert re.search(rf"Bike\s+33\.3%\s+[\d.]+%\s+\S+\s+{accuracy:.0%}", page.text)


def test_the_map_of_both_data_sets_keeps_apart_what_is_apart():
    torch.manual_seed(0)
    points = torch.randn(60, 8) + 20 * (torch.arange(60) < 30)[:, None]
    flat = torch.tensor(figures._flattened(points.numpy()))
    nearest = torch.cdist(flat, flat).fill_diagonal_(1e9).argmin(1)
    assert torch.equal(nearest < 30, torch.arange(60) < 30)
