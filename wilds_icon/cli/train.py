"""`wilds-icon train`: choose a loop and resolve the flags. Heavy imports wait until needed."""

import json
import logging
import sys
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from typing import TYPE_CHECKING, Any

from wilds_icon.cli.flags import flag_names
from wilds_icon.config import uses_objective
from wilds_icon.errors import UserError, suggestion
from wilds_icon.plugin.checkout import Checkout, debuggers_optional, find_checkout
from wilds_icon.plugin.seams import require_seams
from wilds_icon.recipes.layers import dataset_recipes
from wilds_icon.recipes.limits import idle_flags
from wilds_icon.recipes.resolve import notices, resolve

if TYPE_CHECKING:
    from wilds_icon.cli.stages import Loop

logger = logging.getLogger(__name__)


def train(given: Mapping[str, Any], extras: Sequence[str]) -> None:
    """`given` are the flags that we parsed, and `extras` the words that we did not."""
    checkout = _choose_loop(given)
    if extras and checkout is None:
        _refuse(extras)
    if missing := [f"--{name}" for name in ("algorithm", "dataset") if name not in given]:
        raise UserError(f"Give {' and '.join(missing)}, as in: --algorithm ICON --dataset digits")
    loop_name = "wilds" if checkout else "builtin"
    flags = {"progress_bar": sys.stderr.isatty(), **given, "loop": loop_name}
    ours = uses_objective(flags["algorithm"], loop_name)

    loop = None
    needs_no_import = ours and not extras and flags["dataset"] in dataset_recipes()
    if checkout is None or (flags.get("dry_run") and needs_no_import):
        config = resolve(flags)
    else:
        with redirect_stdout(sys.stderr):  # a checkout may print while it is imported
            loop = _open_loop(checkout, extras)
            config = loop.configure(flags)
    if ours and not config.eval_only:
        for notice in notices(flags, config):
            logger.info("Note: %s", notice)
    if idle := idle_flags(given, config):
        logger.info("Note: in this run, %s will have no effect.", ", ".join(idle))
    if config.dry_run:
        print(json.dumps(config.to_flags(), indent=2, default=str))
        return

    loop = loop or _open_loop(checkout, extras)
    from wilds_icon.cli.stages import run_stages

    run_stages(loop, flags, config)


def _choose_loop(flags: Mapping[str, Any]) -> Checkout | None:
    """The checkout whose loop runs, or None for ours. Says which, and why."""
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


def _refuse(extras: Sequence[str]) -> None:
    names = [word.split("=")[0] for word in extras if word.startswith("--")]
    if not names:
        raise UserError(f"No flag takes the words: {' '.join(extras)}")
    raise UserError(
        f"The built-in loop cannot honour {', '.join(names)}.{suggestion(names[0], flag_names())} "
        f"Flags that only WILDS or a fork has need its loop: give --wilds_dir."
    )


def _open_loop(checkout: Checkout | None, extras: Sequence[str]) -> "Loop":
    if checkout is None:
        from wilds_icon.engine.loop import BuiltinLoop

        return BuiltinLoop()
    checkout.activate()  # before anything imports `wilds`
    try:
        with debuggers_optional():
            from wilds_icon.plugin.loop import WildsLoop

            return WildsLoop(extras)
    except (ImportError, SyntaxError) as error:
        raise UserError(
            f"The WILDS checkout cannot be imported: {error}. Install what it lacks, or use "
            f"--loop builtin."
        ) from error
