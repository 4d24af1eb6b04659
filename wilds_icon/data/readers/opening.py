"""Opens a table's file, and reports one that cannot be read."""

import codecs
import csv
import gzip
import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import IO
from zipfile import BadZipFile

from wilds_icon.errors import UserError, as_user_error

# A damaged workbook lacks a part (KeyError), or holds broken XML (SyntaxError).
DAMAGE = (OSError, EOFError, KeyError, SyntaxError, zlib.error, csv.Error, BadZipFile)


def suffix_of(path: Path) -> str:
    """Return the suffix that names a file's format: `.csv` for `a.CSV.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def refusing_damage(path: Path, form: str = "") -> AbstractContextManager[None]:
    """Report a library's failure to read the file as the user's to put right."""
    return as_user_error(f"Cannot read {path} {form}".rstrip(), *DAMAGE)


def encoding_of(path: Path, usual: str | None) -> str | None:
    """Return the `usual` encoding, or None for a file that is plainly UTF-8.

    Other text is next to never valid UTF-8, unless it is all ASCII or has UTF-16's zero bytes.
    """
    if usual is None or not path.is_file():
        return usual
    is_ascii = True
    try:
        with open_text(path, None) as file:
            for block in iter(lambda: file.read(2**20), ""):
                if "\0" in block:
                    return usual
                is_ascii &= block.isascii()
        with path.open("rb") as raw:
            is_ascii &= raw.read(3) != codecs.BOM_UTF8
    except (UserError, *DAMAGE):  # the reader reports any damage
        return usual
    # Some encodings, such as ISO-2022-JP, spell their letters in ASCII.
    return usual if is_ascii and b"a,".decode(usual, "replace") == "a," else None


@contextmanager
def open_text(path: Path, encoding: str | None) -> Iterator[IO[str]]:
    """Open a text file, which may be gzipped. The default encoding is UTF-8."""
    try:
        codec = codecs.lookup(encoding or "utf-8").name
    except LookupError as error:
        raise UserError(f"--encoding {encoding} is unknown. Try cp1252 or utf-16.") from error
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8-sig" if codec == "utf-8" else codec) as file:
            yield file
    except UnicodeError as error:
        raise UserError(
            f"{path} is not {encoding or 'UTF-8'} text. Save it as UTF-8, or name its encoding, "
            f"as in --encoding cp1252 or --encoding utf-16."
        ) from error
