"""Checkpoints within an epoch: every few minutes, and when the run is told to stop."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from signal import SIGINT

from wilds_icon import processes
from wilds_icon.signals import Stopped, handling

logger = logging.getLogger(__name__)


class Checkpointer:
    """Calls `save`, in the main process, only where the run's state is whole."""

    def __init__(self, minutes: float, save: Callable[[], None]) -> None:
        self._seconds, self._save = 60 * minutes, save
        self._saved_at, self._signal = time.monotonic(), 0

    def save(self) -> None:
        processes.on_main(self._save)
        self._saved_at = time.monotonic()

    @contextmanager
    def changing(self) -> Iterator[None]:
        """Guard a block that changes the state: a signal waits for `between_steps`, or its end."""
        with handling(self._note):
            yield
        if self._signal:
            with self.reading():
                raise Stopped(self._signal)

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Guard a block that leaves the state alone: a signal ends it at once, after a save."""
        try:
            yield
        except KeyboardInterrupt:
            if processes.rank() == 0:
                with handling(self._note):
                    self._save()
            raise

    def between_steps(self) -> None:
        overdue = time.monotonic() - self._saved_at >= self._seconds
        signal, due = processes.greatest([self._signal, int(overdue)])
        if signal or due:
            self.save()
        if signal:
            raise Stopped(signal)

    def _note(self, signal: int) -> None:
        if signal == self._signal == SIGINT:  # a second Ctrl-C does not wait
            raise Stopped(signal)
        self._signal = signal
