"""Texts, from a column of a table. A sample's content is its text."""

import hashlib
import logging
import re
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from wilds_icon.config.adapt import AdaptConfig, ModelOptions
from wilds_icon.config.reading import ReadOptions
from wilds_icon.data.modality import Description, Modality
from wilds_icon.data.readers.user_data import UserData
from wilds_icon.data.samples import Listing

if TYPE_CHECKING:
    from torch import Tensor, nn

    from wilds_icon.data.inputs import RawInputs
    from wilds_icon.models.splitting import Parts

EXCERPT = 300
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
READ_TEXTS, READ_CHARACTERS = 500, 1000
# English prose has about half of these commonest words, and other languages under a tenth.
LEAST_ENGLISH = 0.2
logger = logging.getLogger(__name__)


class Texts(Modality):
    name, form, default_model = "text", "a table of texts", "distilbert/distilbert-base-uncased"
    single_view, loads_slowly, reads_any_table = True, False, True
    pass_size = 128  # which `infer` sorts by length, and runs in parts on a CPU
    own_flags = ("text_column", "max_token_length")

    def claims(self, data: UserData) -> bool:
        if not data.is_table:
            return data.path is None and isinstance(data.unpacked.inputs[0], str | PathLike)
        if data.options.feature_columns:
            return False
        if (first := data.first_rows) is None:
            return Path(data.name).suffix.lower() not in (".npy", ".npz")
        from wilds_icon.data.readers.table_listing import has_text_column

        return has_text_column(first, data.options)

    def list_samples(self, data: UserData, *, labelled: bool) -> Listing:
        from wilds_icon.data.readers.table_listing import text_contents

        return data.list_rows(text_contents, labelled=labelled)

    def survey(
        self, source: Any, target: Any, reading: ReadOptions, where: str, stored: Description
    ) -> Description:
        return {"text_column": reading.text_column}

    def fingerprint(self, content: str) -> tuple[int, bytes]:
        """Texts go by length first, so that a batch of neighbours needs little padding."""
        return len(content), hashlib.sha256(content.encode(errors="replace")).digest()

    def defaults_for(
        self, config: AdaptConfig, contents: Sequence[Sequence[str]], library_model: str
    ) -> dict[str, Any]:
        """Choose a multilingual model if the texts need one. A sentence encoder reads no names."""
        chosen: dict[str, Any] = {}
        is_open = config.recipe == "ensemble" and "model" not in config.given
        if is_open and not all(map(is_english, contents)):
            logger.info(
                "Note: not all the texts are English prose, so the model is %s.", MULTILINGUAL
            )
            chosen["model"] = library_model = MULTILINGUAL
        is_asked = "use_names" in config.given or config.class_names is not None
        if not is_asked and _is_sentence_encoder(library_model):
            chosen["use_names"] = False  # docs/benchmarks.md has what they cost it
        return chosen

    def load_backbone(self, config: ModelOptions) -> tuple["nn.Module", Description]:
        from wilds_icon.models.loading import load_backbone

        most = config.max_token_length
        return load_backbone(config.model, pretrained=config.pretrained, max_tokens=most)

    def saved_classes(self, config: ModelOptions) -> list[str] | None:
        from wilds_icon.models.loading import saved_classes

        return saved_classes(config.model)

    def open_model(self, config: ModelOptions, *, new_head: bool) -> "Parts":
        from wilds_icon.models.loading import load_classifier_parts

        sizes: Any = {"image_size": None, "max_tokens": config.max_token_length}
        return load_classifier_parts(
            config.model, pretrained=config.pretrained, new_head=new_head, **sizes
        )

    def split_module(self, config: ModelOptions) -> "Parts":
        from wilds_icon.models.loading import module_parts

        return module_parts(config.module, image_size=None, max_tokens=config.max_token_length)

    def reads_words(self, description: Description) -> bool:
        return True

    def embed_words(
        self, words: list[str], backbone: "nn.Module", description: Description, origin: str | None
    ) -> "Tensor":
        import torch

        inputs = self.inputs(words, description)
        return torch.cat([backbone.eval()(inputs.plain(row)) for row in range(len(words))])

    def inputs(
        self, contents: Sequence[str], description: Description, *, random_crop: bool = False
    ) -> "RawInputs":
        from wilds_icon.data.inputs import RawInputs, TokenViews

        return RawInputs(contents, str, TokenViews(description["tokenizer"]))

    def preview(self, content: str) -> dict[str, str]:
        return {"text": content[:EXCERPT] + "..." * (len(content) > EXCERPT)}

    def onnx_signature(
        self, model: "nn.Module", description: Description
    ) -> tuple["nn.Module", dict[str, "Tensor"], dict[int, str]]:
        import torch

        from wilds_icon.models.text import TakingTokens

        examples = {name: torch.ones(2, 4).long() for name in ("input_ids", "attention_mask")}
        examples["attention_mask"][0, -1] = 0
        return TakingTokens(model).eval(), examples, {0: "batch", 1: "tokens"}


def is_english(texts: Sequence[str]) -> bool:
    """Say whether nearly all of a sample of these texts have English's commonest words."""
    from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

    sample = texts[:: -(-len(texts) // READ_TEXTS)]
    worded = [re.findall(r"\w+", text[:READ_CHARACTERS].lower()) for text in sample]
    english = [
        sum(word in ENGLISH_STOP_WORDS for word in words) >= LEAST_ENGLISH * len(words)
        for words in worded
    ]
    return sum(english) >= 0.8 * len(english)


def _is_sentence_encoder(model: str) -> bool:
    return model.startswith("sentence-transformers/") or Path(model, "modules.json").is_file()
