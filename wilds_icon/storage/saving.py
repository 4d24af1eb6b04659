"""Writes checkpoints so that a crash or a full disk always leaves a usable one."""

import logging
import os
from pathlib import Path
from typing import Any

import torch

from wilds_icon.errors import DamagedError, UserError
from wilds_icon.models.weights import FORMAT, read_checkpoint
from wilds_icon.stopwatch import timed
from wilds_icon.storage.files import replacing

logger = logging.getLogger(__name__)


def previous(path: Path) -> Path:
    """Where the checkpoint before this one is kept until the run has finished."""
    return path.with_name(f"{path.name}.previous")


@timed("saving")
def save(path: Path, content: dict[str, Any], *, keep_previous: bool = False) -> None:
    try:
        with replacing(path) as aside:
            with aside.open("wb") as file:
                torch.save({"format": FORMAT, **content}, file)
                file.flush()
                os.fsync(file.fileno())
            if keep_previous and path.exists():
                path.replace(previous(path))
    except (OSError, RuntimeError) as error:
        # Torch answers a failed write with an error of its own.
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        reason = getattr(cause, "strerror", None) or cause
        raise UserError(
            f"Cannot write {path}: {reason}. Any earlier checkpoint is still whole. Make room, and "
            f"continue with --resume."
        ) from error


def recover(path: Path) -> None:
    """If the checkpoint to resume from is damaged or gone, put the one before in its place."""
    before = previous(path)
    if path.exists():
        try:
            read_checkpoint(path)
            return
        except DamagedError:
            if not before.exists():
                raise UserError(
                    f"{path} is damaged, and there is no earlier checkpoint. Start again with "
                    f"--overwrite."
                ) from None
    if before.exists():
        read_checkpoint(before)
        logger.warning("%s is damaged or gone. Going back to the checkpoint before it.", path)
        before.replace(path)
