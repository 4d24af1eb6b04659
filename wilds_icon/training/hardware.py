"""The device and the precision."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from wilds_icon import processes
from wilds_icon.errors import UserError
from wilds_icon.settings.train import TrainConfig


def claim_device(config: TrainConfig) -> None:
    """Make "cuda" mean the first GPU of `--device`, or refuse a launch that cannot work."""
    if processes.launched_as_several():
        if config.loop == "wilds":
            raise UserError("WILDS' loop runs in one process. For several, use --loop builtin.")
        if config.device != (0,):
            raise UserError("Each process takes the GPU of its local rank. Leave out --device.")
        processes.connect()
        return
    count = torch.cuda.device_count()
    if max(config.device) >= max(count, 1):
        raise UserError(f"--device {max(config.device)} does not exist: there are {count} GPUs.")
    for index in config.device if count else ():
        processes.require_usable(torch.device("cuda", index))
    if count:
        torch.cuda.set_device(config.device[0])


def default_device() -> torch.device:
    """Return the GPU that "cuda" means if there is one, and else the CPU."""
    return processes.require_usable(torch.device("cuda" if torch.cuda.is_available() else "cpu"))


@contextmanager
def usual_torch() -> Iterator[None]:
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
