"""Reads and writes a run's JSON and CSV files, and guards the files that a command reads.

A file is written beside its place and then moved there, so a crash never leaves half of one.
"""

import csv
import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from wilds_icon.errors import UserError, as_user_error, writing

FORMAT = 1
# Names in a run's folder.
TERMS_FILE, TENSORBOARD, MODEL_FILE = "terms.csv", "tensorboard", "model.safetensors"
# What `predict`, `export` and `suggest` may read in a run's folder, and `--model` in a model's.
MODEL_PATTERNS = ("*.safetensors", "*.pth", "*.bin", "*.json")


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
    """Write a JSON file that records the version of its format."""
    with replacing(path) as aside:
        text = json.dumps({"format": FORMAT, **content}, indent=2, allow_nan=False, default=str)
        aside.write_text(text + "\n", encoding="utf-8")


def read_json(path: Path) -> dict[str, Any]:
    """Read a file that `write_json` wrote, and refuse a newer format."""
    with as_user_error(f"{path} is damaged, or is not ours", KeyError):
        content = json.loads(path.read_bytes())
        require_known_format(path, content["format"])
    return content


def require_known_format(path: str | Path, version: int, newest: int = FORMAT) -> None:
    """Refuse a file that a later release wrote."""
    if version > newest:
        raise UserError(f"{path} is in the newer format {version}. Upgrade wilds-icon.")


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
    """Drop the rows that were logged after a checkpoint, which is in `epoch` after `steps`."""
    *whole_lines, _ = path.read_text(encoding="utf-8").split("\n")  # a crash may cut the last short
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


def files_of_model(path: Path) -> list[Path]:
    """List the files that hold the model in a run's or a library's folder, or else the one file."""
    if not path.is_dir():
        return [path]
    return [file for pattern in MODEL_PATTERNS for file in path.glob(pattern)]


def refuse_to_overwrite_inputs(written: Iterable[Path], read: Iterable[Path], flag: str) -> None:
    """Refuse to write a file that is also read, under any name or through any link."""
    inputs = [path for path in read if path.is_file()]
    for path in filter(Path.is_file, written):
        if same := next(filter(path.samefile, inputs), None):
            raise UserError(
                f"This command reads {same}, and would replace it. Choose another {flag}."
            )
