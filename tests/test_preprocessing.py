"""A model is fed as its own files say. A run of an earlier release keeps what it began with."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from own_files import read_csv
from own_models import VISION, save_model, save_processor, shaken
from PIL import Image
from small import QUICK
from torch.testing import assert_close

from wilds_icon import api
from wilds_icon.data.inputs import TokenViews
from wilds_icon.models.loading import load_backbone, rebuild_backbone
from wilds_icon.models.model import read_description
from wilds_icon.saved_models import open_model

IMAGES = torch.randint(256, (2, 3, 32, 32), generator=torch.Generator().manual_seed(0)).byte()
SIZE = {"size": {"height": 32, "width": 32}}
BRIEF = "--algorithm ERM --n_epochs 1 --steps_per_epoch 2 --estimate False --freeze_backbone"
LONG = "the book was " * 4 + "really bad"


def load(folder):
    backbone, description = load_backbone(str(folder), pretrained=True, image_size=32)
    return backbone.eval(), description


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("ViT", SIZE | {"do_normalize": False}),
        ("ViT", SIZE | {"do_rescale": False}),
        ("ViT", SIZE | {"rescale_factor": 1 / 127.5}),
        ("EfficientNet", SIZE | {"include_top": True}),  # which normalises twice
        ("MobileViT", {"do_resize": False, "do_center_crop": False}),  # blue, green and red
    ],
)
@torch.no_grad()
def test_a_backbone_gets_the_pixels_that_its_processor_gives(tmp_path, kind, settings):
    model = save_model(tmp_path, "resnet", bare=True)
    save_processor(tmp_path, f"{kind}ImageProcessor", **settings)
    images = [Image.fromarray(image.permute(1, 2, 0).numpy()) for image in IMAGES]
    pixels = transformers.AutoImageProcessor.from_pretrained(tmp_path)(images, return_tensors="pt")
    expected = model(**pixels).last_hidden_state.mean((2, 3))
    assert_close(load(tmp_path)[0](IMAGES), expected, rtol=1e-4, atol=1e-4)


def test_a_processor_that_cannot_be_run_is_read(tmp_path):
    save_model(tmp_path, "resnet", bare=True)
    save_processor(tmp_path, "ViTImageProcessor", do_normalize=False, size="no size")
    description = load(tmp_path)[1]
    assert (description["mean"], description["std"]) == ([0] * 3, [1] * 3)


@pytest.mark.parametrize("as_module", [False, True])
def test_a_masked_autoencoder_sees_the_whole_image(cli, folders, as_module):
    torch.manual_seed(0)
    shaken(transformers.ViTMAEModel(transformers.ViTMAEConfig(**VISION))).save_pretrained("mae")
    model = transformers.AutoModel.from_pretrained("mae") if as_module else "mae"
    brief = {"algorithm": "ERM", "n_epochs": 1, "steps_per_epoch": 2, "estimate": False}
    brief |= {"centre_share": 1}
    api.adapt("S", "T", "run", model=model, image_size=32, freeze_backbone=True, **brief)
    backbone = open_model(Path("run"))[0]
    whole = transformers.AutoModel.from_pretrained("mae", mask_ratio=0.0)
    pixels = torch.randn(2, 3, 32, 32)
    assert_close(backbone(pixels), whole(pixels).last_hidden_state[:, 0])
    assert torch.equal(backbone(pixels), backbone(pixels))
    assert not as_module or model.config.mask_ratio == 0.75


def test_a_stored_model_that_masked_still_does():
    config = json.loads(transformers.ViTMAEConfig(**VISION).to_json_string(use_diff=False))
    inputs = {"input": "image", "crop": 32, "mean": [0] * 3, "std": [1] * 3}
    backbone = rebuild_backbone({"library": "transformers", "config": config} | inputs)
    torch.manual_seed(0)
    found = backbone.eval()(IMAGES)
    torch.manual_seed(0)
    assert backbone.model(IMAGES / 255).last_hidden_state[:, 0].equal(found)
    assert backbone.model.config.mask_ratio == 0.75


def cutting_on_the_left(folder):
    save_model(folder, "bert")
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    settings["truncation_side"] = "left"
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return transformers.AutoTokenizer.from_pretrained(folder)


def tokens_of(description):
    return TokenViews(description["tokenizer"])([LONG], "plain")[0, :, 0].tolist()


@pytest.mark.parametrize("flags", ["", "--model_classes positive negative other"])
def test_a_long_text_is_cut_on_the_tokenizers_side(cli, tables, flags):
    expected = cutting_on_the_left(Path("left"))(LONG, truncation=True, max_length=6).input_ids
    cli(tables, BRIEF, "--model left --max_token_length 6", flags).ok()
    assert tokens_of(read_description(Path("run"))) == expected
    cli("export run --out folder").ok()
    exported = transformers.PreTrainedTokenizerFast.from_pretrained("folder")
    assert exported(LONG, truncation=True).input_ids == expected


def as_an_earlier_release_wrote(run):
    path = Path(run, "config.json")
    stored = json.loads(path.read_text())
    stored.pop("own_preprocessing", None)
    stored["config"].pop("own_preprocessing", None)
    path.write_text(json.dumps(stored))


@pytest.mark.parametrize("kind", ["image", "text"])
def test_an_earlier_run_of_adapt_resumes_with_the_inputs_that_it_had(cli, folders, tables, kind):
    flags = [tables, "--max_token_length 4"] if kind == "text" else [folders, "--image_size 32"]
    flags += [BRIEF, "--model own --keep_head False"]
    save_model(Path("own"), "bert" if kind == "text" else "resnet")
    cli(flags).ok()
    began = read_csv("run/predictions.csv")
    if kind == "text":  # settings that earlier releases did not read
        cutting_on_the_left(Path("own"))
    else:
        save_processor(Path("own"), "ViTImageProcessor", do_normalize=False, **SIZE)
    as_an_earlier_release_wrote("run")
    for _ in range(2):
        Path("run/summary.json").unlink()
        cli(flags, "--resume").ok()
        assert read_csv("run/predictions.csv") == began
    cli(flags, "--overwrite").ok()
    assert read_csv("run/predictions.csv") != began


def test_a_run_of_train_cuts_texts_as_it_did_when_it_began(cli, miniature):
    tokenizer = cutting_on_the_left(Path("left"))
    flags = "train --algorithm ERM -d amazon --model left --max_token_length 6", QUICK
    flags += ("--root_dir", miniature("amazon"))
    cli(*flags).ok()
    found = {"left": tokens_of(open_model(Path("logs")).description)}
    as_an_earlier_release_wrote("logs")
    found["right"] = tokens_of(open_model(Path("logs")).description)
    for tokenizer.truncation_side, tokens in found.items():
        assert tokens == tokenizer(LONG, truncation=True, max_length=6).input_ids
    Path("logs/summary.json").unlink()
    cli(*flags, "--resume").ok()
    assert tokens_of(open_model(Path("logs")).description) == found["right"]
