"""Overrides what a whole process shares, for one block: attributes, log levels and signals.

Each is put back afterwards, so a program that calls us keeps its own settings.
"""

import logging
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn

WORKERS_GRACE = 120  # the seconds for which a loader worker outlives SIGTERM


@contextmanager
def patched(owner: Any, **attributes: Any) -> Iterator[None]:
    """Give a module, a class or an object these attributes within the block."""
    with ExitStack() as undo:
        for name, value in attributes.items():
            own = dict(vars(owner))
            setattr(owner, name, value)
            if name in own:
                undo.callback(setattr, owner, name, own[name])
            else:  # it was inherited, or absent
                undo.callback(delattr, owner, name)
        yield


@contextmanager
def at_level(name: str, level: int) -> Iterator[logging.Logger]:
    """Give a logger this level within the block."""
    logger = logging.getLogger(name)
    before = logger.level
    logger.setLevel(level)
    try:
        yield logger
    finally:
        logger.setLevel(before)


class Interrupted(KeyboardInterrupt):
    """Raised for Ctrl-C, or for the SIGTERM with which a scheduler takes a machine back."""

    def __init__(self, number: int) -> None:
        self.status = 128 + number


def stop(number: int) -> NoReturn:
    raise Interrupted(number)


@contextmanager
def handling(handler: Callable[[int], None]) -> Iterator[None]:
    """Send SIGINT and SIGTERM to the handler within the block, if this is the main thread."""
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                before = signal.signal(number, lambda number, _: handler(number))
                stack.callback(signal.signal, number, before)
        yield


def delay_worker_signals(_: int) -> None:
    """Keep a loader worker alive after a signal, so that the run can finish its step and save."""
    leaving = threading.Timer(WORKERS_GRACE, os._exit, [0])
    leaving.daemon = True
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: None if leaving.is_alive() else leaving.start())
