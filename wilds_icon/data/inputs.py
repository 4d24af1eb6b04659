"""The inputs of a split, as the network takes them: raw samples, or features computed once."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import default_collate

from wilds_icon.method.config import View
from wilds_icon.runtime.seeds import seed_cpu

# Takes some decoded samples and the name of a view, and returns them as one batch in that view.
Views = Callable[[Sequence[Any], View], Any]


class Inputs(Protocol):
    """Anything that turns row numbers into a batch in each view."""

    def __len__(self) -> int: ...

    def batch(self, rows: np.ndarray, views: Sequence[View], seeds: np.ndarray) -> list[Any]:
        """Return these rows in each view. `seeds`, one for each row, decide the augmentation."""


@dataclass(frozen=True)
class RawInputs:
    """Samples that are decoded and augmented anew for each batch, and decoded once for all views.

    `contents` has what `decode` takes for each row, such as a path. With `one_by_one` each sample
    is augmented from its own seed. Otherwise the whole batch is augmented from the first.

    `augment` changes an image, given its content too, on its way to the strong view. With
    `augment_alone`, that view is otherwise the weak one.
    """

    contents: Any
    decode: Callable[[Any], Any]
    views: Views
    one_by_one: bool = False
    augment: Callable[[Any, Any], Any] | None = None
    augment_alone: bool = False

    def __len__(self) -> int:
        return len(self.contents)

    def batch(self, rows: np.ndarray, views: Sequence[View], seeds: np.ndarray) -> list[Any]:
        if not self.one_by_one:
            return self._augmented(rows, views, seeds[0])
        samples = [self._augmented([row], views, x) for row, x in zip(rows, seeds, strict=True)]
        return [join(view) for view in zip(*samples, strict=True)]

    def plain(self, row: int) -> Any:
        """Return one row as a batch, with no augmentation."""
        return self.batch(np.array([row]), ["plain"], np.zeros(1, int))[0]

    def _augmented(self, rows: Any, views: Sequence[View], seed: int) -> list[Any]:
        seed_cpu(int(seed))
        contents = [self.contents[row] for row in rows]
        decoded = [self.decode(content) for content in contents]
        return [self._view(contents, decoded, view) for view in views]

    def _view(self, contents: Sequence[Any], decoded: Sequence[Any], view: View) -> Any:
        if view == "strong" and self.augment is not None:
            decoded = list(map(self.augment, contents, (x.convert("RGB") for x in decoded)))
        return self.views(decoded, "weak" if view == "strong" and self.augment_alone else view)


@dataclass(frozen=True)
class FrozenInputs:
    """Features of a frozen backbone, (views, rows, width).

    The first view is the plain one, which also serves as the weak one. The others are strong.
    """

    features: Tensor

    def __len__(self) -> int:
        return self.features.shape[1]

    def batch(self, rows: np.ndarray, views: Sequence[View], seeds: np.ndarray) -> list[Tensor]:
        strong = 1 + seeds.astype(np.int64) % max(len(self.features) - 1, 1)
        return [self.features[strong if view == "strong" else 0, rows] for view in views]


class TokenViews:
    """Tokenises texts, alike in every view: (batch, tokens, 2), each token's id and its mask.

    `tokenizer` is the JSON of a tokeniser that truncates. A batch is padded to its longest text.
    """

    def __init__(self, tokenizer: str) -> None:
        from tokenizers import Tokenizer

        self.tokenizer = Tokenizer.from_str(tokenizer)

    def __call__(self, texts: Sequence[str], view: View) -> Tensor:
        return pad_sequence([self._tokens(text) for text in texts], batch_first=True)

    def _tokens(self, text: str) -> Tensor:
        # A lone surrogate, which JSON can hold, is no character. An empty text still gets a token.
        numbers = self.tokenizer.encode(text.encode(errors="replace").decode()).ids or [0]
        return torch.tensor([[number, 1] for number in numbers])


def stack(samples: Sequence[Any]) -> Any:
    """Make a batch of single inputs. The labels that OGB's graphs carry are dropped."""
    if not hasattr(samples[0], "edge_index"):
        return default_collate(list(samples))
    graphs = [copy(graph) for graph in samples]
    for graph in graphs:
        graph.y = None
    return join(graphs)


def join(batches: Sequence[Any]) -> Any:
    """Join batches into one, in order."""
    if isinstance(batches[0], Tensor):
        if len({batch.shape[1:] for batch in batches}) > 1:  # texts, each padded to its longest
            return pad_sequence([row for batch in batches for row in batch], batch_first=True)
        return torch.cat(list(batches))
    if isinstance(batches[0], list):
        return [entry for batch in batches for entry in batch]
    from torch_geometric.data import Batch

    return Batch.from_data_list(list(batches))


def take(table: Any, rows: Any) -> Any:
    """Return some rows of a tensor or of a list, or None if `table` is None."""
    if table is None:
        return None
    return [table[row] for row in rows] if isinstance(table, list) else table[rows]
