"""Reads texts and their labels from CSV, TSV, JSON Lines or Parquet."""

import csv
import logging
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

import pandas as pd

from wilds_icon.data.files.samples import Sample, class_key, listed
from wilds_icon.errors import UserError, as_user_error

MAX_CHARACTERS = 1_000_000
SEPARATORS = (",", "\t", ";", "|")
RECORDS = (".jsonl", ".ndjson", ".parquet")
SUFFIXES = (".csv", ".tsv", ".tab", ".txt", *RECORDS)
CELLS = {"header": None, "dtype": str, "na_filter": False, "encoding": "utf-8-sig"}
TITLE_ROWS = 10
logger = logging.getLogger(__name__)


def read_texts(
    path: Path, text_column: str, label_column: str | None, *, labelled: bool
) -> list[Sample]:
    """A sample for each row that is not blank. Unless `labelled`, labels may be missing."""
    table = _read(path, text_column)
    if labelled or _suffix(path) not in RECORDS:  # an empty record of T keeps its number
        table = table[table.map(str.strip).ne("").any(axis=1)]
    texts = _column(table, text_column, path, "--text_column")
    labels = [""] * len(texts)
    if label_column and (labelled or class_key(label_column) in map(class_key, table.columns)):
        labels = _column(table, label_column, path, "--label_column")
    if not any(map(str.strip, texts)):
        raise UserError(f"{path} has no rows with a text in the column {text_column}.")
    if rows := [row for row, text in enumerate(texts) if len(text) > MAX_CHARACTERS]:
        raise UserError(
            f"The limit for a text is {MAX_CHARACTERS:,} characters. In {path}, these data rows "
            f"(from 0) are longer: {listed(rows)}."
        )
    if labelled and (rows := [row for row, label in enumerate(labels) if not label.strip()]):
        raise UserError(f"In {path}, these data rows (from 0) have no label: {listed(rows)}.")
    return [
        Sample(row, "\n".join(text.strip().splitlines()), (label,) if label.strip() else ())
        for row, (text, label) in enumerate(zip(texts, labels, strict=True))
    ]


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _read(path: Path, text_column: str) -> pd.DataFrame:
    suffix = _suffix(path)
    if suffix not in SUFFIXES:
        raise UserError(
            f"{path} is not a folder of images, nor a table that we read ({', '.join(SUFFIXES)}; "
            f"text also as .gz). Save it as CSV."
        )
    form = " as one JSON object on each line" * (suffix in RECORDS)
    with as_user_error(f"Cannot read {path}{form}", OSError, EOFError, zlib.error, csv.Error):
        try:
            if suffix == ".parquet":
                table = pd.read_parquet(path)
                table = table.reset_index(drop=table.index.name in (None, *table.columns))
            elif suffix in RECORDS:
                raw = {"dtype": False, "convert_axes": False, "precise_float": True}
                table = pd.read_json(path, lines=True, encoding="utf-8-sig", **raw)
            else:
                table = _read_separated(path, text_column)
            return table.astype(object).rename(columns=str).map(_as_text)
        except UnicodeError as error:
            raise UserError(f"{path} is not UTF-8 text. Save it as CSV UTF-8.") from error


def _read_separated(path: Path, text_column: str) -> pd.DataFrame:
    csv.field_size_limit(2**31 - 1)  # a text that is too long is refused by its row
    above, separator = _find_header(path, text_column)
    how = CELLS | {"sep": separator, "skiprows": above}
    try:  # Python's engine is strict: a stray quote does not swallow the rows after it
        rows = pd.read_csv(path, engine="python", **how)
    except pd.errors.ParserError as error:
        if separator != "\t":
            raise UserError(
                f'Cannot read {path}: {error}. A text with a "{separator}", a quote or a line '
                f"break must stand in quotes."
            ) from error
        rows = pd.read_csv(path, quoting=csv.QUOTE_NONE, **how)  # as TSV is often written
    return rows[1:].set_axis(rows.iloc[0], axis=1)


def _find_header(path: Path, text_column: str) -> tuple[int, str]:
    """The number of rows above the first that names the column, and that row's separator."""

    def cells(above: int, separator: str) -> list[str]:
        row = pd.read_csv(path, sep=separator, skiprows=above, nrows=1, **CELLS)
        return [class_key(cell) for cell in row.iloc[0]]

    with suppress(pd.errors.EmptyDataError, pd.errors.ParserError):
        for above in range(TITLE_ROWS + 1):
            rows = {separator: cells(above, separator) for separator in SEPARATORS}
            if fitting := [sep for sep, row in rows.items() if class_key(text_column) in row]:
                if above:
                    logger.info("Note: the header of %s is its row %d.", path, above + 1)
                # With one column, a comma is part of the text.
                return above, "\t" if fitting == list(SEPARATORS) else fitting[0]
    return 0, max(SEPARATORS, key=lambda separator: len(cells(0, separator)))


def _as_text(cell: Any) -> str:
    """Turn a cell into text. JSON and Parquet make floats of whole numbers beside a gap."""
    if pd.isna(cell) is True:
        return ""
    if isinstance(cell, bytes):
        return cell.decode()
    return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)


def _column(table: pd.DataFrame, name: str, path: Path, flag: str) -> list[str]:
    """The column of that very name, or else the one that differs only in case or spaces."""
    headers = list(table.columns)
    places = [i for i, header in enumerate(headers) if header == name] or [
        i for i, header in enumerate(headers) if class_key(header) == class_key(name)
    ]
    if len(places) != 1:
        raise UserError(
            f"{path} has {len(places) or 'no'} columns named {name}. Its header is: "
            f"{listed(header[:40] for header in headers)}. Name one with {flag}."
        )
    return table.iloc[:, places[0]].tolist()
