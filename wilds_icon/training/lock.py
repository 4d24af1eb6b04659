"""Keeps two runs out of one folder."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from wilds_icon import processes
from wilds_icon.errors import UserError
from wilds_icon.training.folder import require_folder


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """The system frees the lock however the run ends. A run that wrote nothing leaves nothing."""
    require_folder(folder)
    with ExitStack() as stack:
        processes.on_main(lambda: _lock(folder, stack))
        yield


def _lock(folder: Path, stack: ExitStack) -> None:
    for new in [it for it in (*reversed(folder.parents), folder) if not it.exists()]:
        stack.callback(_tidy, new.rmdir)
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / ".lock"
    try:
        stack.enter_context(FileLock(path, timeout=0))
    except Timeout:
        raise UserError(
            f"Another run is using {folder}. Wait for it, stop it, or choose another folder."
        ) from None
    stack.callback(_tidy, path.unlink)
    for leftover in folder.glob(".*.partial"):  # a killed run's
        leftover.unlink()


def _tidy(remove: Callable[[], None]) -> None:
    with suppress(OSError):
        remove()
