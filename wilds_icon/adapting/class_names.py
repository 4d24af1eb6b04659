"""Embeds the classes' names with the run's backbone, where that can read them."""

import logging
from pathlib import Path

import torch
from torch import Tensor

from wilds_icon.config.adapt import AdaptConfig
from wilds_icon.data.modality import Modality
from wilds_icon.data.readers.cells import find_column, is_plain_number, texts_of
from wilds_icon.data.readers.tables import read_table
from wilds_icon.data.samples import class_key
from wilds_icon.errors import UserError, listed
from wilds_icon.models.model import Model
from wilds_icon.runs.earlier_runs import library_model

logger = logging.getLogger(__name__)


@torch.no_grad()
def name_embeddings(
    config: AdaptConfig, modality: Modality, model: Model, *, has_trained_head: bool
) -> Tensor | None:
    """Return an embedding for each class, or None if the names or the backbone are of no use."""
    reads_names = modality.reads_words(model.description) and not has_trained_head
    if config.class_names is not None and not (reads_names and config.uses_names):
        raise UserError(
            "--class_names needs ICON's --recipe ensemble, and a backbone that reads words: one "
            "for texts, or for images one such as --model google/siglip-base-patch16-224."
        )
    if not (reads_names and config.uses_names):
        return None
    words = class_words(model.classes, config.class_names, config.encoding)
    if all(is_plain_number(word) for word in words):
        return None
    origin = library_model(config.model)
    if (found := modality.embed_words(words, model[0], model.description, origin)) is None:
        lacking = f"{config.model} has only the half of its image-text model that reads images"
        if config.class_names is not None:
            raise UserError(f"--class_names cannot be read: {lacking}. Give the whole as --model.")
        logger.info("Note: the classes' names are not read, since %s.", lacking)
    return found


def class_words(classes: list[str], path: str | None, encoding: str | None) -> list[str]:
    """Put each class in words: those of `--class_names`, or else its name with spaces for `_`."""
    words = {} if path is None else _read(Path(path), classes, encoding)
    return [words.get(class_key(name)) or name.replace("_", " ") for name in classes]


def _read(path: Path, classes: list[str], encoding: str | None) -> dict[str, str]:

    table = read_table(path, ["class", "words"], encoding)
    names, words = (
        texts_of(find_column(table, name, str(path), "the header class,words"))
        for name in ("class", "words")
    )
    if unknown := [name for name in names if class_key(name) not in map(class_key, classes)]:
        raise UserError(f"{path} names {listed(unknown)}, and the classes are: {listed(classes)}.")
    return {class_key(name): text.strip() for name, text in zip(names, words, strict=True)}
