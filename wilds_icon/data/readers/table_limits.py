"""The largest table that is read."""

from wilds_icon.errors import UserError

MAX_ROWS = 5_000_000
MAX_COLUMNS = 20_000
MAX_CELLS = 100_000_000


def check_size(rows: int, columns: int, where: object) -> None:
    """Refuse a table that is past a limit."""
    for count, limit, what, fewer in (
        (columns, MAX_COLUMNS, "columns", "columns"),
        (rows, MAX_ROWS, "rows", "rows"),
        (rows * columns, MAX_CELLS, "cells", "rows or columns"),
    ):
        if count > limit:
            raise UserError(
                f"{where} has more than {limit:,} {what}, which is the limit for a table. "
                f"Save it with fewer {fewer}."
            )


def most_rows(columns: int) -> int:
    """Return the number of rows that a table of this width may have."""
    return min(MAX_ROWS, MAX_CELLS // max(columns, 1))
