"""One self-contained HTML page about finished runs. It reads their files, and trains nothing."""

from collections.abc import Sequence
from pathlib import Path

import jinja2

from wilds_icon.errors import UserError
from wilds_icon.method.terms import HEALTH, terms_in
from wilds_icon.outputs.report import answers as report_answers
from wilds_icon.outputs.report import figures
from wilds_icon.outputs.report import tables as report_tables
from wilds_icon.outputs.report import words as report_words
from wilds_icon.outputs.report.runs import Setting, read_settings
from wilds_icon.outputs.report.steps import next_steps
from wilds_icon.runtime.files import replacing

MARK = '<meta name="generator" content="wilds-icon">'


def write_report(paths: Sequence[Path], out: Path) -> None:
    """Write the page for these folders. It may replace an earlier report, but no other file."""
    if out.exists() and not (out.is_file() and MARK.encode() in out.read_bytes()):
        raise UserError(f"{out} exists, and is not a report. Choose another --out.")
    page = _render(read_settings(paths))
    out.parent.mkdir(parents=True, exist_ok=True)
    with replacing(out) as aside:
        aside.write_text(page, encoding="utf-8", errors="backslashreplace")


def _render(settings: Sequence[Setting]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        lstrip_blocks=True,
    )
    environment.globals.update(
        answers=report_answers,
        figures=figures,
        next_steps=next_steps,
        tables=report_tables,
        words=report_words,
    )
    epochs = [[run.epochs for run in setting.runs] for setting in settings]
    terms = [[run.terms for run in setting.runs] for setting in settings]
    names = dict.fromkeys(name for each in settings for name in terms_in(each.first.config))
    return environment.get_template("report.html").render(
        settings=settings,
        score_curves=figures.curves(epochs, "epoch", [*report_words.SCORE_CURVES]),
        term_curves=figures.curves(terms, "step", ["objective", *names]),
        health_curves=figures.curves(terms, "step", HEALTH),
    )
