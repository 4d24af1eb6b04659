"""DistilBERT as a backbone. Inputs are (batch, tokens, 2): each token's number and its mask."""

from typing import Any

import torch
from torch import Tensor, nn

DISTILBERT = "distilbert-base-uncased"


class TextBackbone(nn.Module):
    """Returns the first token's features. Its weights have the keys of transformers' classifier.

    That classifier, and so WILDS' ERM, has a hidden layer before its last. ICON has none.
    """

    def __init__(self, encoder: Any) -> None:
        super().__init__()
        self.distilbert = encoder
        self.pre_classifier: nn.Linear | None = None
        self.dropout = nn.Dropout(encoder.config.seq_classif_dropout)

    @property
    def width(self) -> int:
        return self.distilbert.config.dim

    def set_hidden_layer(self, wanted: bool) -> None:
        if not wanted:
            self.pre_classifier = None
        elif self.pre_classifier is None:
            self.pre_classifier = nn.Linear(self.width, self.width, device=self.distilbert.device)

    def forward(self, tokens: Tensor) -> Tensor:
        if not torch.onnx.is_in_onnx_export():  # where the length must stay free
            tokens = tokens[:, : int(tokens[..., 1].sum(1).max())]
        numbers, mask = tokens.unbind(2)
        # A checkout's featurizer overrides `__call__`, and keeps transformers' `forward`.
        features = self.distilbert.forward(input_ids=numbers, attention_mask=mask)[0][:, 0]
        if self.pre_classifier is None:
            return features
        return self.dropout(self.pre_classifier(features).relu())


class TakingTokens(nn.Module):
    """Wraps a model of texts so that it takes the two inputs that tokenisers give."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        return self.model(torch.stack([input_ids, attention_mask], dim=2))
