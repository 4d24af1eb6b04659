"""Sends data sets to loader workers, and labels back, however the workers were started.

Torch sends a tensor to another process as shared memory, which holds a file open on both sides for
as long as the tensor lives. Detection has two small tensors for each image, and would run out of
file handles. So small tensors are sent as copies.
"""

import io
import multiprocessing
import pickle
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch
from joblib import cpu_count
from PIL import ImageFile
from torch import Tensor
from torch.utils.data import Dataset, get_worker_info

from wilds_icon.errors import UserError
from wilds_icon.runtime import processes

SHARED_FROM_BYTES = 2**20
MOST_WORKERS = 8
# Returns the context in which a new worker imports the modules that its data set needs.
Importing = Callable[[], AbstractContextManager[Any]]
# Functions that have changed this process, and so must run in a worker that is not forked.
WORKER_SET_UP: set[Callable[[], None]] = set()


def default_workers() -> int:
    """Choose how many workers feed a GPU. The loaders of the two domains share the cores.

    A worker of joblib's or of a `multiprocessing.Pool` gets none, since it cannot start any.
    """
    methods = None, *multiprocessing.get_all_start_methods()
    in_joblib = multiprocessing.get_start_method(allow_none=True) not in methods
    if in_joblib or multiprocessing.current_process().daemon:
        return 0
    return min(max(cpu_count() // (2 * processes.count()), 1), MOST_WORKERS)


class _CopyingPickler(ForkingPickler):
    """Pickles small tensors as copies, and all else as multiprocessing does."""

    def reducer_override(self, value: Any) -> Any:
        is_small = type(value) is Tensor and value.nbytes < SHARED_FROM_BYTES
        if is_small and value.dtype != torch.bfloat16:  # which NumPy lacks
            return _as_tensor, (value.numpy(force=True),)
        return NotImplemented


def _as_tensor(array: np.ndarray) -> Tensor:
    return torch.from_numpy(array)


def _pickled(value: Any) -> bytes:
    file = io.BytesIO()
    _CopyingPickler(file).dump(value)
    return file.getvalue()


class _CopiedList(list[Any]):
    """Arrives in another process as a plain list, with copies of its small tensors."""

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (_pickled(list(self)),)


def labels_to_send(labels: Any) -> Any:
    """Wrap a batch's labels so that a worker can send them without opening a file for each."""
    in_worker = get_worker_info() is not None
    return _CopiedList(labels) if in_worker and isinstance(labels, list) else labels


@dataclass(frozen=True)
class _SentDataset(Dataset[Any]):
    """Arrives in a worker as the data set itself, after the settings that a fork would inherit."""

    dataset: Any
    importing: Importing

    def __len__(self) -> int:
        return len(self.dataset)

    def __reduce__(self) -> tuple[Any, ...]:
        try:
            pickled = _pickled(self.dataset)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise UserError(
                f"The data cannot be sent to loader workers that are not forked: {error}. Give "
                f"--loader_kwargs num_workers=0 --unlabeled_loader_kwargs num_workers=0, or to "
                f"`adapt` --workers 0."
            ) from error
        sharing = torch.multiprocessing.get_sharing_strategy()
        inherited = sharing, ImageFile.LOAD_TRUNCATED_IMAGES, list(WORKER_SET_UP)
        return _receive, (pickled, self.importing, *inherited)


def _receive(
    pickled: bytes,
    importing: Importing,
    sharing: str,
    truncated_images: bool,
    set_up: list[Callable[[], None]],
) -> Any:
    """Unpickle a data set in a new worker, after the set-up that a forked one would inherit."""
    for function in set_up:
        function()
    torch.multiprocessing.set_sharing_strategy(sharing)
    ImageFile.LOAD_TRUNCATED_IMAGES = truncated_images
    with importing():
        return pickle.loads(pickled)


def dataset_to_send(
    dataset: Any, loader_kwargs: Mapping[str, Any], importing: Importing = nullcontext
) -> Any:
    """Return the data set, wrapped for sending if the loader's workers will not be forked."""
    if not loader_kwargs.get("num_workers"):
        return dataset
    context = loader_kwargs.get("multiprocessing_context") or multiprocessing
    method = context if isinstance(context, str) else context.get_start_method()
    return dataset if method == "fork" else _SentDataset(dataset, importing)
