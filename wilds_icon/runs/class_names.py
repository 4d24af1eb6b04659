"""Embeds the classes' names with the run's backbone, where that can read them."""

import logging
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from wilds_icon.data.files.samples import class_key, listed
from wilds_icon.data.labels import NUMBER
from wilds_icon.errors import UserError
from wilds_icon.models.joint import embed_names
from wilds_icon.results.classifier import Classifier
from wilds_icon.settings.adapt import AdaptConfig
from wilds_icon.storage.earlier_runs import is_ours
from wilds_icon.storage.folder import MODEL_FILE, stored_flags

logger = logging.getLogger(__name__)


@torch.no_grad()
def name_embeddings(config: AdaptConfig, model: Classifier) -> Tensor | None:
    """Return an embedding for each class, or None if the names or the backbone are of no use."""
    about = model.description
    is_joint = about.get("pooling") == "joint" and "config" in about and not model.came_trained
    reads_names = is_joint or (about["input"] == "text" and not model.came_trained)
    if config.class_names is not None and not (reads_names and config.uses_names):
        raise UserError(
            "--class_names needs ICON's --recipe ensemble, and a backbone that reads words: one "
            "for texts, or for images one such as --model google/siglip-base-patch16-224."
        )
    if not (reads_names and config.uses_names):
        return None
    words = class_words(model.classes, config)
    if all(NUMBER.fullmatch(word) for word in words):
        return None
    if is_joint:
        if origin := about["config"].get("_name_or_path") or _first_model(config.model):
            return embed_names(origin, words)
        lacking = f"{config.model} has only the half of its image-text model that reads images"
        if config.class_names is not None:
            raise UserError(f"--class_names cannot be read: {lacking}. Give the whole as --model.")
        logger.info("Note: the classes' names are not read, since %s.", lacking)
        return None
    inputs, backbone = model.modality.inputs(words, about), model[0].eval()
    batches = (
        inputs.batch(np.array([row]), ["plain"], np.zeros(1, int)) for row in range(len(words))
    )
    return torch.cat([backbone(tokens) for (tokens,) in batches])


def is_sentence_encoder(model: str) -> bool:
    """Say whether `--model` is one of sentence-transformers', or a run that began with one."""
    first = _first_model(model) or model
    return first.startswith("sentence-transformers/") or Path(first, "modules.json").is_file()


def _first_model(model: str) -> str | None:
    """Follow `--model` back through earlier runs to a library's model. An export has no trail."""
    seen = set()
    while model not in seen and is_ours(path := Path(model)):
        seen.add(model)
        run = path.parent if path.name == MODEL_FILE else path
        model = (stored_flags(run) or {}).get("model", model)
    return None if model in seen else model


def class_words(classes: list[str], config: AdaptConfig) -> list[str]:
    """Put each class in words: those of `--class_names`, or else its name with spaces for `_`."""
    words = {} if config.class_names is None else _read(Path(config.class_names), classes, config)
    return [words.get(class_key(name)) or name.replace("_", " ") for name in classes]


def _read(path: Path, classes: list[str], config: AdaptConfig) -> dict[str, str]:
    from wilds_icon.data.files.tables import find_column, read_table, texts_of

    table = read_table(path, ["class", "words"], config.encoding)
    names, words = (
        texts_of(find_column(table, name, str(path), "the header class,words"))
        for name in ("class", "words")
    )
    if unknown := [name for name in names if class_key(name) not in map(class_key, classes)]:
        raise UserError(f"{path} names {listed(unknown)}, and the classes are: {listed(classes)}.")
    return {class_key(name): text.strip() for name, text in zip(names, words, strict=True)}
