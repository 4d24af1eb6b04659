"""Times the stages of a run for `train --trial`. Outside a trial, nothing is recorded."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch


@dataclass
class Timing:
    """The time of one block of work, without that of the timed blocks within it.

    `rows` names the data that the work grows with, if any. `laps` has the seconds of each batch.
    """

    stage: str
    rows: str | None = None
    seconds: float = 0.0
    laps: list[float] = field(default_factory=list)


class Stopwatch:
    """Records a `Timing` for each block. Blocks may be nested."""

    def __init__(self) -> None:
        self.timings: list[Timing] = []
        self._open: list[Timing] = []
        self._read_at = time.perf_counter()

    def _advance(self) -> float:
        """Add the time since the last reading to the innermost block, and return it."""
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        now = time.perf_counter()
        seconds, self._read_at = now - self._read_at, now
        if self._open:
            self._open[-1].seconds += seconds
        return seconds

    def start(self, stage: str, rows: str | None) -> None:
        """Open a block. A stage within the teacher's is named as the teacher's."""
        self._advance()
        if any(timing.stage == "teacher" for timing in self._open):
            stage = f"teacher: {stage}"
        self._open.append(Timing(stage, rows))
        self.timings.append(self._open[-1])

    def stop(self) -> None:
        self._advance()
        self._open.pop()

    def lap(self) -> None:
        seconds = self._advance()
        self._open[-1].laps.append(seconds)


_running: list[Stopwatch] = []


@contextmanager
def recording() -> Iterator[list[Timing]]:
    """Collect the timings of a block. Work outside any stage counts as "set-up"."""
    stopwatch = Stopwatch()
    _running.append(stopwatch)
    try:
        with timed("set-up"):
            yield stopwatch.timings
    finally:
        _running.remove(stopwatch)


@contextmanager
def timed(stage: str, rows: str | None = None) -> Iterator[None]:
    """Count a block's time towards a stage."""
    for stopwatch in _running:
        stopwatch.start(stage, rows)
    try:
        yield
    finally:
        for stopwatch in _running:
            stopwatch.stop()


def lap() -> None:
    """Mark the end of a batch."""
    for stopwatch in _running:
        stopwatch.lap()
