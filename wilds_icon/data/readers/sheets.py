"""Reads an Excel workbook's first sheet that has data. Numbers stay numbers."""

import logging
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from wilds_icon.data.readers.cells import as_text
from wilds_icon.data.readers.headers import FIRST_ROWS, TITLE_ROWS, find_header, tidy_rows
from wilds_icon.data.readers.table_limits import check_size
from wilds_icon.data.samples import class_key
from wilds_icon.errors import UserError

CELLS = {"header": None, "dtype": object, "na_filter": False}
logger = logging.getLogger(__name__)


def read_sheet(path: Path, expected: Sequence[str], *, peek: bool = False) -> pd.DataFrame:
    """Read the rows below the header; with `peek`, only the first few."""
    with pd.ExcelFile(path, engine="openpyxl") as workbook:
        sheets = [sheet for sheet in workbook.book.worksheets if sheet.sheet_state == "visible"]
        sizes = {sheet.title: (sheet.max_row or 0, sheet.max_column or 0) for sheet in sheets}
        title, cells = _first_with_data(workbook, list(sizes), expected, path)
        check_size(sizes[title][0] - TITLE_ROWS - 1, sizes[title][1], path)
        above, _ = find_header({"": _as_rows(cells)}, expected, path)
        if not peek:
            cells = pd.read_excel(workbook, title, **CELLS)
    table = cells[above + 1 :].set_axis([as_text(cell) for cell in cells.iloc[above]], axis=1)
    if peek:
        return table
    if len(sheets) > 1:
        logger.info("Note: only the sheet %s of %s is read.", title, path)
    return tidy_rows(table, above, path)


def _as_rows(cells: pd.DataFrame) -> list[list[str]]:
    return [[as_text(cell) for cell in row] for row in cells.to_numpy()]


def _first_with_data(
    workbook: pd.ExcelFile, titles: list[str], expected: Sequence[str], path: Path
) -> tuple[str, pd.DataFrame]:
    """Return a sheet's title and first rows. A sheet with one column of notes comes last."""
    keys, notes = set(map(class_key, expected)), []
    for title in titles:
        cells = pd.read_excel(workbook, title, nrows=FIRST_ROWS, **CELLS)
        rows = [filled for row in _as_rows(cells) if (filled := list(filter(str.strip, row)))]
        if len(rows) > 1:
            if any(len(row) > 1 or class_key(row[0]) in keys for row in rows):
                return title, cells
            notes.append((title, cells))
    if not notes:
        raise UserError(f"{path} has no sheet with a header and rows below it.")
    return notes[0]
