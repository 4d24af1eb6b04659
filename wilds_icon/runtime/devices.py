"""Moves batches between devices."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from accelerate.utils import send_to_device

from wilds_icon.runtime import processes


def to_device(values: Any, device: torch.device | str) -> Any:
    """Copy a tensor or a graph, or lists and dictionaries of them, to a device.

    Only a copy to CUDA returns before it is done. On MPS such a copy may read memory that has
    been freed by then, and a copy to the CPU may be read before it has arrived.
    """
    return send_to_device(values, device, non_blocking=torch.device(device).type == "cuda")


def default_device() -> torch.device:
    """Return the GPU that "cuda" means if there is one, and else the CPU."""
    return processes.require_usable(torch.device("cuda" if torch.cuda.is_available() else "cpu"))


@contextmanager
def default_torch_settings() -> Iterator[None]:
    """Have gradients and float32 within the block, whatever the calling program has set."""
    dtype = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        with torch.inference_mode(False), torch.enable_grad():
            yield
    finally:
        torch.set_default_dtype(dtype)


def native_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def uses_bfloat16(precision: str, device: torch.device) -> bool:
    return precision == "bf16" or (precision == "auto" and native_bfloat16(device))
