"""Finds a WILDS checkout, and puts it on the import path without writing into it."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from typing import NamedTuple

from wilds_icon.errors import UserError

# Each debugger, and the function that opens it.
DEBUGGERS = {"IPython": "embed", "ipdb": "set_trace", "pudb": "set_trace"}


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


@contextmanager
def debuggers_optional() -> Iterator[None]:
    """Forks import debuggers that they no longer call. Stand in for those that are missing.

    The stand-ins go again afterwards, since other libraries take IPython for a notebook.
    """
    missing = {name: entry for name, entry in DEBUGGERS.items() if find_spec(name) is None}
    for name, entry in missing.items():
        sys.modules[name] = stand_in = module_from_spec(ModuleSpec(name, None))
        vars(stand_in).update({entry: breakpoint, "get_ipython": lambda: None})
    try:
        yield
    finally:
        for name in missing:
            del sys.modules[name]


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
