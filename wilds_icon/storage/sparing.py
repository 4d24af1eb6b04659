"""Keeps a command from writing over a file that it reads."""

from collections.abc import Iterable
from pathlib import Path

from wilds_icon.errors import UserError

# What `predict`, `export` and `suggest` may read in a run's folder, and `--model` in a model's.
MODEL_PATTERNS = ("*.safetensors", "*.pth", "*.bin", "*.json")


def files_of_model(path: Path) -> list[Path]:
    """List the files of a run's or a library's folder that hold its model, or else the one file."""
    if not path.is_dir():
        return [path]
    return [file for pattern in MODEL_PATTERNS for file in path.glob(pattern)]


def spare_inputs(written: Iterable[Path], read: Iterable[Path], flag: str) -> None:
    """Refuse to write a file that is also read, under any name or through any link."""
    inputs = [path for path in read if path.is_file()]
    for path in filter(Path.is_file, written):
        if same := next(filter(path.samefile, inputs), None):
            raise UserError(
                f"This command reads {same}, and would replace it. Choose another {flag}."
            )
