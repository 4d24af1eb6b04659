"""A user's own classifier is split into a backbone and a head that give its own logits."""

import copy
import json
import pickle

import pytest
import timm
import torch
import transformers
from own_models import (
    IMAGE_MODELS,
    MEAN,
    NAMES,
    STD,
    TEXT_MODELS,
    TEXTS,
    TIMM_MODELS,
    TOKENS,
    VISION,
    save_model,
    save_processor,
    shaken,
    size_for,
)
from test_missing_weights import remove_weights
from torch import nn
from torch.testing import assert_close

from wilds_icon.data.inputs import TokenViews
from wilds_icon.errors import UserError
from wilds_icon.models.loading import (
    load_classifier_parts,
    module_classes,
    module_image_settings,
    module_parts,
    rebuild_backbone,
    saved_classes,
    saved_image_settings,
)
from wilds_icon.models.lora import add_adapters, merge_adapters
from wilds_icon.models.model import Model
from wilds_icon.models.preprocessing import IMAGENET_MEAN, IMAGENET_STD
from wilds_icon.saved_models import open_model

IMAGES = torch.randint(256, (3, 3, 32, 32), generator=torch.Generator().manual_seed(1)).byte()
ROWS = torch.randn(5, 4, generator=torch.Generator().manual_seed(1))


def normalised(mean=MEAN, std=STD):
    return (IMAGES / 255 - torch.tensor(mean).view(3, 1, 1)) / torch.tensor(std).view(3, 1, 1)


def load(folder, kind, **options):
    options = {"pretrained": True, "image_size": size_for(kind)} | options
    return load_classifier_parts(str(folder), **options)


def batch_for(description):
    if description["input"] == "image":
        return IMAGES
    return TokenViews(description["tokenizer"])(TEXTS, "plain")


def own_logits(model, folder, kind):
    """Run a model as its library would. Each text goes alone, with no padding."""
    if kind in TEXT_MODELS:
        tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
        return torch.cat([model(torch.tensor([tokenizer.encode(x)])).logits for x in TEXTS])
    return model(normalised()) if kind in TIMM_MODELS else model(normalised()).logits


def saved_and_loaded(parts, path):
    description = parts.description | {"classes": NAMES}
    Model(parts.backbone, nn.Identity(), parts.head, description).save(path)
    return open_model(path)


@pytest.mark.parametrize("kind", [*IMAGE_MODELS, *TEXT_MODELS, *TIMM_MODELS])
def test_the_parts_give_the_models_own_logits_and_are_built_again(tmp_path, kind):
    expected = own_logits(save_model(tmp_path, kind), tmp_path, kind)
    assert saved_classes(str(tmp_path)) == NAMES
    parts = load(tmp_path, kind)
    batch = batch_for(parts.description)
    assert_close(parts.head(parts.backbone(batch)), expected)
    assert_close(parts.head(pickle.loads(pickle.dumps(parts.backbone))(batch)), expected)
    assert_close(saved_and_loaded(parts, tmp_path / "ours")(batch), expected)


def test_a_model_with_no_padding_token_still_reads_each_texts_last_token(tmp_path):
    expected = own_logits(save_model(tmp_path, "gpt2", pad_token_id=None), tmp_path, "gpt2")
    parts = load(tmp_path, "gpt2")
    assert_close(saved_and_loaded(parts, tmp_path / "ours")(batch_for(parts.description)), expected)
    assert not parts.head.bias.requires_grad


@pytest.mark.parametrize("kind", ["distilbert", "vit", "test_vit"])
def test_adapters_learn_and_merge_into_the_same_keys(tmp_path, kind):
    save_model(tmp_path, kind)
    backbone, _, description = load(tmp_path, kind)
    batch, keys = batch_for(description), backbone.state_dict().keys()
    before = backbone(batch)
    add_adapters(backbone, 2)
    backbone(batch)[:, 0].sum().backward()
    torch.optim.SGD(backbone.parameters(), lr=0.1).step()
    after = backbone.eval()(batch)
    assert not torch.allclose(after, before, atol=1e-3)
    assert merge_adapters(backbone).state_dict().keys() == keys
    assert_close(backbone(batch), after, atol=1e-4, rtol=1e-4)


def test_classes_without_names_are_numbers_and_a_backbone_has_none(tmp_path):
    save_model(tmp_path / "a", "bert", id2label={n: f"LABEL_{n}" for n in range(12)})
    save_model(tmp_path / "b", "test_resnet", label_names=None)
    save_model(tmp_path / "c", "test_resnet", label_names={0: "owl", 2: "dog"})
    save_model(tmp_path / "d", "bert", bare=True)
    save_model(tmp_path / "e", "test_resnet", bare=True)
    found = [saved_classes(str(tmp_path / name)) for name in "abcdef"]
    assert found[:3] == [[str(n) for n in range(12)], ["0", "1", "2"], ["owl", "1", "dog"]]
    assert found[3:] == [None] * 3
    assert saved_classes("resnet18.a1_in1k") is None


@pytest.mark.parametrize(
    ("kind", "part", "is_of_head"),
    [
        ("bert", "pooler", True),
        ("distilbert", "pre_classifier", True),
        ("vit", "classifier", True),
        ("test_resnet", "fc.", True),
        ("bert", "layer.0.", False),
        ("test_resnet", "layer2.", False),
    ],
)
def test_only_a_new_heads_layers_may_be_missing(tmp_path, kind, part, is_of_head):
    save_model(tmp_path, kind)
    remove_weights(tmp_path, part)
    for new_head in [False] if is_of_head else [False, True]:
        with pytest.raises(UserError, match=f"lack .*{part}.* would be random"):
            load(tmp_path, kind, new_head=new_head)
    assert load(tmp_path, kind, new_head=True, pretrained=is_of_head).head is None


def test_a_bare_backbone_keeps_its_weights_under_a_new_head(tmp_path):
    bare = save_model(tmp_path, "distilbert", bare=True)
    backbone, _, description = load(tmp_path, "distilbert", new_head=True)
    assert_close(backbone.model.distilbert.state_dict(), bare.state_dict())
    assert rebuild_backbone(description).state_dict().keys() == backbone.state_dict().keys()


def test_models_that_cannot_be_split_or_batched_are_refused(tmp_path):
    two_heads = timm.create_model("deit_tiny_distilled_patch16_224", depth=1, num_classes=3)
    timm.models._hub.save_for_hf(two_heads, tmp_path / "two", model_args={"depth": 1})
    with pytest.raises(UserError, match="does not end in one linear layer"):
        load(tmp_path / "two", "timm")
    save_model(tmp_path / "last", "xlnet", d_model=8, n_layer=1, n_head=2, d_inner=8, **TOKENS)
    with pytest.raises(UserError, match="depend on the batch"):
        load(tmp_path / "last", "xlnet", image_size=None)
    with pytest.raises(UserError, match="Give a model for images"):
        load(tmp_path / "last", "xlnet")


@pytest.mark.parametrize(
    ("kind", "settings", "crop", "resize"),
    [
        ("ViT", {"size": 48}, 48, 48),
        ("Bit", {"size": {"shortest_edge": 256}, "crop_size": 224}, 224, 256),
        ("Bit", {"size": {"shortest_edge": 37}, "crop_size": 32}, 32, 37),
        ("ConvNext", {"size": {"shortest_edge": 224}, "crop_pct": 0.9}, 224, 248),
        ("ConvNext", {"size": {"shortest_edge": 384}, "crop_pct": 0.9}, 384, 384),
    ],
)
def test_the_size_and_the_crop_are_those_of_the_processor(tmp_path, kind, settings, crop, resize):
    transformers.ViTConfig(**VISION).save_pretrained(tmp_path)
    assert saved_image_settings(str(tmp_path)) == {"image_size": 32}
    save_processor(tmp_path, f"{kind}ImageProcessor", **settings)
    assert saved_image_settings(str(tmp_path)) == {"image_size": crop, "crop_share": crop / resize}


def test_the_normalisation_is_what_the_processor_does(tmp_path):
    model = save_model(tmp_path, "resnet")
    save_processor(tmp_path, "ViTImageProcessor", do_normalize=False)
    backbone, head, _ = load(tmp_path, "resnet")
    assert_close(head(backbone(IMAGES)), model(IMAGES / 255).logits)
    save_processor(tmp_path, "MobileViTImageProcessor")
    with pytest.raises(UserError, match="red, green and blue"):
        load(tmp_path, "resnet")


@pytest.mark.parametrize("kind", ["roberta", "vit", "test_vit"])
def test_a_librarys_module_is_described_like_its_folder_and_left_alone(tmp_path, kind):
    module = save_model(tmp_path, kind)
    expected = own_logits(module, tmp_path, kind)
    if kind in TIMM_MODELS:
        module = timm.create_model(f"local-dir:{tmp_path}", pretrained=True)
        assert module_image_settings(module) == {"image_size": 32, "crop_share": 32 / 36}
    else:
        module = type(module).from_pretrained(tmp_path)
    weights, state = copy.deepcopy(module.train().state_dict()), torch.get_rng_state()
    parts = module_parts(module, image_size=size_for(kind))
    assert torch.equal(torch.get_rng_state(), state)
    assert module.training
    assert_close(module.state_dict(), weights)
    assert module_classes(module) == NAMES
    assert module_image_settings(module) == saved_image_settings(str(tmp_path))
    assert_close(saved_and_loaded(parts, tmp_path / "ours")(batch_for(parts.description)), expected)


def test_a_timm_model_in_transformers_wrapper_is_a_timm_model(tmp_path):
    expected = save_model(tmp_path, "test_resnet")(normalised())
    config = json.loads((tmp_path / "config.json").read_text())
    config.pop("model_args", None)  # the wrapper gives num_classes itself
    (tmp_path / "config.json").write_text(json.dumps(config))
    module = transformers.AutoModelForImageClassification.from_pretrained(tmp_path)
    parts = module_parts(module, image_size=32)
    assert (parts.description["library"], module_classes(module)) == ("timm", NAMES)
    assert_close(saved_and_loaded(parts, tmp_path / "ours")(IMAGES), expected)


def test_a_librarys_module_with_other_layers_is_not_described_as_the_librarys(tmp_path):
    module = save_model(tmp_path, "test_resnet")
    module.fc = nn.Sequential(nn.Linear(module.num_features, 6), nn.ReLU(), nn.Linear(6, 2))
    backbone, head, description = module_parts(module, image_size=32)
    assert_close(head(backbone(IMAGES)), module(normalised()))
    assert module_classes(module) is None
    with pytest.raises(UserError, match=r"Python module.*predict\(\.\.\., model=module\)"):
        rebuild_backbone(description)


def test_a_text_module_needs_a_tokenizer(tmp_path):
    for module in (save_model(tmp_path, "bert"), nn.Linear(2, 2)):
        with pytest.raises(UserError, match="tokenizer"):
            module_parts(module, image_size=None)


class HeadDeclaredFirst(nn.Module):
    def __init__(self, ending):
        super().__init__()
        self.head, self.body, self.ending = nn.Linear(6, 3), nn.Linear(4, 6), ending

    def logits(self, rows):
        return self.head(self.body(rows).relu())

    def forward(self, rows):
        return self.ending(self.logits(rows))


def log_softmax(logits):
    return logits.log_softmax(1)


@pytest.mark.parametrize("ending", [nn.Identity(), nn.Softmax(1), nn.LogSoftmax(1), log_softmax])
def test_any_modules_head_is_the_layer_that_gives_its_output(ending):
    module = HeadDeclaredFirst(ending)
    parts = module_parts(module, image_size=None, example=ROWS[:1])
    assert parts.description == {"library": "module"}
    for backbone, head, _ in (parts, copy.deepcopy(parts), pickle.loads(pickle.dumps(parts))):
        assert_close(head(backbone(ROWS)), module.logits(ROWS))
    parts.backbone(ROWS).sum().backward()
    assert all(parameter.grad.any() for parameter in parts.backbone.parameters())
    assert module.body.weight.grad is None


def test_a_module_that_is_one_layer_is_all_head():
    module = nn.Linear(4, 1)
    backbone, head, _ = module_parts(nn.DataParallel(module), image_size=None, example=ROWS)
    assert_close((backbone(ROWS), head(ROWS)), (ROWS, module(ROWS)))


def test_a_module_that_ends_otherwise_is_all_backbone():
    module = HeadDeclaredFirst(nn.ReLU())
    nn.init.constant_(module.head.bias, 50)  # so the ReLU changes nothing in the example
    backbone, head, _ = module_parts(module, image_size=None, example=ROWS)
    assert head is None
    assert_close(backbone(ROWS), module(ROWS))
    with pytest.raises(UserError, match=r"cannot take inputs of the shape \(3,\)"):
        module_parts(module, image_size=None, example=ROWS[:, :3])


def test_any_module_of_images_gets_imagenets_normalisation():
    body = shaken(nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.AdaptiveAvgPool2d(1)))
    module, images = (
        nn.Sequential(body, nn.Flatten(), nn.Linear(4, 3)),
        normalised(IMAGENET_MEAN, IMAGENET_STD),
    )
    backbone, head, description = module_parts(module, image_size=32)
    assert_close(head(backbone(IMAGES)), module(images))
    assert (description["library"], description["crop"]) == ("module", 32)
    assert_close(module_parts(body, image_size=32).backbone(IMAGES), body(images).flatten(1))
