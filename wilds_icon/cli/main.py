"""The `wilds-icon` command: lists the subcommands, runs one, and turns errors into one message."""

import atexit
import gc
import logging
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from wilds_icon import __version__
from wilds_icon.cli import results
from wilds_icon.cli.adapt import adapt, adapt_defaults, add_adapt_flags
from wilds_icon.cli.classic import add_classic_flags, classic, classic_defaults
from wilds_icon.cli.doctor import doctor
from wilds_icon.cli.flags import Parser
from wilds_icon.cli.results import add_demo_flags, demo
from wilds_icon.cli.wilds import (
    add_pretrain_flags,
    add_submit_flags,
    add_sweep_flags,
    add_train_flags,
    pretrain,
    pretrain_defaults,
    print_recipes,
    submit,
    sweep,
    train,
    train_defaults,
)
from wilds_icon.errors import DataWarning, UserError
from wilds_icon.runtime.overrides import at_level, handling, stop
from wilds_icon.wilds.sweep import PLACEHOLDER

USER_ERROR, INTERRUPTED = 2, 130
COMMANDS: dict[str, Callable[..., None]] = {
    "adapt": adapt,
    "predict": results.predict,
    "suggest": results.suggest,
    "export": results.export,
    "report": results.report,
    "classic": classic,
    "demo": demo,
    "submit": submit,
    "pretrain": pretrain,
    "recipes": print_recipes,
}


def build_parser() -> Parser:
    parser = Parser(prog="wilds-icon", description="Adapt a model to unlabelled data with ICON.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def training_command(
        name: str, about: str, usage: str, recipe_defaults: Callable[[], dict[str, str]]
    ) -> Parser:
        description = (
            f"{about[0].upper()}{about[1:]}. Defaults can change with other flags, such as the "
            f"data set or the algorithm: --dry_run shows every value that a command would use."
        )
        return commands.add_parser(
            name, help=about, usage=usage, description=description, recipe_defaults=recipe_defaults
        )

    about = "adapt from your own labelled images, texts or tables to unlabelled ones"
    usage = "%(prog)s --source LABELLED --target NEW --log_dir RUN [FLAG ...]"
    add_adapt_flags(training_command("adapt", about, usage, adapt_defaults))
    results.add_predict_flags(commands.add_parser("predict", help="classify new data with a run"))
    results.add_monitor_flags(commands.add_parser("monitor", help="watch a model, batch by batch"))
    results.add_suggest_flags(commands.add_parser("suggest", help="choose new samples to label"))
    results.add_export_flags(commands.add_parser("export", help="write a run's classifier alone"))
    results.add_report_flags(commands.add_parser("report", help="describe runs on one HTML page"))

    about = "train on Office-Home, VisDA-2017 or Office-31"
    usage = "%(prog)s DIR -d OfficeHome -s Ar -t Cl [FLAG ...]"
    add_classic_flags(training_command("classic", about, usage, classic_defaults))

    about = "train on digits or a WILDS data set"
    usage = "%(prog)s --algorithm ICON --dataset digits [FLAG ...]"
    add_train_flags(training_command("train", about, usage, train_defaults))

    about = "train every official seed or fold of a data set"
    description = (
        f"{about.capitalize()}, and skip those that have finished. Other flags go on to `train`, "
        f"with {PLACEHOLDER} replaced by a run's name, such as seed_0."
    )
    add_sweep_flags(commands.add_parser("sweep", help=about, description=description))
    add_submit_flags(commands.add_parser("submit", help="check a sweep, and pack its predictions"))

    about, usage = "train a backbone with SwAV", "%(prog)s --dataset camelyon17 [FLAG ...]"
    add_pretrain_flags(training_command("pretrain", about, usage, pretrain_defaults))

    add_demo_flags(commands.add_parser("demo", help="draw the paper's Figure 2 on MNIST"))

    recipes = commands.add_parser("recipes", help="show each default and its source")
    recipes.add_argument("dataset", nargs="?", help="default: all")
    recipes.add_argument("--algorithm", default="ICON")

    checks = commands.add_parser("doctor", help="show what is installed, found and missing")
    checks.add_argument("--wilds_dir", help="a WILDS checkout")
    checks.add_argument("--root_dir", default="data", help="the folder that holds the data sets")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status."""
    try:
        with _logging_to_stderr(), handling(stop):
            return _dispatch(argv)
    except (UserError, OSError) as error:
        print(f"wilds-icon: error: {error}", file=sys.stderr)
        return USER_ERROR
    except KeyboardInterrupt as interruption:
        print("Stopped. --resume continues a run from its last checkpoint.", file=sys.stderr)
        return getattr(interruption, "status", INTERRUPTED)


def _dispatch(argv: Sequence[str] | None) -> int:
    parser = build_parser()
    arguments, extras = parser.parse_known_args(argv)
    flags = vars(arguments)
    command = flags.pop("command")
    if command == "train":
        train(flags, extras)
    elif command == "sweep":
        return 0 if sweep(extras, **flags) else 1
    elif extras:
        parser.error(f"unrecognized arguments: {' '.join(extras)}")
    elif command == "monitor":
        return 0 if results.monitor(**flags) else 1
    elif command == "doctor":
        return 0 if doctor(**flags) else 1
    else:
        if argv is None:  # the process is ours, and not that of a program which calls us
            _collect_garbage_seldom()
        COMMANDS[command](**flags)
    return 0


def _collect_garbage_seldom() -> None:
    """Save the seconds in which Python searches the libraries' objects, at import and at exit."""
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
    atexit.register(gc.freeze)


@contextmanager
def _logging_to_stderr() -> Iterator[None]:
    """Show the package's log, and its warnings about data, as plain lines on standard error."""
    console = logging.StreamHandler()
    # Of several processes, only the main one prints notes.
    console.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.WARNING)
    show_others = warnings.showwarning

    def show(message: Any, category: type[Warning], *more: Any, **named: Any) -> None:
        if not issubclass(category, DataWarning):
            show_others(message, category, *more, **named)
        else:
            logger.info("Warning: %s", message)

    with (
        at_level("wilds_icon", logging.DEBUG) as logger,
        warnings.catch_warnings(action="always", category=DataWarning),
    ):
        warnings.showwarning = show
        propagated, logger.propagate = logger.propagate, False
        logger.addHandler(console)
        try:
            yield
        finally:
            logger.removeHandler(console)
            logger.propagate = propagated
