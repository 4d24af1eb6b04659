"""Finds a WILDS checkout, and puts it on the import path without writing into it."""

import os
import sys
from pathlib import Path
from typing import NamedTuple

from wilds_icon.errors import UserError


class Checkout(NamedTuple):
    """The folder that holds run_expt.py, and what pointed to it."""

    examples: Path
    found_by: str

    def activate(self) -> None:
        """Put its modules, and its `wilds` package, ahead of the installed ones."""
        sys.dont_write_bytecode = True
        os.environ["PYTHONDONTWRITEBYTECODE"] = "1"  # for loader workers that are spawned
        for folder in (self.examples.parent, self.examples):
            if str(folder) in sys.path:
                sys.path.remove(str(folder))
            sys.path.insert(0, str(folder))


def find_checkout(wilds_dir: str | None = None) -> Checkout | None:
    """Look in `--wilds_dir`, else in WILDS_DIR, else in the working directory."""
    named = {"--wilds_dir": wilds_dir, "WILDS_DIR": os.environ.get("WILDS_DIR") or None}
    for found_by, folder in named.items():
        if folder is not None:
            if examples := _examples_in(Path(folder).expanduser()):
                return Checkout(examples, found_by)
            raise UserError(
                f"{found_by} {folder} is not a WILDS checkout: it has no run_expt.py, and no "
                f"examples/run_expt.py. Point it at a clone of https://github.com/p-lambda/wilds "
                f"or of a fork, or leave it out to use the built-in loop."
            )
    examples = _examples_in(Path.cwd())
    return Checkout(examples, "the working directory") if examples else None


def _examples_in(folder: Path) -> Path | None:
    candidates = (folder / "examples", folder)
    return next((path.resolve() for path in candidates if (path / "run_expt.py").is_file()), None)
