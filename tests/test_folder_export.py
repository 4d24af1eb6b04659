"""An exported folder gives our probabilities through transformers' and timm's own loaders."""

import json

import numpy as np
import pytest
import timm
import torch
import transformers
from own_models import TEXT_MODELS, TEXTS, save_model, save_photos, shaken, size_for
from PIL import Image
from test_shipping import without_this_package
from torch import nn
from torch.testing import assert_close

from wilds_icon.errors import UserError
from wilds_icon.judging.places import fit_gate
from wilds_icon.method.alignment import Alignment
from wilds_icon.modalities import MODALITIES
from wilds_icon.models.loading import (
    load_backbone,
    load_classifier_parts,
    module_parts,
    rebuild_backbone,
    saved_classes,
    saved_image_settings,
)
from wilds_icon.models.model import Model, bottleneck
from wilds_icon.models.preprocessing import image_input
from wilds_icon.models.splitting import example_batch
from wilds_icon.outputs.folder_export import export_folder

CLASSES = ["Zebra", "ant", "Käfer", "bee"]
# transformers' own processors resize with torchvision, which rounds a few pixels unlike Pillow.
EXACT, RESIZED_BY_TORCHVISION = 1e-5, 2e-3


@pytest.fixture(autouse=True)
def module_cache(tmp_path, monkeypatch):
    """transformers copies a folder's code into this cache, and imports it from there."""
    cache = str(tmp_path.parent / "modules")
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", cache)
    monkeypatch.setenv("HF_MODULES_CACHE", cache)


def with_head(backbone, description, *, neck=False, bias=True, **more):
    description = description | {"classes": CLASSES} | more
    if description["input"] == "image":
        description.setdefault("resize", description["crop"] + 5)
    width = backbone.eval()(example_batch(description)).shape[1]
    layers = shaken(bottleneck(width, 6)) if neck else nn.Identity()
    head = nn.Linear(6 if neck else width, len(description["classes"]))
    head.bias.data *= bias
    return Model(backbone, layers, head, description).eval()


def own_classifier(folder, kind, size=None, **more):
    save_model(folder / "mine", kind)
    options = {"pretrained": True, "image_size": size or size_for(kind), "max_tokens": 12}
    backbone, _, description = load_classifier_parts(str(folder / "mine"), **options)
    return with_head(backbone, description, **more)


def on_a_backbone(folder, kind, size=None, **more):
    save_model(folder / "mine", kind, bare=True)
    options = {"pretrained": True, "image_size": size or size_for(kind), "max_tokens": 12}
    return with_head(*load_backbone(str(folder / "mine"), **options), **more)


def samples_and_batch(model, folder):
    samples = TEXTS if model.description["input"] == "text" else save_photos(folder)
    inputs = MODALITIES[model.description["input"]].inputs(samples, model.description)
    (batch,) = inputs.batch(np.arange(len(samples)), ["plain"], np.zeros(len(samples), int))
    return [str(sample) for sample in samples], batch


def exported(model, folder):
    (out := folder / "out").mkdir()
    line = export_folder(model, out)
    assert not [path for path in out.iterdir() if str(folder).encode() in path.read_bytes()]
    assert any(out.glob("*.py")) == ("trust_remote_code=True" in line)
    return line.replace("FOLDER", out.as_posix())


def scores_of(results, classes):
    by_name = [{row["label"]: row["score"] for row in result} for result in results]
    return torch.tensor([[scores[name] for name in classes] for scores in by_name])


def check(model, folder, *, has_code, tolerance=EXACT, read=lambda logits: logits.softmax(1)):
    """Export a model, and compare the line that opens it with ours. Returns our batch."""
    line, classes = exported(model, folder), model.description["classes"]
    assert ("trust_remote_code" in line) == has_code
    samples, batch = samples_and_batch(model, folder)
    pipeline = eval(line, {"pipeline": transformers.pipeline})
    expected = read(model.head(model[0](batch)).deciding).detach()
    assert (expected[0] - expected[1]).abs().max() > 3 * tolerance
    for batch_size in (1, 2):
        results = pipeline(samples, top_k=len(classes), batch_size=batch_size)
        assert_close(scores_of(results, classes), expected, atol=tolerance, rtol=0)
    return batch


@pytest.mark.parametrize(
    "kind",
    ["vit", "dinov2", "convnext", "distilbert", "roberta", "gpt2", "test_vit", "test_resnet"],
)
def test_an_own_classifier_is_a_stock_folder_that_loads_again(tmp_path, kind):
    model = own_classifier(tmp_path, kind, bias=kind != "gpt2")
    is_exact = kind in TEXT_MODELS or model.description["library"] == "timm"
    tolerance = EXACT if is_exact else RESIZED_BY_TORCHVISION
    batch, out = check(model, tmp_path, has_code=False, tolerance=tolerance), str(tmp_path / "out")
    backbone, head, found = load_classifier_parts(out, pretrained=True, image_size=size_for(kind))
    assert_close(head(backbone(batch)), model(batch))
    assert saved_classes(out) == CLASSES
    if kind in TEXT_MODELS:
        assert found["max_tokens"] == 12
    else:
        assert saved_image_settings(out) == {"image_size": 32, "crop_share": 32 / 37}


@pytest.mark.parametrize("task", ["classification", "multilabel", "regression"])
def test_a_model_of_two_places_brings_code_that_tells_them_apart(tmp_path, task):
    model = own_classifier(tmp_path, "test_resnet", **{"task": task} if "class" not in task else {})
    features = model[0](samples_and_batch(model, tmp_path)[1]).detach()
    scale, offset = torch.rand(2, 1, 1, features.shape[1]) + 0.5
    model.fold(Alignment(scale, offset * features.std()))
    model = model.sharpened(1.5)
    model = model.changed(model.description | {"gate": fit_gate(features[:1], features[1:])})
    read = {"classification": lambda x: x.softmax(1), "multilabel": torch.sigmoid}.get(task)
    batch = check(model, tmp_path, has_code=True, read=read or torch.clone)
    assert not torch.allclose(model(batch)[0], model.for_domain("target")(batch)[0], atol=1e-2)


@pytest.mark.parametrize("has_gate", [False, True])
def test_a_folder_keeps_the_threshold_of_each_place(tmp_path, has_gate):
    threshold = {"class": "ant", "recall": 0.9, "source": 3.0, "target": 1.5}
    model = own_classifier(tmp_path, "distilbert", threshold=threshold)
    if has_gate:
        features = model[0](samples_and_batch(model, tmp_path)[1]).detach()
        model = model.changed(model.description | {"gate": fit_gate(features[:1], features[1:])})
    batch = check(model, tmp_path, has_code=has_gate)
    head = model.head(model[0](batch))
    assert (head.deciding.softmax(1) - head.outputs.softmax(1))[:, 1].max() > 0.1


@pytest.mark.parametrize(("kind", "resize"), [("test_convnext", 35), ("test_vit", 93)])
def test_timm_opens_a_timm_backbone_with_our_preprocessing(tmp_path, kind, resize):
    model = on_a_backbone(tmp_path, kind, resize=resize)
    exported(model, tmp_path)
    theirs = timm.create_model(f"local-dir:{tmp_path / 'out'}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(theirs))
    paths, batch = samples_and_batch(model, tmp_path)
    assert_close(theirs(torch.stack([transform(Image.open(x)) for x in paths])), model(batch))
    assert theirs.pretrained_cfg["label_names"] == CLASSES


@pytest.mark.parametrize(
    "kind", ["dinov2", "swin", "resnet", "distilbert", "bert", "test_vit", "test_resnet"]
)
def test_a_model_with_a_bottleneck_brings_its_code(tmp_path, kind):
    check(on_a_backbone(tmp_path, kind, neck=True), tmp_path, has_code=True)
    task = "text-classification" if kind in TEXT_MODELS else "image-classification"
    with pytest.raises(ValueError, match="trust_remote_code"):
        transformers.pipeline(task, str(tmp_path / "out"), trust_remote_code=False)


@pytest.mark.parametrize(
    ("kind", "departure"),
    [("gpt2", {"bias": True}), ("vit", {"size": 48}), ("resnet", {"resize": 35})],
)
def test_what_a_stock_folder_would_get_wrong_brings_its_code(tmp_path, kind, departure):
    check(own_classifier(tmp_path, kind, **departure), tmp_path, has_code=True)


@pytest.mark.parametrize(("kind", "has_code"), [("vit", False), ("dinov2", True), ("bert", True)])
def test_a_bare_backbone_is_stock_only_if_the_library_pools_as_we_do(tmp_path, kind, has_code):
    tolerance = EXACT if has_code else RESIZED_BY_TORCHVISION
    check(on_a_backbone(tmp_path, kind), tmp_path, has_code=has_code, tolerance=tolerance)


@pytest.mark.parametrize("hidden_layer", [False, True])
def test_wilds_distilbert_is_stock_with_its_hidden_layer(tmp_path, hidden_layer):
    description = on_a_backbone(tmp_path, "distilbert").description
    description |= {"pooling": "first", "hidden_layer": hidden_layer}
    model = with_head(shaken(rebuild_backbone(description)), description)
    check(model, tmp_path, has_code=not hidden_layer)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["resnet18", "densenet121"])
def test_wilds_torchvision_models_become_timms(tmp_path, architecture):
    own = {"library": "wilds", "architecture": architecture, "arguments": {}} | image_input(32, {})
    check(with_head(rebuild_backbone(own), own), tmp_path, has_code=False)


@pytest.mark.parametrize("kind", ["bert", "test_resnet"])
@pytest.mark.parametrize("neck", [False, True])
@pytest.mark.parametrize(
    ("task", "classes", "read"),
    [("multilabel", CLASSES, torch.sigmoid), ("regression", ["age"], torch.clone)],
)
def test_other_tasks_are_read_as_we_read_them(tmp_path, kind, neck, task, classes, read):
    model = own_classifier(tmp_path, kind, neck=neck, task=task, classes=classes)
    check(model, tmp_path, has_code=neck, read=read)


def test_models_that_no_folder_can_hold_are_refused(tmp_path):
    module = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 4))
    backbone, _, description = module_parts(module, image_size=32)
    small = {"library": "wilds", "architecture": "small_cnn", "arguments": {}} | image_input(32, {})
    table = Model(nn.Identity(), nn.Identity(), nn.Linear(3, 4), {"input": "table"})
    for model in (
        with_head(backbone, description),
        with_head(rebuild_backbone(small), small),
        table,
    ):
        with pytest.raises(UserError, match=r"\.safetensors or \.onnx"):
            export_folder(model, tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_folders_code_runs_without_this_package(tmp_path):
    model = on_a_backbone(tmp_path, "dinov2", neck=True)
    line, (paths, batch) = exported(model, tmp_path), samples_and_batch(model, tmp_path)
    code = f"import json\nfrom transformers import pipeline\nprint(json.dumps({line}({paths})))"
    results = json.loads(without_this_package(code)[-1])
    assert_close(scores_of(results, CLASSES), model(batch).softmax(1))
