"""Small folders, tables and models that stand for a user's own."""

import csv
from pathlib import Path

import numpy as np
import pandas as pd
from mini_wilds import save_image, sentence, stripes

CLASSES = ("Alarm_Clock", "Bike", "Desk_Lamp")
# A network with random weights tells these stripes apart.
TINY = "--model test_resnet --pretrained False --image_size 32 --precision fp32"
FROZEN = f"{TINY} --freeze_backbone --n_epochs 2 --steps_per_epoch 10"
# Fine-tuning, for tests of what a run does and not of what it learns.
TUNED = f"{TINY} --n_epochs 2 --steps_per_epoch 3 --batch_size 4 --head_first_steps 3"
WORDS = "[PAD] [UNK] good bad book oven the really today this was quite and so"


def write_domain(folder, domain, per_class=8):
    """Class folders of striped images. The domain sets their tint."""
    rng = np.random.default_rng(domain)
    for label, name in enumerate(CLASSES):
        for number in range(per_class):
            path = Path(folder, name, f"{domain}{label}{number:03d}.png")
            save_image(path, stripes(rng, (0, 1, 7)[label], domain), 32)
    return Path(folder)


def reviews(topic, count=40):
    rng = np.random.default_rng(len(topic) + ord(topic[0]))
    cues = [("good", "positive"), ("bad", "negative")] * (count // 2)
    return [(sentence(rng, cue, topic) + " so" * rng.integers(4), label) for cue, label in cues]


def write_table(path, rows, header=("text", "label"), **dialect):
    with Path(path).open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, **dialect).writerows([header, *rows])
    return Path(path)


def write_text_model(folder):
    """A one-layer DistilBERT with random weights and a dozen words."""
    import tokenizers
    import torch
    import transformers

    vocabulary = {word: number for number, word in enumerate(WORDS.split())}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "[UNK]"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    sizes = {"dim": 32, "hidden_dim": 32, "n_layers": 1, "n_heads": 2}
    torch.manual_seed(0)
    config = transformers.DistilBertConfig(vocab_size=len(vocabulary), **sizes)
    transformers.DistilBertModel(config).save_pretrained(folder)
    return folder


def write_distilbert(parent, **sizes):
    """Write a DistilBERT with random weights. A run that starts in `parent` loads it by name."""
    import torch
    import transformers

    folder = Path(parent, "distilbert-base-uncased")
    torch.manual_seed(0)
    transformers.DistilBertForMaskedLM(transformers.DistilBertConfig(**sizes)).save_pretrained(
        folder
    )
    words = f"{WORDS} [CLS] [SEP] [MASK]".split()
    (folder / "vocab.txt").write_text("\n".join(words))
    return folder


def read_csv(path):
    with Path(path).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def parts(count, seed, faulty=0.5):
    """Ten noisy readings of parts, of which five tell the faulty ones. 87% right is the best."""
    rng = np.random.default_rng(seed)
    labels = (rng.random(count) < faulty).astype(int)
    readings = rng.normal(size=(count, 10)) + np.outer(labels - 0.5, np.arange(10) < 5)
    return pd.DataFrame(readings).add_prefix("x"), labels


def measurements(count=150, drift=0.0, seed=0, noise=0.35):
    """A table of three classes, with four numbers and a category. `drift` shifts the numbers.

    By default the classes lie so far apart that no trees are tried, which saves a second a run.
    """
    rng, labels = np.random.default_rng(seed), np.arange(count) % 3
    numbers = 10 + 3 * np.eye(3, 4)[labels] + rng.normal(0, noise, (count, 4))
    table = pd.DataFrame(numbers + drift * np.array([1, 0, -0.5, 0.5]), columns=list("abcd"))
    return table.round(3).assign(
        site=rng.choice(["north", "south"], count), label=np.array(["ash", "elm", "oak"])[labels]
    )


def image_datasets(source, target):
    """Builds both data sets, and the hidden labels, from lists of samples."""
    from wilds_icon.adapting.settings import resolve_adapt
    from wilds_icon.data.samples import Listing
    from wilds_icon.modalities import modality_named
    from wilds_icon.pipeline import Listings, datasets_from

    config = resolve_adapt({}, modality_named("image"))
    return datasets_from(config, Listings(Listing.of(source), Listing.of(target)))
