"""Gets a checkout's data and transforms into loader workers that are spawned, and not forked.

Such a worker imports this module, so it imports nothing from the checkout until asked to.
"""

import importlib
import pickle
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.nn import functional

from wilds_icon.data.inputs import Views
from wilds_icon.data.workers import dataset_to_send
from wilds_icon.method.config import View
from wilds_icon.runtime.overrides import patched
from wilds_icon.wilds.plugin.checkout import debuggers_optional


def view_of_one(views: Views, view: View, image: Tensor) -> Tensor:
    """Apply one of our views, which take a batch, to a single sample."""
    return views([image], view)[0]


def padded_tokens(views: Views, length: int, text: str) -> Tensor:
    """Tokenise one text to a fixed length, since WILDS' loaders stack their samples."""
    tokens = views([text], "plain")[0]
    return functional.pad(tokens, (0, 0, 0, length - len(tokens)))


@dataclass(frozen=True)
class _RebuiltTransform:
    """A transform that is pickled as the arguments of `initialize_transform` that made it."""

    transform: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __call__(self, *sample: Any) -> Any:
        return self.transform(*sample)

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, (self.args, self.kwargs)


def _rebuild(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    with debuggers_optional():
        return importlib.import_module("transforms").initialize_transform(*args, **kwargs)


def transform_to_send(
    transform: Any, name: str | None, config: Namespace, *args: Any, **kwargs: Any
) -> Any:
    """Wrap a transform that cannot be pickled, so that a worker builds it from its arguments.

    WILDS' transforms for text, poverty and rxrx1 are local functions.
    """
    try:
        pickle.dumps(transform)
    except (pickle.PicklingError, AttributeError, TypeError):
        return _RebuiltTransform(transform, (name, Namespace(**vars(config)), *args), kwargs)
    return transform


@contextmanager
def loaders_for_any_start_method() -> Iterator[None]:
    """Make the checkout's loaders send their data sets as ours do, within the block."""
    module = importlib.import_module("wilds.common.data_loaders")
    data_loader = module.DataLoader

    def build(dataset: Any, *args: Any, **kwargs: Any) -> Any:
        return data_loader(dataset_to_send(dataset, kwargs, debuggers_optional), *args, **kwargs)

    with patched(module, DataLoader=build):
        yield
