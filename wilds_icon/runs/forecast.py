"""From the timings and files of a short trial to the time and disk that the real run needs."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import mean
from typing import NamedTuple

from wilds_icon.settings.train import TrainConfig
from wilds_icon.stopwatch import Timing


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
