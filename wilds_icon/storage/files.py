"""Writes JSON and CSV files, so that a partial file never replaces a whole one."""

import csv
import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from wilds_icon.errors import UserError, as_user_error, writing

FORMAT = 1


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Give a path to write to, and move it onto `path` only once it is whole."""
    aside = path.with_name(f".{path.name}.partial")
    try:
        with writing(path):
            yield aside
        aside.replace(path)
    finally:
        aside.unlink(missing_ok=True)


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    with replacing(path) as aside:
        text = json.dumps({"format": FORMAT, **content}, indent=2, allow_nan=False, default=str)
        aside.write_text(text + "\n", encoding="utf-8")


def read_json(path: Path) -> dict[str, Any]:
    """Read a file that `write_json` wrote, and refuse a newer format."""
    with as_user_error(f"{path} is damaged, or is not ours", KeyError):
        content = json.loads(path.read_bytes())
        if content["format"] > FORMAT:
            raise UserError(
                f"{path} is in the newer format {content['format']}. Upgrade wilds-icon."
            )
    return content


def append_row(path: Path, row: Mapping[str, Any]) -> None:
    """Add a row to a CSV file, whose first row fixes the columns."""
    with writing(path), path.open("a", newline="", encoding="utf-8") as file:
        _write_row(file, row)


def _write_row(file: TextIO, row: Mapping[str, Any]) -> None:
    writer = csv.DictWriter(file, fieldnames=list(row))
    if file.tell() == 0:
        writer.writeheader()
    writer.writerow(row)


def write_rows(path: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    with replacing(path) as aside, aside.open("w", newline="", encoding="utf-8") as file:
        for row in rows:
            _write_row(file, row)


def rewind_table(path: Path, epoch: int, steps: int) -> None:
    """Drop what a run logged after its checkpoint, in this epoch and after so many steps."""
    whole_lines = path.read_text(encoding="utf-8").split("\n")[
        :-1
    ]  # a crash may cut the last short
    write_rows(
        path,
        [
            row
            for row in csv.DictReader(whole_lines)
            if int(row["epoch"]) < epoch or int(row.get("step", steps + 1)) <= steps
        ],
    )


def read_rows(path: Path) -> list[dict[str, str]]:
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))
