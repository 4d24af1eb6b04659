"""Runs a checkout's own algorithms on the GPUs that `--device` names."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from torch import Tensor, nn

VISIBLE = "CUDA_VISIBLE_DEVICES"


@contextmanager
def on_gpus(numbers: Sequence[int]) -> Iterator[None]:
    """Within the block, `DataParallel` shares a batch among these of the visible GPUs.

    WILDS chooses them by setting CUDA_VISIBLE_DEVICES, but only after CUDA has read it. The
    variable is put back afterwards, since any process started later would obey it.
    """
    build, visible = nn.DataParallel.__init__, os.environ.get(VISIBLE)

    def build_on_gpus(
        parallel: Any, module: nn.Module, device_ids: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        build(parallel, module, device_ids or list(numbers), *args, **kwargs)
        parallel.needs_y = getattr(module, "needs_y", False)  # WILDS reads it from the wrapper
        parallel.register_state_dict_post_hook(_drop_wrapper_from_keys)

    try:
        with patch.object(nn.DataParallel, "__init__", build_on_gpus):
            yield
    finally:
        os.environ.pop(VISIBLE, None)
        if visible is not None:
            os.environ[VISIBLE] = visible


def _drop_wrapper_from_keys(_: nn.Module, state: dict[str, Tensor], prefix: str, *__: Any) -> None:
    """Name the weights as on one GPU, so that a checkpoint loads on any number of them."""
    wrapped = f"{prefix}module."
    for key in [key for key in state if key.startswith(wrapped)]:
        state[prefix + key.removeprefix(wrapped)] = state.pop(key)
