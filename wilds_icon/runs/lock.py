"""Keeps two runs out of one folder.

A run holds two locks. `.lock` is the system's, which answers at once and ends with the process.
But a cluster's file system may have none, or one that holds only within each machine. So the run
also holds `.lease`, a file that it keeps touching, and that expires once it has been killed.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from errno import ENOLCK, ENOSYS, EOPNOTSUPP
from pathlib import Path

from filelock import FileLock, SoftFileLease, Timeout

from wilds_icon.errors import UserError
from wilds_icon.runs.folder import require_folder
from wilds_icon.runtime import processes

LEASE_SECONDS = 60.0
logger = logging.getLogger(__name__)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Hold the folder for one run, or refuse if another has it.

    A launch that is refused, here or within the block, leaves the folder as it found it.
    """
    require_folder(folder)
    with ExitStack() as stack:
        processes.on_main(lambda: _lock(folder, stack))
        yield
        if processes.rank() == 0:
            for leftover in [*folder.glob(".*.partial"), folder / ".lock"]:  # a killed run's
                _try_to_remove(leftover.unlink)


def _lock(folder: Path, stack: ExitStack) -> None:
    """Make the folder and take both locks. Closing `stack` releases them."""
    for new in [path for path in (*reversed(folder.parents), folder) if not path.exists()]:
        stack.callback(_try_to_remove, new.rmdir)
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / ".lock"
    is_new = not path.exists()
    try:
        _take_system_lock(path, stack)
        _take_lease(folder, stack)
    except Timeout:
        raise UserError(
            f"Another run is using {folder}. Wait for it, stop it, or choose another folder."
        ) from None
    if is_new:
        stack.callback(_try_to_remove, path.unlink)


def _take_system_lock(path: Path, stack: ExitStack) -> None:
    """Take the system's lock, unless the file system has none."""
    # filelock's own fallback is a marker that never expires.
    lock = FileLock(path, timeout=0, fallback_to_soft=False, preserve_lock_file=True)
    try:
        stack.enter_context(lock)
    except OSError as error:
        if error.errno not in (ENOLCK, ENOSYS, EOPNOTSUPP):
            raise


def _take_lease(folder: Path, stack: ExitStack) -> None:
    """Take the lease: at once if its owner has died on this machine, and else once it expires."""
    lease = SoftFileLease(
        folder / ".lease",
        lease_duration=LEASE_SECONDS,
        on_compromise=lambda _: logger.warning(
            "This run has lost its lock on %s. If another run is using it, stop one.", folder
        ),
    )
    try:
        lease.acquire(timeout=LEASE_SECONDS / 60)
    except Timeout:
        logger.info("Waiting a minute to see whether the run that locked %s is alive.", folder)
        lease.acquire(timeout=1.25 * LEASE_SECONDS, poll_interval=LEASE_SECONDS / 60)
    stack.callback(lease.release)


def _try_to_remove(remove: Callable[[], None]) -> None:
    with suppress(OSError):
        remove()
