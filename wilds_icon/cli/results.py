"""`predict`, `monitor`, `suggest`, `export` and `report`, which read a finished run, and `demo`."""

import sys
from argparse import ArgumentParser, BooleanOptionalAction
from pathlib import Path
from typing import Any

from wilds_icon.cli.flags import add_options, add_output, claim_output
from wilds_icon.config.reading import PERIODS, ReadOptions
from wilds_icon.data.readers.folders import IMAGE_SUFFIXES
from wilds_icon.errors import RUN_ADVICE, UserError, require_path
from wilds_icon.options import options, require_range
from wilds_icon.runs.earlier_runs import names_a_library_model
from wilds_icon.runtime.files import files_of_model, refuse_to_overwrite_inputs

READING_FLAGS = (
    "text_column", "image_column", "id_column", "find_ids", "encoding", "decimal", "pixel_range",
)  # fmt: skip


def _add_domain(parser: ArgumentParser) -> None:
    about = "take every sample to be from the old place or the new; auto: the model tells for each"
    choices = "auto", "source", "target"
    parser.add_argument("--domain", choices=choices, default="auto", help=about)


def _claim(out: Path, flag: str, overwrite: bool, run: Path, data: Path | None) -> None:
    """Refuse an output that is in the way, or that is among the files that are read."""
    may_be_read = [out] if out.suffix.lower() in IMAGE_SUFFIXES else []
    refuse_to_overwrite_inputs(
        [out], [*files_of_model(run), *may_be_read, *filter(None, [data])], flag
    )
    claim_output(out, overwrite, flag)


def add_predict_flags(parser: ArgumentParser) -> None:
    about = "a run's folder or its safetensors, or a timm or transformers classifier"
    parser.add_argument("run", type=Path, metavar="RUN", help=about)
    parser.add_argument("data", type=Path, metavar="INPUT", help="a folder, an image or a table")
    add_output(parser, "the CSV file to write", required=True)
    parser.add_argument("--probabilities", action="store_true", help="add a column for each class")
    parser.add_argument("--features", type=Path, help="a .npy file for each row's embedding")
    about = "add the column `check`: yes for samples that are less sure than this"
    parser.add_argument("--min_confidence", type=float, help=about)
    about = "predict `unknown` for samples unlike any labelled one; default: as in the run"
    parser.add_argument("--unknown", action=BooleanOptionalAction, help=about)
    _add_domain(parser)
    reading = parser.add_argument_group("reading INPUT", "Each is as in the run, unless given.")
    add_options(reading, [item for item in options(ReadOptions) if item.name in READING_FLAGS])


def predict(
    run: Path,
    data: Path,
    out: Path,
    overwrite: bool,
    probabilities: bool,
    features: Path | None,
    min_confidence: float | None,
    **how: Any,
) -> None:
    require_range("min_confidence", min_confidence or 0, 0, 1)
    _claim(out, "--out", overwrite, run, data)
    if features is not None:
        if features.suffix.lower() != ".npy" or features.resolve() == out.resolve():
            raise UserError(f"--features {features} must end in .npy, and differ from --out.")
        _claim(features, "--features", overwrite, run, data)
    if not names_a_library_model(run):
        require_path(run, RUN_ADVICE)
    require_path(data)
    from wilds_icon import api
    from wilds_icon.outputs.check_lines import check_lines
    from wilds_icon.outputs.predict import write_features, write_predictions
    from wilds_icon.outputs.score_lines import prediction_lines

    how |= {"features": bool(features), "check": True, "progress_bar": sys.stderr.isatty()}
    found = api.outputs(run, data, **how)
    if (probabilities or min_confidence is not None) and found.task == "regression":
        raise UserError("A regression has neither --probabilities nor a --min_confidence.")
    out.parent.mkdir(parents=True, exist_ok=True)
    write_predictions(out, found, probabilities=probabilities, min_confidence=min_confidence)
    print(f"{len(found.ids)} predictions are in {out}.", *prediction_lines(found), sep="\n")
    if found.check is not None:
        print(*check_lines(found.check, found.task, len(found.classes), found.threshold), sep="\n")
    if features is not None and found.features is not None:
        features.parent.mkdir(parents=True, exist_ok=True)
        write_features(features, found.features)
        print(f"Their embeddings are in {features}, in the same order.")


def add_monitor_flags(parser: ArgumentParser) -> None:
    about = "a run's folder or its safetensors, or a timm or transformers classifier"
    parser.add_argument("run", type=Path, metavar="RUN", help=about)
    about = "a table or a folder of images, with labels or without"
    parser.add_argument("batches", type=Path, nargs="+", metavar="BATCH", help=about)
    about = "where the history is kept"
    parser.add_argument("--out", type=Path, required=True, metavar="FOLDER", help=about)
    parser.add_argument("--time_column", help="split each table into batches by these dates")
    about = "the time that a batch covers; default: month"
    parser.add_argument("--every", choices=PERIODS, help=about)
    parser.add_argument("--time_format", help="for ambiguous dates, as in %%d/%%m/%%Y")
    about = "exit with status 1 on a new alarm, or if the last batch given has one"
    parser.add_argument("--fail_on_alarm", action="store_true", help=about)
    reading = parser.add_argument_group("reading BATCH", "Each is as in the run, unless given.")
    add_options(reading, [item for item in options(ReadOptions) if item.name in READING_FLAGS])


def monitor(run: Path, batches: list[Path], out: Path, fail_on_alarm: bool, **how: Any) -> bool:
    """Return False if the command is to fail for an alarm."""
    if not names_a_library_model(run):
        require_path(run, RUN_ADVICE)
    from wilds_icon import api

    outcome = api.monitoring(run, batches, out, **how)
    for line in outcome.lines:
        print(line)
    outcome.raise_faults()
    return not (fail_on_alarm and outcome.alarm)


def add_suggest_flags(parser: ArgumentParser) -> None:
    parser.add_argument("run", type=Path, metavar="RUN", help="the folder of a run of `adapt`")
    parser.add_argument("--n", type=int, default=30, help="how many samples you will label")
    add_output(parser, "the CSV file to write", required=True)
    parser.add_argument("--target", type=Path, help="the new data; default: where the run read it")


def suggest(run: Path, n: int, out: Path, overwrite: bool, target: Path | None) -> None:
    claim_output(out, overwrite)
    require_path(run, RUN_ADVICE)
    from wilds_icon.outputs.suggest import (
        require_finished_adapt,
        suggest_samples,
        write_suggestions,
    )
    from wilds_icon.runs.adapt_folder import stored_target
    from wilds_icon.saved_models import open_model

    require_finished_adapt(run)
    target = target or stored_target(run)
    _claim(out, "--out", overwrite, run, target)
    suggestions = suggest_samples(run, open_model(run), n, target, progress_bar=sys.stderr.isatty())
    out.parent.mkdir(parents=True, exist_ok=True)
    write_suggestions(out, suggestions, run)
    print(
        f"{len(suggestions)} samples are in {out}. Fill in their labels, and run `adapt` again "
        f"with --target_labels {out} and another --log_dir."
    )


def add_export_flags(parser: ArgumentParser) -> None:
    parser.add_argument("run", type=Path, metavar="RUN", help="a run's folder")
    about = "a .safetensors or an .onnx file, or a folder for transformers or timm"
    add_output(parser, about, required=True)
    _add_domain(parser)


def export(run: Path, out: Path, overwrite: bool, domain: str) -> None:
    is_folder = out.suffix.lower() not in (".safetensors", ".onnx") and (
        out.is_dir() or not out.suffix[1:].isalpha()
    )
    if not is_folder:
        _claim(out, "--out", overwrite, run, None)
    elif out.is_file():
        raise UserError(f"--out {out} is a file. Name a folder, a .safetensors or an .onnx file.")
    elif out.exists():
        refuse_to_overwrite_inputs(out.iterdir(), files_of_model(run), "--out")
        if any(out.iterdir()) and not overwrite:
            raise UserError(f"{out} is not empty. Choose another --out, or add --overwrite.")
    require_path(run, RUN_ADVICE)
    from wilds_icon.outputs.export import export_classifier, export_to_folder, threshold_note
    from wilds_icon.saved_models import open_for_domain

    model = open_for_domain(run, domain)
    if is_folder:
        print(f"{out} has the model. Open it with:\n  {export_to_folder(model, out)}")
    else:
        export_classifier(model, out)
        print(f"{out} has the classifier, with its classes and preprocessing as metadata.")
    if note := threshold_note(model, "" if is_folder else out.suffix.lower()):
        print(note)


def add_report_flags(parser: ArgumentParser) -> None:
    parser.add_argument(
        "runs", type=Path, nargs="+", metavar="RUN", help="a run's or a sweep's folder"
    )
    parser.add_argument("--out", type=Path, help="default: report.html in the first folder")


def report(runs: list[Path], out: Path | None) -> None:
    for run in runs:
        require_path(run, "Give the folder of a finished run, or of a sweep.")
    from wilds_icon.outputs.report.page import write_report

    out = out or runs[0] / "report.html"
    write_report(runs, out)
    print(f"The report is {out}.")


def add_demo_flags(parser: ArgumentParser) -> None:
    add_output(parser, "the picture", default=Path("icon_demo.png"))
    parser.add_argument("--seed", type=int, default=0)


def demo(out: Path, overwrite: bool, seed: int) -> None:
    claim_output(out, overwrite)
    if out.suffix.lower() not in (".png", ".pdf", ".svg"):
        raise UserError(f"--out {out} must end in .png, .pdf or .svg.")
    from wilds_icon.outputs.demo import draw

    out.parent.mkdir(parents=True, exist_ok=True)
    scores = ", ".join(f"{name} {accuracy:.1%}" for name, accuracy in draw(out, seed).items())
    print(f"Accuracy on the new data: {scores}. The picture is {out}.")
