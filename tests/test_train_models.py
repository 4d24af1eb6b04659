"""`train` with a hub's models, and `predict`, `export` and `report` on its runs."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import timm
import torch
from own_files import read_csv, write_table
from small import QUICK, SMALL, checkpoint, summary
from test_shipping import Page
from torchvision.transforms.functional import normalize

from wilds_icon.data.batches import split_of
from wilds_icon.modalities import MODALITIES
from wilds_icon.saved_models import open_model
from wilds_icon.wilds.data.datasets import Datasets
from wilds_icon.wilds.models.backbones import build_hub_backbone, normalisation_of
from wilds_icon.wilds.settings.resolve import resolve
from wilds_icon.wilds.settings.train import TrainConfig

MEAN, STD = (0.1, 0.5, 0.9), (0.5, 0.2, 0.3)


@pytest.fixture(scope="module")
def image_model(tmp_path_factory):
    """A timm folder whose normalisation is not ImageNet's."""
    folder = tmp_path_factory.mktemp("image_model")
    torch.manual_seed(0)
    model = timm.create_model("test_resnet", pretrained_cfg_overlay={"mean": MEAN, "std": STD})
    timm.models._hub.save_for_hf(model, folder, safe_serialization=True)
    return folder


@pytest.fixture
def train(cli, miniature, image_model, text_model):
    """Trains on a miniature, with one of WILDS' models or with a folder's."""

    def run(dataset, is_hub_model, *flags):
        model = [SMALL[dataset]]
        if is_hub_model and dataset == "fmow":
            model = ["--target_resolution 32 32 --model", image_model]
        elif is_hub_model:
            model = ["--max_token_length 16 --model", text_model]
        data = "-d", dataset, "--root_dir", miniature(dataset), "--frac 0.5"
        return cli("train --algorithm ICON --precision fp32", *data, QUICK, *model, *flags)

    return run


def write_test_split():
    """Writes the raw inputs of the run's `test` as a user would hold them, and returns the path."""
    config = TrainConfig.from_flags(summary()["config"])
    test = Datasets(config).subsets(config).splits["test"]
    inputs = [test.dataset.get_input(index) for index in test.indices]
    if isinstance(inputs[0], str):
        return write_table("new.csv", [(text,) for text in inputs], ["text"])
    Path("new").mkdir()
    for number, image in enumerate(inputs):
        image.save(f"new/{number:04d}.png")
    return Path("new")


@pytest.mark.parametrize("dataset", ["digits", "fmow"])
def test_a_hub_model_sees_its_own_normalisation(image_model, dataset):
    flags = {"algorithm": "ERM", "dataset": dataset, "model": str(image_model)}
    config = resolve(flags | {"target_resolution": (32, 32)})
    backbone, classifier = build_hub_backbone(config, 5)
    images = torch.rand(2, 3, 32, 32)
    own = timm.create_model(f"local-dir:{image_model}", pretrained=True, num_classes=0).eval()
    found = backbone.eval()(normalize(images, **normalisation_of(config.transform)))
    torch.testing.assert_close(found, own(normalize(images, MEAN, STD)))
    assert classifier.weight.shape == (5, found.shape[1])


def test_a_hub_model_is_pretrained_where_the_recipes_is_not(cli, loop):
    command = "train --dry_run --algorithm ICON -d camelyon17", loop
    assert cli(*command, "--model resnet18").json()["model_kwargs"] == {"pretrained": False}
    assert cli(*command, "--model timm/resnet18").json()["model_kwargs"] == {"pretrained": True}
    cli(*command, "--model vit_small_patch16_224 --model_kwargs depth=2").refused("pretrained=")
    cli(*command, "--model timm/resnet18 --target_resolution 96 64").refused("a square")
    cli(*command, "--model timm/resnet18 -d poverty").refused("only RGB images or texts")


@pytest.mark.usefixtures("small_models")
@pytest.mark.parametrize(
    ("dataset", "is_hub_model"),
    [
        ("fmow", False),
        pytest.param("fmow", True, marks=pytest.mark.slow),
        ("civilcomments", True),
        pytest.param("civilcomments", False, marks=pytest.mark.slow),
    ],
)
def test_predict_and_an_export_repeat_the_runs_outputs(cli, loop, train, dataset, is_hub_model):
    train(dataset, is_hub_model, loop, "--recipe robust --lr 1e-3").ok()
    new, (path,) = write_test_split(), Path("logs").glob("*split?test*best_pred.csv")
    cli("predict logs --out new_classes.csv", new).ok()
    assert [row["prediction"] for row in read_csv("new_classes.csv")] == path.read_text().split()
    # The run's own probabilities, which tell more than a miniature's few classes.
    doubtful = json.loads(Path("logs/evidence.json").read_text())["doubtful"]
    config = TrainConfig.from_flags(summary()["config"])
    unlabelled, model = Datasets(config).unlabeled, open_model(Path("logs"))
    for sample in doubtful[:4]:
        content = unlabelled.get_input(sample["id"])
        if dataset == "fmow":
            content.save(content := Path("one.png"))
        (batch,) = split_of(
            MODALITIES[model.description["input"]], [content], model.description, 0
        ).in_order()
        assert model(batch.views["plain"]).softmax(1).max().item() == pytest.approx(
            sample["confidence"], abs=1e-5
        )

    cli("export logs --out model.safetensors").ok()
    shutil.rmtree("logs")
    cli("predict model.safetensors --out again.csv", new).ok()
    assert read_csv("again.csv") == read_csv("new_classes.csv")


@pytest.mark.usefixtures("small_models")
@pytest.mark.slow
@pytest.mark.parametrize("dataset", ["fmow", "civilcomments"])
def test_onnx_gives_the_runs_logits(cli, train, dataset):
    train(dataset, False, "--algorithm ERM").ok()
    cli("export logs --out model.onnx").ok()
    if dataset == "fmow":
        inputs = torch.randn(3, 3, 32, 32)
        named = {"pixel_values": inputs}
    else:
        inputs = torch.stack([torch.randint(30, (3, 9)), torch.ones(3, 9).tril(5).long()], dim=2)
        named = dict(zip(("input_ids", "attention_mask"), inputs.unbind(2), strict=True))
    (logits,) = onnxruntime.InferenceSession("model.onnx").run(
        None, {k: x.numpy() for k, x in named.items()}
    )
    np.testing.assert_allclose(logits, open_model(Path("logs"))(inputs).detach(), atol=1e-4)


@pytest.mark.slow
def test_the_teacher_of_a_hub_model_gets_the_students_size_and_rate(
    cli, loop, miniature, image_model
):
    flags = "-d fmow --root_dir", miniature("fmow"), QUICK, "--lr 1e-5 --model", image_model
    cli("train --algorithm ICON --frac 0.25 --evaluate_all_splits False", loop, *flags).ok()
    teacher = summary("logs/teacher")["config"]
    assert (teacher["target_resolution"], teacher["lr"]) == ([224, 224], 1e-5)


@pytest.mark.parametrize("is_hub_model", [False, True])
def test_a_frozen_backbone_keeps_its_weights_and_statistics(train, loop, is_hub_model):
    train("fmow", is_hub_model, loop, "--freeze_backbone").ok()
    teacher, student = (checkpoint(run)["algorithm"] for run in ("logs/teacher", "logs"))
    changed = {key.split(".")[1] for key in student if not torch.equal(teacher[key], student[key])}
    assert changed == {"1" if is_hub_model else "fc"}
    assert not any(x for key, x in student.items() if key.endswith("num_batches_tracked"))


@pytest.mark.usefixtures("no_pictures")
@pytest.mark.parametrize(
    ("dataset", "algorithm"), [("fmow", "ERM"), ("civilcomments", "ICON --verdict")]
)
def test_the_report_shows_a_runs_samples_classes_and_verdict(cli, train, dataset, algorithm):
    train(dataset, True, "--algorithm", algorithm).ok()
    cli("report logs").ok()
    page = Page("logs/report.html")
    assert "Accuracy on the test split" in page.text
    evidence = json.loads(Path("logs/evidence.json").read_text())
    wrong = sum(count for _, _, count in evidence["mistakes"]) / sum(evidence["label_counts"])
    assert 1 - wrong == pytest.approx(summary()["metrics"]["test"]["acc_avg"])
    assert ("Not tried" not in page.text) == ("verdict" in algorithm)
    assert [tag for tag, _ in page.tags].count("figure") > 5
    pictures = [it for tag, it in page.tags if it.get("src", "").startswith("data:image/jpeg")]
    assert bool(pictures) == (dataset == "fmow")


def test_a_run_that_cannot_predict_says_why(cli, train):
    train("poverty", False, "--algorithm ERM --frac 0.25").ok()
    cli("export logs --out model.onnx").refused("a class for each image or text", "--eval_only")
    train("fmow", False, "--algorithm ERM --save_best False --log_dir last").ok()
    cli("export last --out model.onnx").refused("--save_best")
