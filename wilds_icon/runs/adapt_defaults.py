"""The defaults of `--recipe ensemble` that depend on the machine or on the data."""

import logging
import re
from collections.abc import Sequence
from dataclasses import replace

import torch
from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

from wilds_icon.data.own_data import OwnData
from wilds_icon.runs.class_names import is_sentence_encoder
from wilds_icon.settings.adapt import AdaptConfig
from wilds_icon.storage.adapt_folder import AdaptFolder

MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
READ_TEXTS, READ_CHARACTERS = 500, 1000
# English prose has about half of these commonest words, and other languages under a tenth.
LEAST_ENGLISH = 0.2
logger = logging.getLogger(__name__)


def suited_to(config: AdaptConfig, data: OwnData) -> AdaptConfig:
    """Freeze the backbone if there is no GPU, and choose a multilingual one if texts need it.

    A sentence encoder reads no class names unless it is asked to. A resumed run feeds its model
    as it did when it began.
    """
    if config.resume and AdaptFolder(config).predates_own_preprocessing:
        config = replace(config, own_preprocessing=False)
    if config.may_freeze and not torch.cuda.is_available():
        logger.info(
            "Note: there is no GPU, so the backbone is frozen, which takes minutes and not hours. "
            "--freeze_backbone False fine-tunes it."
        )
        config = replace(config, freeze_backbone=True)
    is_open = config.recipe == "ensemble" and config.input == "text" and "model" not in config.given
    if is_open and not all(is_english(domain.contents) for domain in (data.source, data.target)):
        logger.info("Note: not all the texts are English prose, so the model is %s.", MULTILINGUAL)
        config = replace(config, model=MULTILINGUAL)
    is_asked = "use_names" in config.given or config.class_names is not None
    if config.input == "text" and not is_asked and is_sentence_encoder(config.model):
        config = replace(config, use_names=False)  # docs/results.md has what they cost it
    return config


def is_english(texts: Sequence[str]) -> bool:
    """Say whether nearly all of a sample of these texts have English's commonest words."""
    sample = texts[:: -(-len(texts) // READ_TEXTS)]
    worded = [re.findall(r"\w+", text[:READ_CHARACTERS].lower()) for text in sample]
    english = [
        sum(word in ENGLISH_STOP_WORDS for word in words) >= LEAST_ENGLISH * len(words)
        for words in worded
    ]
    return sum(english) >= 0.8 * len(english)
