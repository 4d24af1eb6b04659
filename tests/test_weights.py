"""Checkpoints load by exact name, in the layouts that WILDS and SwAV write, or not at all."""

import argparse
import zipfile

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn

from wilds_icon.errors import UserError
from wilds_icon.runs.checkpoints import read_checkpoint
from wilds_icon.wilds.models.backbones import build_backbone
from wilds_icon.wilds.models.weights import export_weights, load_weights


def parts(seed, n_classes=3):
    torch.manual_seed(seed)
    return build_backbone("small_cnn", {}, n_classes)


def named(backbone_prefix, classifier_prefix=None):
    backbone, classifier = parts(0)
    weights = backbone.state_dict(prefix=backbone_prefix)
    return weights | (classifier.state_dict(prefix=classifier_prefix) if classifier_prefix else {})


def same(found, expected):
    pairs = zip(found.state_dict().values(), expected.state_dict().values(), strict=True)
    return all(torch.equal(a, b) for a, b in pairs)


def swav():
    extras = {
        "module.prototypes.weight": torch.ones(3, 128),
        "module.projection_head.0.bias": torch.ones(3),
    }
    optimizer = {"param_groups": [{"lr": np.float64(0.1)}]}
    return {"epoch": 9, "state_dict": named("module.base_model.") | extras, "optimizer": optimizer}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "weights.pth"


LAYOUTS = {
    "ERM": {"algorithm": named("model.", "model.fc."), "best_val_metric": np.float32(0.5)},
    "ERM on several GPUs": {"algorithm": named("model.module.", "model.module.fc.")},
    "FixMatch": {"algorithm": named("model.0.", "model.1.")},
    "AFN": {"algorithm": named("model.0.", "model.1.") | named("featurizer.", "classifier.")},
    "NoisyStudent": {"algorithm": named("model.featurizer.", "model.classifier.")},
    "a bare model": named("", "fc."),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_loads_whole(layout, path):
    torch.save(LAYOUTS[layout], path)
    backbone, classifier = parts(1)
    load_weights(path, "small_cnn", backbone, classifier)
    assert same(backbone, parts(0)[0])
    assert same(classifier, parts(0)[1])


def test_swav_gives_the_backbone_and_its_prototypes_never_become_the_classifier(path):
    torch.save(swav(), path)
    backbone, classifier = parts(1)
    load_weights(path, "small_cnn", backbone, classifier)
    assert same(backbone, parts(0)[0])
    assert same(classifier, parts(1)[1])
    with pytest.raises(UserError, match="no classifier"):
        load_weights(path, "small_cnn", backbone, classifier, classifier_required=True)


def test_a_checkpoint_from_numpy_1_opens(path, tmp_path):
    torch.save(swav(), tmp_path / "new.pth")
    with zipfile.ZipFile(tmp_path / "new.pth") as new, zipfile.ZipFile(path, "w") as old:
        assert b"numpy._core" in new.read("new/data.pkl")
        for name in new.namelist():
            old.writestr(name, new.read(name).replace(b"numpy._core", b"numpy.core"))
    assert read_checkpoint(path)["optimizer"]["param_groups"][0]["lr"] == 0.1


def test_a_misfit_lists_its_keys_and_changes_nothing(path):
    weights = named("model.", "model.fc.")
    weights["model.extra"] = weights.pop("model.dense.1.weight")
    torch.save({"algorithm": weights}, path)
    backbone, classifier = parts(1, n_classes=4)
    with pytest.raises(UserError) as caught:
        load_weights(path, "small_cnn", backbone, classifier)
    assert "missing (1): model.dense.1.weight" in str(caught.value)
    assert "unexpected (1): model.extra" in str(caught.value)
    assert "model.fc.weight (3, 128) for (4, 128)" in str(caught.value)
    assert same(backbone, parts(1)[0])


def test_a_matching_suffix_is_not_enough(path):
    torch.save(named("encoder.", "encoder.fc."), path)
    with pytest.raises(UserError, match=r"unexpected .* encoder\.convolutions"):
        load_weights(path, "small_cnn", *parts(1))


def test_the_backbone_alone_loads_from_a_model_of_other_classes(path):
    torch.save(named("", "fc."), path)
    backbone, _ = parts(1, n_classes=7)
    load_weights(path, "small_cnn", backbone, None)
    assert same(backbone, parts(0)[0])


@pytest.mark.parametrize("name", ["densenet121", "resnet18"])
def test_exported_weights_are_a_torchvision_model_under_wilds_prefix(name):
    import torchvision

    weights = export_weights(name, *build_backbone(name, {"pretrained": False}, 2))
    holder = nn.ModuleDict({"model": torchvision.models.get_model(name, num_classes=2)})
    assert holder.state_dict().keys() == weights.keys()


@pytest.mark.parametrize(
    "content",
    [
        [1],
        {},
        {"a": 1},
        {"algorithm": None},
        {1: torch.ones(1)},
        torch.ones(2),
        argparse.Namespace(),
    ],
)
def test_a_torch_file_without_named_weights_is_no_checkpoint(content, path):
    torch.save(content, path)
    with pytest.raises(UserError, match="is not a checkpoint"):
        read_checkpoint(path)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(share=st.floats(0, 0.99), noise=st.binary(max_size=40))
def test_a_cut_or_foreign_file_is_no_checkpoint(share, noise, path):
    torch.save(LAYOUTS["ERM"], path)
    whole = path.read_bytes()
    for content in (whole[: int(share * len(whole))], noise):
        path.write_bytes(content)
        with pytest.raises(UserError, match="is not a checkpoint"):
            read_checkpoint(path)


def test_a_newer_format_is_refused(path):
    torch.save(LAYOUTS["ERM"] | {"format": 2}, path)
    with pytest.raises(UserError, match="newer format 2"):
        read_checkpoint(path)
