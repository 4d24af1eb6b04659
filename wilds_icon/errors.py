"""Errors that the command line reports as one message, without a traceback."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from pathlib import Path

RUN_ADVICE = "Give the folder of a finished run."


class UserError(Exception):
    """Something that the user can put right. The message names the cause and the fix."""


class DivergedError(UserError):
    """Training produced an infinity or a NaN."""


class DamagedError(UserError):
    """A file that should be a checkpoint cannot be read."""


class DataWarning(UserWarning):
    """Data was read in a way that its owner should know of. The commands print it as a line."""


def suggestion(word: str, valid: Collection[str]) -> str:
    """Return " Did you mean X?" if `word` looks like a misspelling of one of `valid`."""
    close = get_close_matches(word, valid, n=1, cutoff=0.75)
    return f" Did you mean {close[0]}?" if close else ""


def require_choice(flag: str, value: str, valid: Collection[str], advice: str = "") -> None:
    """Refuse a flag's value unless it is one of `valid`, which the message lists."""
    if value not in valid:
        message = f"--{flag} {value} is not one of: {', '.join(valid)}.{suggestion(value, valid)}"
        raise UserError(f"{message} {advice}".rstrip())


def require_path(path: str | Path, advice: str = "") -> None:
    """Refuse a path at which there is nothing. The message spells it out in full."""
    if not Path(path).exists():
        raise UserError(f"There is no folder or file at {Path(path).resolve()}. {advice}".rstrip())


def missing_checkpoint(path: str | Path) -> UserError:
    return UserError(f"There is no checkpoint file at {path}. Check the path.")


@contextmanager
def writing(path: str | Path) -> Iterator[None]:
    """Name the file in an error that names none, as that of a full disk."""
    try:
        yield
    except OSError as error:
        if error.filename is None and error.errno is not None:
            error.filename = str(path)
        raise


@contextmanager
def as_user_error(cause: str, *also: type[Exception]) -> Iterator[None]:
    """Report a library's refusal of arguments that came from the user, with its own words."""
    refusals: tuple[type[Exception], ...] = (TypeError, ValueError, *also)
    try:
        yield
    except refusals as error:
        raise UserError(f"{cause}: {error}") from error


SHOWN = 20


def listed(items: Iterable[object]) -> str:
    """Join items for a message, and cut a long list short."""
    words = [str(item) for item in items]
    more = f" and {len(words) - SHOWN:,} more" if len(words) > SHOWN else ""
    return ", ".join(words[:SHOWN]) + more
