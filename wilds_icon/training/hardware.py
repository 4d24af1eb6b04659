"""The device, the precision and the seeds."""

import os
import random

import numpy as np
import torch

from wilds_icon.config import TrainConfig
from wilds_icon.errors import UserError


def require_one_process() -> None:
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise UserError("Training runs in one process. Start it without torchrun or accelerate.")


def claim_device(config: TrainConfig) -> None:
    """Make `--device` the GPU that "cuda" means, or refuse a launch that cannot work."""
    require_one_process()
    count = torch.cuda.device_count()
    if max(config.device) >= max(count, 1):
        raise UserError(f"--device {max(config.device)} does not exist: there are {count} GPUs.")
    if count and len(config.device) == 1:
        torch.cuda.set_device(config.device[0])


def native_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def uses_bfloat16(precision: str, device: torch.device) -> bool:
    return precision == "bf16" or (precision == "auto" and native_bfloat16(device))


def seed_stage(seed: int, *stage: int) -> None:
    """Seed every generator for one stage of a run, whatever was drawn before it.

    With a seed for each epoch, both loops draw the same batches, and so does a resumed run.
    """
    value = int(np.random.SeedSequence(seed, spawn_key=stage).generate_state(1)[0])
    random.seed(value)
    np.random.seed(value)
    torch.manual_seed(value)
    torch.backends.cudnn.benchmark = False
    torch.backends.cudnn.deterministic = True
