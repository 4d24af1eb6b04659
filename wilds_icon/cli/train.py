"""`wilds-icon train`: choose a loop and resolve the flags. Heavy imports wait until needed."""

import gc
import json
import logging
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from wilds_icon.cli.flags import as_words, flag_names
from wilds_icon.config.recipes import describe_sources
from wilds_icon.errors import UserError, missing_checkpoint, suggestion
from wilds_icon.options import options
from wilds_icon.runs.folder import as_json, differences, read_config, values_to_keep
from wilds_icon.wilds.plugin.checkout import Checkout, debuggers_optional, find_checkout
from wilds_icon.wilds.plugin.seams import require_seams
from wilds_icon.wilds.settings.limits import idle_flags
from wilds_icon.wilds.settings.recipes import dataset_recipes
from wilds_icon.wilds.settings.resolve import (
    canonical,
    names_other_model,
    notices,
    recipe_layers,
    resolve,
)
from wilds_icon.wilds.settings.train import TrainConfig, uses_objective

if TYPE_CHECKING:
    from wilds_icon.wilds.train.stages import Loop

logger = logging.getLogger(__name__)


class Host:
    """The loop that a command line asks for. `extras` are the words that we did not parse."""

    def __init__(self, given: Mapping[str, Any], extras: Sequence[str]) -> None:
        self.checkout, self.extras = _choose_loop(given), extras
        if extras and self.checkout is None:
            _refuse(extras)

    def flags(self, given: Mapping[str, Any]) -> dict[str, Any]:
        loop = "wilds" if self.checkout else "builtin"
        return {"progress_bar": sys.stderr.isatty(), **given, "loop": loop}

    def configure(self, flags: Mapping[str, Any]) -> TrainConfig:
        if self.checkout is None:
            return resolve(flags)
        with redirect_stdout(sys.stderr):  # a checkout may print while it is imported
            return self.loop.configure(flags)

    @cached_property
    def loop(self) -> "Loop":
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


def train(given: Mapping[str, Any], extras: Sequence[str]) -> None:
    """`given` are the flags that we parsed, and `extras` the words that we did not."""
    host = Host(given, extras)
    if missing := [f"--{name}" for name in ("algorithm", "dataset") if name not in given]:
        raise UserError(f"Give {' and '.join(missing)}, as in: --algorithm ICON --dataset digits")
    flags = host.flags(given)
    ours = uses_objective(flags["algorithm"], flags["loop"])
    recipe_suffices = ours and not extras and flags["dataset"] in dataset_recipes()
    recipe_suffices &= host.checkout is None or not names_other_model(flags)  # a fork may have it
    configure = resolve if flags.get("dry_run") and recipe_suffices else host.configure
    chosen = frozenset(canonical(flags))
    if flags.get("resume"):
        flags |= values_to_resume(flags, configure)
    config = replace(configure(flags), given=chosen)

    if ours and not config.eval_only:
        for notice in notices(flags, config):
            logger.info("Note: %s", notice)
    if idle := idle_flags(given, config):
        logger.info("Note: in this run, %s will have no effect.", ", ".join(idle))
    if config.dry_run:
        print(json.dumps(config.to_flags(), indent=2, default=str))
        if ours:
            layers = recipe_layers(flags, config.to_flags())
            logger.info("%s", describe_sources(layers, canonical(given)))
        return

    _require_weights(config)
    with _importing():
        loop = host.loop
        from wilds_icon.wilds.train.stages import run_stages
        from wilds_icon.wilds.train.trial import run_trial

    (run_trial if config.trial else run_stages)(loop, flags, config)


@contextmanager
def _importing() -> Iterator[None]:
    """Spare the first heavy imports the garbage collector, which would scan them many times."""
    is_first = "torch" not in sys.modules and gc.isenabled()
    if is_first:
        gc.disable()
    try:
        yield
    finally:
        if is_first:
            gc.freeze()
            gc.enable()


def _require_weights(config: TrainConfig) -> None:
    """Refuse a mistyped path of weights at once. What the file holds is checked later."""
    if config.icon is not None and not (config.resume or config.eval_only):
        teacher = config.teacher_model_path if config.needs_teacher else None
        for path in (config.pretrained_model_path, teacher):
            if path is not None and not Path(path).exists():
                raise missing_checkpoint(path)


def values_to_resume(
    flags: Mapping[str, Any], configure: Callable[[Mapping[str, Any]], TrainConfig]
) -> dict[str, Any]:
    """Find the defaults with which the run in --log_dir began, where ours have changed since.

    There are none if that is another run than these flags ask for.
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
