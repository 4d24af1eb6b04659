"""From the timings and files of a short trial to the time and disk that the real run needs."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import mean
from threading import Event, Thread
from typing import NamedTuple

import psutil
import torch

from wilds_icon.runtime.stopwatch import Timing
from wilds_icon.wilds.settings.train import TrainConfig


class Size(NamedTuple):
    """How much of something the trial had, and how much the real run has."""

    trial: int
    real: int


def repeats(config: TrainConfig, teacher: TrainConfig | None) -> dict[str, int]:
    """How often a run goes through each stage. Any other stage happens once."""
    counts = dict.fromkeys(("UMAP", "training", "evaluation", "saving"), config.n_epochs)
    every = config.icon.relabel_every if config.icon is not None else 0
    counts["labelling"] = math.ceil(config.n_epochs / every) if every else 1
    if teacher is not None:
        counts |= {f"teacher: {stage}": teacher.n_epochs for stage in counts}
    return counts


def forecast_seconds(
    timings: Sequence[Timing], rows: Mapping[str, Size], rounds: Mapping[str, Size]
) -> dict[str, float]:
    """The real run's seconds in each stage, from its `rows` of data and its `rounds` of stages.

    The trial's last round sets the pace. What its first took longer is warming up, and counts once.
    """
    groups: dict[tuple[str, str | None], list[Timing]] = defaultdict(list)
    for timing in timings:
        groups[timing.stage, timing.rows].append(timing)
    seconds: dict[str, float] = defaultdict(float)
    for (stage, data), group in groups.items():
        count, size = rounds.get(stage, Size(1, 1)), rows[data] if data else Size(1, 1)
        last = group[-math.ceil(len(group) / count.trial) :]
        warming_up = sum(timing.seconds for timing in group) - count.trial * sum(
            timing.seconds for timing in last
        )
        one_round = sum(_at_size(timing, size.real / size.trial) for timing in last)
        seconds[stage] += max(warming_up, 0) + count.real * one_round
    return dict(seconds)


def _at_size(timing: Timing, growth: float) -> float:
    """Scale a timing to the real data. The first batch starts the loaders, so it is no guide."""
    if len(timing.laps) < 2:
        return timing.seconds * growth
    return timing.seconds + (growth - 1) * len(timing.laps) * mean(timing.laps[1:])


def forecast_bytes(config: TrainConfig, folder: Path, rows: Mapping[str, Size]) -> int:
    """The most that the real run's folder will hold, from the folder that its trial wrote."""
    sizes = {path: path.stat().st_size for path in folder.rglob("*") if path.is_file()}
    largest = max((size for path, size in sizes.items() if path.suffix == ".pth"), default=0)
    growth = max(size.real / size.trial for size in rows.values())
    total = sum(size * (growth if "_pred." in path.name else 1) for path, size in sizes.items())
    # Besides the kept epochs, there is the checkpoint before the last, and the one being written.
    kept = config.n_epochs // config.save_step if config.save_step else 0
    return round(total + (kept + 2) * largest)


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
