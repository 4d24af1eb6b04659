"""Writes and reads checkpoints. A crash or a full disk always leaves a usable one."""

import logging
import os
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from wilds_icon.errors import DamagedError, UserError, missing_checkpoint
from wilds_icon.runtime.files import FORMAT, replacing, require_known_format
from wilds_icon.runtime.stopwatch import timed

logger = logging.getLogger(__name__)


def previous_checkpoint(path: Path) -> Path:
    """Return where the checkpoint before this one is kept until the run has finished."""
    return path.with_name(f"{path.name}.previous")


@timed("saving")
def save_checkpoint(path: Path, content: dict[str, Any], *, keep_previous: bool = False) -> None:
    """Write any command's checkpoint. With `keep_previous`, the one it replaces is kept too."""
    try:
        with replacing(path) as aside:
            with aside.open("wb") as file:
                torch.save({"format": FORMAT, **content}, file)
                file.flush()
                os.fsync(file.fileno())
            if keep_previous and path.exists():
                path.replace(previous_checkpoint(path))
    except (OSError, RuntimeError) as error:
        # Torch answers a failed write with an error of its own.
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        reason = getattr(cause, "strerror", None) or cause
        raise UserError(
            f"Cannot write {path}: {reason}. Any earlier checkpoint is still whole. Make room, and "
            f"continue with --resume."
        ) from error


def recover_checkpoint(path: Path) -> None:
    """If the checkpoint to resume from is damaged or gone, put the one before in its place."""
    before = previous_checkpoint(path)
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


def numpy_scalars_allowed() -> AbstractContextManager[Any]:
    """Let `torch.load` read NumPy numbers, which WILDS' and SwAV's checkpoints hold.

    Leaving the block withdraws the permission, so these blocks must not nest.
    """
    scalar: Any = np.float64(0).__reduce__()[0]
    dtypes = [type(np.dtype(kind)) for kind in ("float32", "float64", "int64")]
    numpy_1_scalar = (scalar, "numpy.core.multiarray.scalar")
    return torch.serialization.safe_globals([scalar, numpy_1_scalar, np.dtype, *dtypes])


def read_checkpoint(path: str | Path) -> dict[str, Any]:
    """Open a file that `torch.save` wrote, without running any code from it."""
    if not Path(path).is_file():
        raise missing_checkpoint(path)
    advice = "Give a .pth file of weights, as a WILDS, SwAV or wilds-icon run writes."
    try:
        with numpy_scalars_allowed():
            checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # the unpickler raises whatever the bytes lead it to
        raise DamagedError(
            f"{path} is not a checkpoint: it is another kind of file, is cut short, or holds "
            f"objects other than weights. {advice}"
        ) from error
    version = checkpoint.get("format") if isinstance(checkpoint, dict) else None
    require_known_format(path, version if isinstance(version, int) else FORMAT)
    if not (isinstance(checkpoint, dict) and _is_state_dict(weights_in(checkpoint))):
        raise UserError(f"{path} is not a checkpoint: it holds no named weights. {advice}")
    return checkpoint


def weights_in(checkpoint: dict[str, Any]) -> Any:
    """Return a checkpoint's weights, whether it is WILDS', SwAV's or a bare state dict."""
    return checkpoint.get("algorithm", checkpoint.get("state_dict", checkpoint))


def _is_state_dict(weights: Any) -> bool:
    if not isinstance(weights, dict) or not weights:
        return False
    return all(isinstance(key, str) and torch.is_tensor(value) for key, value in weights.items())
