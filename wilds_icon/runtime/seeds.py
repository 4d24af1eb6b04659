"""Seeds the random generators. Each stage of a run has its own seed, independent of the others."""

import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch


def stage_seeds(count: int, seed: int, *stage: int) -> np.ndarray:
    """Derive `count` seeds for one stage of a run. The first is the same for any count."""
    return np.random.SeedSequence(seed, spawn_key=stage).generate_state(count)


def seed_cpu(value: int) -> None:
    """Seed the generators that augmentations draw from."""
    random.seed(value)
    np.random.seed(value)
    torch.default_generator.manual_seed(value)


def seed_stage(seed: int, *stage: int) -> None:
    """Seed every generator for one stage of a run, whatever was drawn before it.

    With a seed for each batch and step, both loops draw the same, and so does a resumed run.
    """
    value = int(stage_seeds(1, seed, *stage)[0])
    seed_cpu(value)
    if torch.cuda.is_initialized():  # not so in a loader worker
        torch.cuda.manual_seed(value)
    elif torch.backends.mps.is_available() and torch.utils.data.get_worker_info() is None:
        torch.mps.manual_seed(value)
    torch.backends.cudnn.benchmark = False
    torch.backends.cudnn.deterministic = True


@contextmanager
def keeping_random_state() -> Iterator[None]:
    """Put back every generator and cuDNN flag that `seed_stage` sets, however the block ends."""
    cudnn = torch.backends.cudnn
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state(legacy=False))
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        if torch.cuda.is_available():
            stack.callback(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())
        if torch.backends.mps.is_available():
            stack.callback(torch.mps.set_rng_state, torch.mps.get_rng_state())
        for flag in ("benchmark", "deterministic"):
            stack.callback(setattr, cudnn, flag, getattr(cudnn, flag))
        yield


def random_states() -> dict[str, Any]:
    """Return every generator's state, to resume code that is seeded only once, such as WILDS'."""
    kind, keys, *rest = np.random.get_state()
    return {
        "python": random.getstate(),
        "numpy": (kind, np.asarray(keys).tolist(), *rest),
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None,
    }


def set_random_states(states: dict[str, Any]) -> None:
    random.setstate(states["python"])
    np.random.set_state(states["numpy"])
    torch.set_rng_state(states["torch"])
    if states["cuda"] is not None and torch.cuda.is_initialized():
        torch.cuda.set_rng_state(states["cuda"])
