"""Raises the limits of `csv` and Pillow while we read. Each is one value for the whole process."""

import csv
from collections.abc import Callable
from contextlib import ContextDecorator
from threading import Lock
from typing import Any

from PIL import Image

MAX_PIXELS = 250_000_000  # Pillow's own limit is below what phones produce


class RaisedLimit(ContextDecorator):
    """Holds a limit up for as long as any thread is within, and then puts the old one back."""

    def __init__(self, read: Callable[[], Any], write: Callable[[Any], Any], least: int) -> None:
        self._read, self._write, self._least = read, write, least
        self._lock, self._within = Lock(), 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._within:
                self._before = self._read()
                self._write(self._before and max(self._before, self._least))  # None is no limit
            self._within += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._within -= 1
            if not self._within:
                self._write(self._before)


# A text that is too long is refused by its row.
long_cells = RaisedLimit(csv.field_size_limit, csv.field_size_limit, 2**31 - 1)
large_images = RaisedLimit(
    lambda: Image.MAX_IMAGE_PIXELS, lambda x: setattr(Image, "MAX_IMAGE_PIXELS", x), MAX_PIXELS
)
