"""Chooses the loop that hosts a `train` run, WILDS' or the built-in one, and resolves its flags.

Nothing here imports torch or a checkout until a loop is needed.
"""

import logging
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import redirect_stdout
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from wilds_icon.errors import UserError
from wilds_icon.options import as_words, options
from wilds_icon.runs.folder import as_json, differences, read_config, values_to_keep
from wilds_icon.wilds.plugin.checkout import (
    Checkout,
    debuggers_optional,
    find_checkout,
    require_seams,
)
from wilds_icon.wilds.settings.resolve import canonical, resolve
from wilds_icon.wilds.settings.train import TrainConfig, uses_objective

if TYPE_CHECKING:
    from wilds_icon.wilds.train.stages import Loop

logger = logging.getLogger(__name__)


class Host:
    """The loop that a command line asks for. `extras` are the words that we did not parse."""

    def __init__(self, given: Mapping[str, Any], extras: Sequence[str]) -> None:
        self.checkout, self.extras = _choose_loop(given), extras

    def flags(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Add the flags that depend on this launch: the loop, and the progress bar."""
        loop = "wilds" if self.checkout else "builtin"
        return {"progress_bar": sys.stderr.isatty(), **given, "loop": loop}

    def configure(self, flags: Mapping[str, Any]) -> TrainConfig:
        """Resolve flags into a config. With a checkout, its own defaults take part."""
        if self.checkout is None:
            return resolve(flags)
        with redirect_stdout(sys.stderr):  # a checkout may print while it is imported
            return self.loop.configure(flags)

    @cached_property
    def loop(self) -> "Loop":
        """Import and return the loop. A checkout is put on the import path first."""
        if self.checkout is None:
            from wilds_icon.wilds.train.builtin_loop import BuiltinLoop

            return BuiltinLoop()
        self.checkout.activate()  # before anything imports `wilds`
        try:
            with debuggers_optional():
                from wilds_icon.wilds.plugin.loop import WildsLoop

                return WildsLoop(self.extras)
        except (ImportError, SyntaxError) as error:
            raise UserError(
                f"The WILDS checkout cannot be imported: {error}. Install what it lacks, or use "
                f"--loop builtin."
            ) from error


def values_to_resume(
    flags: Mapping[str, Any], configure: Callable[[Mapping[str, Any]], TrainConfig]
) -> dict[str, Any]:
    """Find the defaults with which the run in --log_dir began, where ours have changed since.

    The result is empty if the folder holds another run than these flags ask for.
    """
    folder = Path(flags.get("log_dir", TrainConfig.log_dir))
    stored = read_config(folder)
    if stored is None or not uses_objective(flags["algorithm"], flags["loop"]):
        return {}

    def settings(kept: Mapping[str, Any]) -> dict[str, Any]:
        return as_json(configure({**flags, **kept}).to_flags())

    # A checkout's own flags, and WILDS' spellings of ours, are left to the user.
    ours = {item.name for item in options(TrainConfig)}
    others = [name for name in stored["config"] if not (name in ours or name.startswith("icon_"))]
    try:
        kept = values_to_keep(stored, [*canonical(flags), *others], settings)
    except UserError:
        return {}
    if not kept or differences(stored["config"], settings(kept)):
        return {}
    words = " ".join(as_words(kept))
    logger.info("Note: %s began with other defaults than today's, which stay: %s", folder, words)
    return kept


def _choose_loop(flags: Mapping[str, Any]) -> Checkout | None:
    """Return the checkout whose loop runs, or None for the built-in loop, and log why."""
    forced, wilds_dir = flags.get("loop"), flags.get("wilds_dir")
    checkout = None if forced == "builtin" and wilds_dir is None else find_checkout(wilds_dir)
    if forced == "builtin":
        unused = ", so --wilds_dir is not used" * (wilds_dir is not None)
        logger.info("Loop: builtin, because of --loop builtin%s.", unused)
        return None
    if checkout is not None:
        logger.info(
            "Loop: wilds, because %s has %s.", checkout.found_by, checkout.examples / "run_expt.py"
        )
        require_seams(checkout.examples)
    elif forced == "wilds":
        raise UserError(
            "--loop wilds needs a WILDS checkout. Clone https://github.com/p-lambda/wilds and "
            "name it with --wilds_dir or WILDS_DIR."
        )
    else:
        logger.info("Loop: builtin, because no WILDS checkout was named (--wilds_dir) or found.")
    return checkout
