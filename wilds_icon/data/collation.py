"""Batches of any kind: tensors, graphs, and lists with one entry for each image."""

from collections.abc import Sequence
from copy import copy
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import default_collate


def stack(samples: Sequence[Any]) -> Any:
    """Make a batch of single inputs. The labels that OGB's graphs carry are left behind."""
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
    """Return some rows of a tensor or of a list, or None where there is no table."""
    if table is None:
        return None
    return [table[row] for row in rows] if isinstance(table, list) else table[rows]
