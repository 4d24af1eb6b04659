"""Ctrl-C and SIGTERM, with which a scheduler takes a machine back."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import NoReturn

WORKERS_GRACE = 120


class Interrupted(KeyboardInterrupt):
    def __init__(self, number: int) -> None:
        self.status = 128 + number


def stop(number: int) -> NoReturn:
    raise Interrupted(number)


@contextmanager
def handling(handler: Callable[[int], None]) -> Iterator[None]:
    """Give both signals to the handler. Only the main thread ever gets one."""
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                before = signal.signal(number, lambda number, _: handler(number))
                stack.callback(signal.signal, number, before)
        yield


def delay_worker_signals(_: int) -> None:
    """A loader worker gets the run's signals too, and must outlive the step in progress."""
    leaving = threading.Timer(WORKERS_GRACE, os._exit, [0])
    leaving.daemon = True
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: None if leaving.is_alive() else leaving.start())
