"""The largest tables and images that are read, and the libraries' settings that allow them."""

import csv
from collections.abc import Callable
from contextlib import ContextDecorator
from functools import partial
from threading import Lock
from typing import Any

from PIL import Image, ImageFile

from wilds_icon.errors import UserError

MAX_ROWS = 5_000_000
MAX_COLUMNS = 20_000
MAX_CELLS = 100_000_000
MAX_CHARACTERS = 1_000_000  # of a text
MAX_PIXELS = 250_000_000  # Pillow's own limit is below what phones produce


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


def max_rows(columns: int) -> int:
    """Return the number of rows that a table of this width may have."""
    return min(MAX_ROWS, MAX_CELLS // max(columns, 1))


class TemporarySetting(ContextDecorator):
    """Changes a library's process-wide setting for as long as any thread is inside the block.

    `change` computes the temporary value from the user's own, which is put back afterwards.
    """

    def __init__(
        self, read: Callable[[], Any], write: Callable[[Any], Any], change: Callable[[Any], Any]
    ) -> None:
        self._read, self._write, self._change = read, write, change
        self._lock, self._users = Lock(), 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._before = self._read()
                self._write(self._change(self._before))
            self._users += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._write(self._before)


# `csv` reads a cell of any length, so that we can refuse a long text by its row.
long_cells = TemporarySetting(csv.field_size_limit, csv.field_size_limit, partial(max, 2**31 - 1))
large_images = TemporarySetting(
    lambda: Image.MAX_IMAGE_PIXELS,
    partial(setattr, Image, "MAX_IMAGE_PIXELS"),
    lambda limit: limit and max(limit, MAX_PIXELS),  # None is no limit
)
# Opening globalwheat, or importing WILDS' loop, makes Pillow accept files that are cut short.
complete_images_only = TemporarySetting(
    lambda: ImageFile.LOAD_TRUNCATED_IMAGES,
    partial(setattr, ImageFile, "LOAD_TRUNCATED_IMAGES"),
    lambda _: False,
)
