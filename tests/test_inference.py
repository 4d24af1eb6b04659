"""`infer` gives the features of a plain forward pass, whatever else is in the batch."""

import subprocess
import sys

import pytest
import torch
from own_models import TEXT_MODELS, save_model
from safetensors.torch import load_file
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from wilds_icon.models.inference import CPU_TOKENS, infer
from wilds_icon.models.loading import load_backbone, load_classifier_parts
from wilds_icon.models.model import Model
from wilds_icon.runtime.devices import has_onednn

WIDE = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 2}


@pytest.fixture(autouse=True)
def without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def backbone_of(folder, kind, bare, image_size=None, **settings):
    save_model(folder, kind, bare=bare, **settings)
    if bare:
        return load_backbone(str(folder), pretrained=True, image_size=image_size)[0].eval()
    return load_classifier_parts(str(folder), pretrained=True, image_size=image_size).backbone


def assert_rounding(found, expected):
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=2e-5)


@pytest.mark.parametrize("bare", [True, False])
@pytest.mark.parametrize("kind", TEXT_MODELS)
def test_a_text_has_the_features_that_it_has_alone_and_is_hardly_padded(tmp_path, kind, bare):
    backbone = backbone_of(tmp_path, kind, bare, **WIDE if kind == "bert" else {})
    lengths = [1, 200, *torch.randint(2, 200, (62,)).tolist()]
    texts = [torch.stack([torch.randint(5, 16, (n,)), torch.ones(n).long()], 1) for n in lengths]
    alone, padded = torch.cat([backbone(text[None]) for text in texts]), []
    backbone.register_forward_pre_hook(lambda _, x: padded.append(x[0][..., 0].numel()))
    assert_rounding(infer(backbone, pad_sequence(texts, batch_first=True)), alone)
    assert max(padded) <= CPU_TOKENS
    assert sum(padded) < 1.25 * sum(lengths)  # and about twice, if padded to the longest


@pytest.mark.parametrize("bare", [True, False])  # DINOv2's classifier reads the patches too
@pytest.mark.parametrize("kind", ["dinov2", "vit"])
def test_an_image_has_the_features_that_it_has_alone(tmp_path, kind, bare):
    backbone = backbone_of(tmp_path, kind, bare, 224, **WIDE)
    images = torch.randint(256, (11, 3, 224, 224), dtype=torch.uint8)
    assert_rounding(infer(backbone, images), torch.cat([backbone(x[None]) for x in images]))
    assert not any(layer._forward_pre_hooks for layer in backbone.modules())


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, rows):
        return self.function(rows)


def under_autocast(*arguments):
    with torch.autocast("cpu", torch.bfloat16):
        return nn.functional.linear(*arguments)


LINEAR = nn.functional.linear
CALLS = {
    "no bias": lambda x, w, b: LINEAR(x, w, None),
    "by name": lambda x, w, b: LINEAR(x, weight=w, bias=b),
    "transposed inputs": lambda x, w, b: LINEAR(x.T, w, b),
    "permuted inputs": lambda x, w, b: LINEAR(x.view(4, 4, 16, -1).transpose(0, 2), w, b),
    "repeated inputs": lambda x, w, b: LINEAR(x[:1].expand_as(x), w, b),
    "transposed weights": lambda x, w, b: LINEAR(x, w.T, b),
    "some of the weights": lambda x, w, b: LINEAR(x, w[56:], b[56:]),
    "one bias for all": lambda x, w, b: LINEAR(x, w, b[:1]),
    "a repeated bias": lambda x, w, b: LINEAR(x, w, b[:1].expand_as(b)),
    "float64": lambda x, w, b: LINEAR(x.double(), w.double(), b.double()),
    "its own autocast": under_autocast,
}


@pytest.mark.parametrize("call", CALLS)
def test_a_module_may_call_a_linear_layer_in_any_way(call):
    rows, weight, bias = torch.randn(256, 256), torch.randn(256, 256) / 16, torch.randn(256)
    module = Calling(lambda x: CALLS[call](x, weight, bias))
    assert_rounding(infer(module, rows), module(rows).float())


def test_torchs_own_transformer_keeps_its_features():
    module = nn.TransformerEncoderLayer(128, 2, 512, batch_first=True).eval()
    rows = torch.randn(8, 64, 128)
    assert_rounding(infer(module, rows), module(rows))


@pytest.mark.skipif(not has_onednn(), reason="oneDNN is for x86 processors")
def test_onednn_multiplies_unless_gradients_are_wanted():
    layer, rows = nn.Linear(256, 256), torch.randn(256, 256)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        infer(layer, rows)
    assert any("mkldnn" in event.name for event in profile.events())
    with torch.enable_grad():
        infer(layer, rows).sum().backward()
    torch.testing.assert_close(layer.bias.grad, torch.full([256], 256.0))


def test_tied_weights_are_each_saved(tmp_path):
    layer = nn.Linear(4, 4)
    Model(nn.Sequential(layer, layer), nn.Identity(), nn.Linear(4, 2), {}).save(tmp_path / "file")
    saved = load_file(tmp_path / "file")
    assert all(torch.equal(saved[f"backbone.{n}.weight"], layer.weight) for n in (0, 1))


@pytest.mark.slow
def test_a_name_on_the_hub_does_not_import_timm():
    code = (
        "import sys; from wilds_icon.models.timm_models import name_in_timm;"
        "sys.exit(name_in_timm('facebook/dinov2-small') or 'timm' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
