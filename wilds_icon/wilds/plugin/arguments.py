"""Asks a checkout what it makes of a command line. Its parser exists only inside `main()`."""

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any, NoReturn
from unittest.mock import patch

from wilds_icon.config.tuning import AUGMENTATIONS
from wilds_icon.errors import UserError, as_user_error
from wilds_icon.wilds.settings.train import OWN_FLAGS


class _Resolved(Exception):
    """Stops `main()` as soon as it has a config."""


def command_line(flags: Mapping[str, Any], extras: Sequence[str]) -> list[str]:
    """WILDS' share of the flags as `sys.argv`. `extras` are words that only the checkout knows."""
    words = ["run_expt.py"]
    for name, value in {"root_dir": "data", "log_dir": "./logs", **flags}.items():
        if name in OWN_FLAGS or name.startswith("icon_") or value is None:
            continue
        if name == "additional_train_transform" and value in AUGMENTATIONS:
            continue  # WILDS' parser knows only its own
        if isinstance(value, dict):
            # WILDS' parser cannot read every value. The typed ones are put back afterwards.
            words += [f"--{name}", *(f"{k}={v}" for k, v in value.items() if "=" not in str(v))]
        elif isinstance(value, list | tuple):
            words += [f"--{name}", *map(str, value)]
        else:
            words.append(f"--{name}={value}")
    return [*words, *extras]


def checkout_flags(run_expt: ModuleType, argv: list[str]) -> dict[str, Any]:
    """Every flag that the checkout has, as its parser and its defaults resolve `argv`."""
    populate_defaults, parse_args = run_expt.populate_defaults, ArgumentParser.parse_args

    def parse_exactly(parser: ArgumentParser, *args: Any, **kwargs: Any) -> Any:
        # An abbreviation would reach the checkout as a flag that our own parser never saw.
        parser.allow_abbrev = False
        return parse_args(parser, *args, **kwargs)

    def refuse(parser: ArgumentParser, message: str) -> NoReturn:
        raise UserError(f"WILDS refuses the command line: {message}")

    def stop(namespace: Namespace) -> NoReturn:
        with as_user_error("WILDS refuses these flags", AssertionError):
            raise _Resolved(vars(populate_defaults(namespace)))

    with (
        patch.object(sys, "argv", argv),
        patch.multiple(ArgumentParser, parse_args=parse_exactly, error=refuse),
        patch.object(run_expt, "populate_defaults", stop),
    ):
        try:
            run_expt.main()
        except _Resolved as resolved:
            return resolved.args[0]
    raise UserError("This checkout's main() never calls populate_defaults. Use --loop builtin.")
