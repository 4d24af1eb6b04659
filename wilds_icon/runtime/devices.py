"""Chooses a device and a precision, checks that a GPU works, and moves batches between devices."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from accelerate.utils import send_to_device
from torch import nn

from wilds_icon.errors import UserError


def to_device(values: Any, device: torch.device | str) -> Any:
    """Copy a tensor or a graph, or lists and dictionaries of them, to a device.

    Only a copy to CUDA returns before it is done. On MPS such a copy may read memory that has
    been freed by then, and a copy to the CPU may be read before it has arrived.
    """
    return send_to_device(values, device, non_blocking=torch.device(device).type == "cuda")


def default_device() -> torch.device:
    """Return the GPU that "cuda" means if there is one, and else the CPU."""
    return require_usable(torch.device("cuda" if torch.cuda.is_available() else "cpu"))


def require_usable(device: torch.device) -> torch.device:
    """Return the device, or refuse a GPU on which this torch cannot compute.

    Torch calls a GPU available even if it has no code for it, and cuDNN and cuBLAS each support
    their own list of GPUs. So this tries all three.
    """
    if device.type == "cuda":
        try:
            ones = torch.ones(1, 1, 2, 2, device=device)
            nn.functional.conv2d(ones @ ones, ones).sum().item()
        except (RuntimeError, torch.cuda.DeferredCudaCallError) as error:
            raise UserError(_why_unusable(device, error)) from error
    return device


def _why_unusable(device: torch.device, error: Exception) -> str:
    name, reason = str(device), str(error).strip().partition("\n")[0].rstrip(".")
    with suppress(RuntimeError, torch.cuda.DeferredCudaCallError):
        major, minor = torch.cuda.get_device_capability(device)
        name = f"{torch.cuda.get_device_name(device)} ({device}, sm_{major}{minor})"
    if "out of memory" in reason or "ALLOC_FAILED" in reason or "busy" in reason:
        remedy = "Another program may be using it. Choose another with CUDA_VISIBLE_DEVICES"
    else:
        built_for = " ".join([f"CUDA {torch.version.cuda}", *torch.cuda.get_arch_list()])
        remedy = (
            f"It was built for {built_for}. Install a torch that suits this GPU and its driver "
            f"(https://pytorch.org/get-started/locally)"
        )
    return (
        f"torch {torch.__version__} cannot use the GPU {name}: {reason}. {remedy}, or run on the "
        f'CPU with CUDA_VISIBLE_DEVICES="".'
    )


@contextmanager
def default_torch_settings() -> Iterator[None]:
    """Compute with gradients and in float32 within the block, whatever the caller has set."""
    dtype = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        with torch.inference_mode(False), torch.enable_grad():
            yield
    finally:
        torch.set_default_dtype(dtype)


def native_bfloat16(device: torch.device) -> bool:
    """Say whether the device computes in bfloat16 without emulating it."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def uses_bfloat16(precision: str, device: torch.device) -> bool:
    return precision == "bf16" or (precision == "auto" and native_bfloat16(device))


def has_onednn() -> bool:
    """Say whether oneDNN is switched on, and has vector code for this x86 processor."""
    is_on = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    return bool(is_on) and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


def images_at_once(images: torch.Tensor, cpu_pixels: int) -> int:
    """Say how many of a batch's images to process together: all on a GPU, and a few on a CPU."""
    return max(cpu_pixels // images[0, 0].numel(), 1) if images.is_cpu else len(images)
