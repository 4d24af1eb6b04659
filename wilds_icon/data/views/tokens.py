"""The one view of texts: (batch, tokens, 2), each token's number and its mask."""

from collections.abc import Sequence

import torch
from tokenizers import Tokenizer
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from wilds_icon.method.config import View


class TokenViews:
    """`tokenizer` is the JSON of one that cuts texts itself. A batch is padded to its longest."""

    def __init__(self, tokenizer: str) -> None:
        self.tokenizer = Tokenizer.from_str(tokenizer)

    def __call__(self, texts: Sequence[str], view: View) -> Tensor:
        return pad_sequence([self._tokens(text) for text in texts], batch_first=True)

    def _tokens(self, text: str) -> Tensor:
        # A lone surrogate, which JSON can hold, is no character. An empty text still gets a token.
        numbers = self.tokenizer.encode(text.encode(errors="replace").decode()).ids or [0]
        return torch.tensor([[number, 1] for number in numbers])
