"""Texts, from a column of a table. A sample's content is its text."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from wilds_icon.data.files.samples import Sample
from wilds_icon.data.modalities.base import Description, Modality
from wilds_icon.settings.adapt import AdaptConfig

if TYPE_CHECKING:
    from torch import Tensor, nn

    from wilds_icon.data.inputs import RawInputs

EXCERPT = 300


class Texts(Modality):
    name, form, default_model = "text", "a table of texts", "distilbert/distilbert-base-uncased"
    single_view, loads_slowly = True, False

    def recognises(self, path: Path) -> bool:
        return True

    def read(
        self, path: Path, text_column: str, label_column: str | None, *, labelled: bool
    ) -> list[Sample]:
        from wilds_icon.data.files.tables import read_texts

        return read_texts(path, text_column, label_column, labelled=labelled)

    def fingerprint(self, content: str) -> tuple[int, bytes]:
        """Texts go by length first, so that a batch of neighbours needs little padding."""
        return len(content), hashlib.sha256(content.encode(errors="replace")).digest()

    def load_backbone(self, config: AdaptConfig) -> tuple["nn.Module", Description]:
        from wilds_icon.models.hub import load_backbone

        most = config.max_token_length
        backbone, found = load_backbone(config.model, pretrained=config.pretrained, max_tokens=most)
        return backbone, found

    def inputs(
        self, contents: Sequence[str], description: Description, *, random_crop: bool = False
    ) -> "RawInputs":
        from wilds_icon.data.augment.tokens import TokenViews
        from wilds_icon.data.inputs import RawInputs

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
