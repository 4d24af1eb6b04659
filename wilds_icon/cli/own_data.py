"""`wilds-icon adapt`, and the commands that read its run: `predict`, `export` and `report`."""

import json
import logging
import sys
from argparse import ArgumentParser
from pathlib import Path
from typing import Any

from wilds_icon.cli.flags import add_method_flags, add_output, add_run_flags, claim_output
from wilds_icon.errors import RUN_ADVICE, require_path
from wilds_icon.runs.adapt_settings import adapt_layers, idle_flags, resolve_adapt
from wilds_icon.settings.adapt import AdaptConfig
from wilds_icon.settings.layers import describe_sources

MAIN_FLAGS = (
    "source", "target", "log_dir", "freeze_backbone", "model", "text_column", "label_column",
    "n_epochs", "resume", "overwrite",
)  # fmt: skip
logger = logging.getLogger(__name__)


def add_adapt_flags(parser: ArgumentParser) -> None:
    add_run_flags(parser, AdaptConfig, MAIN_FLAGS)
    add_method_flags(parser)


def adapt(**flags: Any) -> None:
    config = resolve_adapt({"progress_bar": sys.stderr.isatty(), **flags})
    if idle := idle_flags(flags, config):
        logger.info("Note: in this run, %s will have no effect.", ", ".join(idle))
    if config.dry_run:
        print(json.dumps(config.to_flags(), indent=2))
        logger.info("%s", describe_sources(adapt_layers(flags), flags))
        return
    require_path(config.source)
    require_path(config.target)
    from wilds_icon import processes
    from wilds_icon.runs.adapt_stages import adapt_files
    from wilds_icon.runs.adapt_summary import describe

    processes.print_once(describe(config, adapt_files(config)))


def add_predict_flags(parser: ArgumentParser) -> None:
    parser.add_argument("run", type=Path, metavar="RUN", help="a run's folder, or its safetensors")
    parser.add_argument("data", type=Path, metavar="INPUT", help="a folder, an image or a table")
    add_output(parser, "the CSV file to write", required=True)
    parser.add_argument("--text_column", help="default: that of the run")


def predict(run: Path, data: Path, out: Path, overwrite: bool, text_column: str | None) -> None:
    claim_output(out, overwrite)
    require_path(run, RUN_ADVICE)
    require_path(data)
    from wilds_icon import api
    from wilds_icon.results.predict import write_predictions

    predictions = api.predict(run, data, text_column=text_column, progress_bar=sys.stderr.isatty())
    out.parent.mkdir(parents=True, exist_ok=True)
    write_predictions(out, predictions)
    print(f"{len(predictions)} predictions are in {out}.")


def add_export_flags(parser: ArgumentParser) -> None:
    parser.add_argument("run", type=Path, metavar="RUN", help="a run's folder")
    add_output(parser, "a .safetensors or an .onnx file", required=True)


def export(run: Path, out: Path, overwrite: bool) -> None:
    claim_output(out, overwrite)
    require_path(run, RUN_ADVICE)
    from wilds_icon.results.export import export_classifier

    export_classifier(run, out)
    print(f"{out} has the classifier, with its classes and preprocessing as metadata.")


def add_report_flags(parser: ArgumentParser) -> None:
    parser.add_argument(
        "runs", type=Path, nargs="+", metavar="RUN", help="a run's or a sweep's folder"
    )
    parser.add_argument("--out", type=Path, help="default: report.html in the first folder")


def report(runs: list[Path], out: Path | None) -> None:
    for run in runs:
        require_path(run, "Give the folder of a finished run, or of a sweep.")
    from wilds_icon.results.report import write_report

    out = out or runs[0] / "report.html"
    write_report(runs, out)
    print(f"The report is {out}.")
