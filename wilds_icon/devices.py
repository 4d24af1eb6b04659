"""Moves batches between devices."""

from typing import Any

import torch
from accelerate.utils import send_to_device


def to_device(values: Any, device: torch.device | str) -> Any:
    """Copy a tensor or a graph, or lists and dictionaries of them, to a device.

    Only a copy to CUDA returns before it is done. On MPS such a copy may read memory that has
    been freed by then, and a copy to the CPU may be read before it has arrived.
    """
    return send_to_device(values, device, non_blocking=torch.device(device).type == "cuda")
