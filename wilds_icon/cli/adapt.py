"""`wilds-icon adapt`."""

import json
import logging
import sys
from typing import Any

from wilds_icon.adapting.settings import (
    adapt_layers,
    idle_flags,
    modality_of,
    modality_without_labelled,
    resolve_adapt,
    without_labelled_data,
)
from wilds_icon.cli.flags import Parser, add_method_flags, add_run_flags, describe_defaults
from wilds_icon.config.adapt import (
    AdaptConfig,
    FeatureOptions,
    LoopOptions,
    ModelOptions,
    OptimizerOptions,
    ReviewOptions,
)
from wilds_icon.config.reading import ReadOptions
from wilds_icon.config.recipes import describe_sources
from wilds_icon.errors import UserError, require_path
from wilds_icon.modalities import MODALITIES

MAIN_FLAGS = (
    "source", "target", "log_dir", "task", "label_column", "text_column", "image_column",
    "feature_columns", "id_column", "group_column", "target_labels", "model", "freeze_backbone",
    "image_size", "unknown", "algorithm", "n_epochs", "seed", "resume", "overwrite", "dry_run",
)  # fmt: skip
GROUPS = {
    "reading your files": ReadOptions,
    "the model": ModelOptions,
    "views and features": FeatureOptions,
    "the optimiser": OptimizerOptions,
    "training": LoopOptions,
    "adapting and judging": ReviewOptions,
}

logger = logging.getLogger(__name__)


def add_adapt_flags(parser: Parser) -> None:
    add_run_flags(parser, AdaptConfig, MAIN_FLAGS, GROUPS)
    add_method_flags(parser)


def adapt_defaults() -> dict[str, str]:
    kinds = reversed(MODALITIES.values())
    flags = {f"{kind.name}s": resolve_adapt({}, kind).to_flags() for kind in kinds}
    return describe_defaults(flags, "source", "target", "log_dir")


def adapt(**flags: Any) -> None:
    first = "model" if "model" in flags else "source"
    if missing := [f"--{name}" for name in (first, "target", "log_dir") if name not in flags]:
        example = "--source labelled --target new --log_dir run"
        other = " Without labelled data, give a run or a classifier as --model."
        raise UserError(
            f"Give {', '.join(missing)}, as in: {example}." + other * ("--source" in missing)
        )
    own = flags
    if "source" in flags:
        modality = modality_of(flags["source"][0], flags)
    else:
        flags = without_labelled_data(flags)
        modality = modality_without_labelled(flags["target"], flags)
    config = resolve_adapt({"progress_bar": sys.stderr.isatty(), **flags}, modality)
    if idle := idle_flags(own, config):
        logger.info("Note: in this run, %s will have no effect.", ", ".join(idle))
    if config.dry_run:
        print(json.dumps(config.to_flags(), indent=2))
        if config.may_freeze:
            logger.info("Note: without a GPU, this run will switch on --freeze_backbone.")
        logger.info("%s", describe_sources(adapt_layers(flags, modality), flags))
        return
    for path in config.input_paths:
        require_path(path)
    from wilds_icon import pipeline
    from wilds_icon.outputs.summary import describe
    from wilds_icon.runtime import processes

    paths = config.sources, config.target, config.target_labels
    if config.sources:
        summary = pipeline.run(config, lambda: pipeline.read_data(config, *paths))
    else:
        summary = pipeline.run_again(config, config.target, config.target_labels)
    processes.print_once(describe(config, summary))
