"""Tiny classifiers with random weights that stand for a user's own fine-tuned ones."""

import json

import numpy as np
import timm
import tokenizers
import torch
import transformers
from PIL import Image
from timm.models._hub import save_for_hf

NAMES = ["owl", "cat", "dog"]
MEAN, STD = [0.4, 0.5, 0.6], [0.2, 0.3, 0.25]
TEXTS = ["good", "the book was really bad today", "quite good and so " * 20]
WORDS = "! [UNK] [PAD] [CLS] [SEP] good bad book the really today this was quite and so"
SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
VISION = SIZES | {"image_size": 32, "patch_size": 16}
TOKENS = {"vocab_size": 16, "pad_token_id": 2}
IMAGE_MODELS = {
    "vit": VISION,
    "dinov2": VISION,
    "resnet": {"embedding_size": 4, "hidden_sizes": [8], "depths": [1]},
    "convnext": {"num_stages": 2, "hidden_sizes": [4, 8], "depths": [1, 1]},
    "swin": {"image_size": 32, "embed_dim": 8, "depths": [1], "num_heads": [2], "window_size": 4},
}
TEXT_MODELS = {
    "bert": SIZES | TOKENS,
    "distilbert": TOKENS | {"dim": 8, "hidden_dim": 8, "n_layers": 1, "n_heads": 2},
    "roberta": SIZES | TOKENS,
    "gpt2": TOKENS | {"n_embd": 8, "n_layer": 1, "n_head": 2, "bos_token_id": 3, "eos_token_id": 4},
}
TIMM_MODELS = {"test_resnet": {}, "test_vit": {"depth": 1, "img_size": 32}, "test_convnext": {}}


def shaken(model):
    """Move every weight and statistic, since some start at 0 or 1 and would hide a mistake."""
    with torch.no_grad():
        for key, tensor in model.state_dict().items():
            if key.endswith("running_var"):
                tensor += torch.rand_like(tensor)
            elif tensor.is_floating_point():
                tensor += torch.randn_like(tensor) * (0.2 if tensor.numel() < 1000 else 0.03)
    return model.eval()


def save_model(folder, kind, *, bare=False, **settings):
    """Save a classifier of NAMES, or its bare backbone, with its preprocessing, and return it."""
    torch.manual_seed(0)
    if kind in TIMM_MODELS:
        arguments = TIMM_MODELS[kind]
        model = shaken(timm.create_model(kind, num_classes=0 if bare else 3, **arguments))
        model.pretrained_cfg |= {"mean": MEAN, "std": STD, "input_size": (3, 32, 32)}
        model.pretrained_cfg |= {"crop_pct": 0.875}
        labels = {} if bare else {"label_names": NAMES} | settings
        save_for_hf(model, folder, labels, arguments, safe_serialization=True)
        return model
    own = (IMAGE_MODELS | TEXT_MODELS).get(kind, {}) | {"id2label": dict(enumerate(NAMES))}
    config = transformers.AutoConfig.for_model(kind, **own | settings)
    auto = transformers.AutoModelForSequenceClassification
    if kind in IMAGE_MODELS or "image_size" in settings:
        auto = transformers.AutoModelForImageClassification
    model = shaken((transformers.AutoModel if bare else auto).from_config(config))
    model.save_pretrained(folder)
    if auto is transformers.AutoModelForImageClassification:
        save_processor(folder, "ViTImageProcessor", size={"height": 32, "width": 32})
    else:
        save_tokenizer(folder)
    return model


def save_processor(folder, kind, **settings):
    own = {"image_processor_type": kind, "image_mean": MEAN, "image_std": STD}
    (folder / "preprocessor_config.json").write_text(json.dumps(own | settings))


def save_tokenizer(folder):
    """Token 0 is an ordinary one, as in GPT-2, so our padding is not the model's."""
    vocabulary = {word: number for number, word in enumerate(WORDS.split())}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "[UNK]"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.post_processor = tokenizers.processors.BertProcessing(("[SEP]", 4), ("[CLS]", 3))
    wrapper = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="[PAD]")
    wrapper.save_pretrained(folder)


def size_for(kind):
    return None if kind in TEXT_MODELS else 32


def save_photos(folder):
    """Write two images that are not square, and return their paths."""
    rng, paths = np.random.default_rng(0), [folder / "wide.png", folder / "tall.png"]
    for path, size in zip(paths, [(90, 50), (30, 70)], strict=True):
        coarse = Image.fromarray(rng.integers(256, size=(8, 8, 3), dtype=np.uint8))
        coarse.resize(size, Image.Resampling.BICUBIC).save(path)
    return paths
