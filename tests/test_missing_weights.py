"""Pretrained weights that lack part of a backbone are refused, and never filled in at random."""

import shutil

import pytest
import timm
import torch
import transformers
from safetensors.torch import load_file, save_file

from wilds_icon.errors import UserError
from wilds_icon.models.loading import load_backbone
from wilds_icon.wilds.models import backbones

SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
VISION = SIZES | {"image_size": 32, "patch_size": 16}
CONFIGS = {
    "vit": VISION,
    "dinov2": VISION,
    "resnet": {"embedding_size": 4, "hidden_sizes": [8], "depths": [1]},
    "bert": SIZES | {"vocab_size": 16},
    "clip": {"vision_config": VISION, "text_config": SIZES},
    "t5": {"vocab_size": 16, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 2, "num_heads": 2},
}


def remove_weights(folder, part):
    weights = load_file(folder / "model.safetensors")
    kept = {key: x.clone() for key, x in weights.items() if part not in key}
    assert len(kept) < len(weights)
    kept["extra.weight"] = torch.ones(1)
    save_file(kept, folder / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize(
    ("kind", "image_size", "unread", "needed"),
    [
        ("vit", 32, "pooler", "cls_token"),
        ("dinov2", 32, "mask_token", "cls_token"),
        ("resnet", 32, "num_batches_tracked", "running_var"),
        ("bert", None, "pooler", "layer.1."),
        ("clip", 32, "text_model", "class_embedding"),
        ("t5", None, "decoder", "encoder.block.1."),
        ("timm", 32, "fc.", "layer2."),
    ],
)
def test_only_parts_that_are_never_read_may_be_missing(
    tmp_path, text_model, kind, image_size, unread, needed
):
    folder = shutil.copytree(text_model, tmp_path / "model")  # for its tokenizer
    if kind == "timm":
        model = timm.create_model("test_resnet")
        timm.models._hub.save_for_hf(model, folder, safe_serialization=True)
    else:
        config = transformers.AutoConfig.for_model(kind, **CONFIGS[kind])
        transformers.AutoModel.from_config(config).save_pretrained(folder)

    def features():
        backbone, _ = load_backbone(str(folder), pretrained=True, image_size=image_size)
        return backbone.eval()(
            torch.ones(1, 3, 32, 32) if image_size else torch.ones(1, 3, 2).long()
        )

    whole = features()
    remove_weights(folder, unread)
    assert torch.equal(features(), whole)
    remove_weights(folder, needed)
    with pytest.raises(UserError, match=f"lack .*{needed}.* would be random"):
        features()
    load_backbone(str(folder), pretrained=False, image_size=image_size)


@pytest.mark.parametrize("kind", ["bert", "t5"])
def test_a_text_model_without_its_tokenizer_is_refused(tmp_path, kind):
    config = transformers.AutoConfig.for_model(kind, **CONFIGS[kind])
    transformers.AutoModel.from_config(config).save_pretrained(tmp_path)
    with pytest.raises(UserError, match=r"has no tokenizer|Can't load tokenizer"):
        load_backbone(str(tmp_path), pretrained=True)


def test_distilbert_may_have_fewer_layers_than_its_weights_but_no_more(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # transformers takes a folder of this name before the hub's model
    config = transformers.DistilBertConfig(vocab_size=9, dim=8, hidden_dim=8, n_layers=2, n_heads=2)
    saved = transformers.DistilBertModel(config)
    saved.save_pretrained(backbones.DISTILBERT)

    def build(**kwargs):
        return backbones.build_backbone(backbones.DISTILBERT, kwargs, 2)[0].distilbert

    (layer,) = build(n_layers=1).transformer.layer
    torch.testing.assert_close(layer.state_dict(), saved.transformer.layer[0].state_dict())
    with pytest.raises(UserError, match=r"lack 16 .*layer\.2\..*--model_kwargs"):
        build(n_layers=3)
    with pytest.raises(UserError, match="--model_kwargs"):
        build(hidden_dim=4)
