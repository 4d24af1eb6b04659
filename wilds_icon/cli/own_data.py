"""`wilds-icon adapt`."""

import json
import logging
import sys
from argparse import ArgumentParser
from typing import Any

from wilds_icon.cli.flags import add_method_flags, add_run_flags
from wilds_icon.errors import require_path
from wilds_icon.runs.adapt_settings import adapt_layers, idle_flags, resolve_adapt
from wilds_icon.settings.adapt import AdaptConfig
from wilds_icon.settings.layers import describe_sources
from wilds_icon.settings.reading import Reading

MAIN_FLAGS = (
    "source", "target", "log_dir", "freeze_backbone", "model", "task", "label_column",
    "target_labels", "resume", "overwrite",
)  # fmt: skip
logger = logging.getLogger(__name__)


def add_adapt_flags(parser: ArgumentParser) -> None:
    add_run_flags(parser, AdaptConfig, MAIN_FLAGS, {"reading your files": Reading})
    add_method_flags(parser)


def adapt(**flags: Any) -> None:
    config = resolve_adapt({"progress_bar": sys.stderr.isatty(), **flags})
    if idle := idle_flags(flags, config):
        logger.info("Note: in this run, %s will have no effect.", ", ".join(idle))
    if config.dry_run:
        print(json.dumps(config.to_flags(), indent=2))
        if config.may_freeze:
            logger.info("Note: without a GPU, this run will switch on --freeze_backbone.")
        logger.info("%s", describe_sources(adapt_layers(flags), flags))
        return
    for path in config.inputs:
        require_path(path)
    from wilds_icon import processes
    from wilds_icon.runs.adapt_stages import adapt_files
    from wilds_icon.runs.adapt_summary import describe

    processes.print_once(describe(config, adapt_files(config)))
