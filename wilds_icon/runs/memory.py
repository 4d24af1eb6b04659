"""The most memory that a block of work uses, on the host and on the GPU."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from threading import Event, Thread

import psutil
import torch

SECONDS_BETWEEN_READINGS = 0.5


@dataclass
class PeakMemory:
    """In bytes. `gpu` is 0 without one."""

    host: int = 0
    gpu: int = 0


def _host_bytes() -> int:
    """This process, and what its loaders' workers do not share with it."""
    process = psutil.Process()
    total = process.memory_info().rss
    for worker in process.children():
        with suppress(psutil.Error):  # a worker ends with its epoch
            total += worker.memory_full_info().uss
    return total


@contextmanager
def watching_memory() -> Iterator[PeakMemory]:
    """Measure the peak memory of a block. The result is complete once the block has ended."""
    peak, done = PeakMemory(_host_bytes()), Event()

    def watch() -> None:
        while not done.wait(SECONDS_BETWEEN_READINGS):
            peak.host = max(peak.host, _host_bytes())

    watcher = Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield peak
    finally:
        done.set()
        watcher.join()
    if torch.cuda.is_initialized():
        peak.gpu = torch.cuda.max_memory_reserved()
