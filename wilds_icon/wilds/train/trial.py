"""Runs `train --trial`: every stage on a few batches, to forecast time, memory and disk."""

import logging
import math
import shutil
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path
from statistics import mean
from threading import Event, Thread
from typing import Any, NamedTuple

import psutil
import torch

from wilds_icon.errors import UserError
from wilds_icon.runtime import processes, stopwatch
from wilds_icon.runtime.stopwatch import Timing
from wilds_icon.training.log import require_tracker
from wilds_icon.wilds.data.datasets import Datasets
from wilds_icon.wilds.settings.train import TrainConfig
from wilds_icon.wilds.train.folder import TrainFolder
from wilds_icon.wilds.train.stages import (
    Loop,
    claim_device,
    loop_for_teacher,
    scratch_folder,
    teacher_flags,
    teacher_is_ready,
    train_stages,
    trains_teacher,
    with_trained_teacher,
)

# The second epoch is free of warming up, and relabels from the model of the first.
EPOCHS = 2
LEAST_BATCHES = 16
# Past this share of the memory, a larger batch later in the run may not fit.
NEARLY_FULL = 0.9
SECONDS_BETWEEN_READINGS = 0.5

logger = logging.getLogger(__name__)


class Size(NamedTuple):
    """How much of something the trial had, and how much the real run has."""

    trial: int
    real: int


@dataclass
class PeakMemory:
    """The most memory in use, in bytes. `gpu` is 0 without one."""

    host: int = 0
    gpu: int = 0


def run_trial(loop: Loop, flags: Mapping[str, Any], config: TrainConfig) -> None:
    """Run the trial and print the forecast. A run that will not fit is an error, with advice."""
    claim_device(config)
    TrainFolder(config).check()
    require_tracker(config.to_flags())
    teacher = _teacher_of(loop, flags, config)
    if teacher is not None and teacher_is_ready(teacher):
        config, teacher = with_trained_teacher(config, teacher), None
    logger.info("This is a trial on a few batches. Its scores mean nothing, and nothing is kept.")
    with (
        scratch_folder(Path(config.log_dir)) as folder,
        _explaining_out_of_memory(config),
        watching_memory() as memory,
        stopwatch.recording() as timings,
        redirect_stdout(sys.stderr),
    ):
        with processes.main_first():
            datasets = Datasets(config)
        rows = _cut(datasets, config, teacher)
        short = _shortened(config, teacher, folder, rows)
        student = train_stages(loop, flags, short, datasets)
        disk = processes.on_main(lambda: forecast_bytes(config, folder, rows))
        free = processes.on_main(lambda: shutil.disk_usage(folder).free)
        if config.save_last:
            with stopwatch.timed("loading"):  # a resumed run that has no epoch left
                loop.run(replace(student, resume=True), datasets)

    tried, real = (
        stage_counts(short, _teacher_of(loop, flags, short)),
        stage_counts(config, teacher),
    )
    rounds = {stage: Size(tried[stage], count) for stage, count in real.items()}
    seconds = forecast_seconds(timings, rows, rounds)
    peaks = processes.collect(memory)
    memory = PeakMemory(sum(peak.host for peak in peaks), max(peak.gpu for peak in peaks))
    processes.print_once(_describe(seconds, memory, disk, free))
    for warning in _memory_warnings(config, memory):
        processes.print_once(f"Warning: {warning}")
    if disk > free:
        raise UserError(
            f"The run needs {_size(disk)} of disk, and {_size(free)} are free. Choose a --log_dir "
            f"on another disk, or keep fewer epochs with --save_step."
        )
    processes.print_once("The trial passed.")


def _teacher_of(loop: Loop, flags: Mapping[str, Any], config: TrainConfig) -> TrainConfig | None:
    if not trains_teacher(config):
        return None
    return loop_for_teacher(loop, config).configure(teacher_flags(flags, config))


def _cut(datasets: Datasets, config: TrainConfig, teacher: TrainConfig | None) -> dict[str, Size]:
    """Cut every split to a few batches, and return the sizes of the data that stages grow with.

    Each worker of a loader gets two batches, so that a slow loader shows in the time.
    """
    loaders = config.loader_kwargs, config.unlabeled_loader_kwargs
    workers = max(kwargs.get("num_workers", 0) for kwargs in loaders)
    batches = max(LEAST_BATCHES, 2 * workers, 2 * config.gradient_accumulation_steps)
    batch_size = max(stage.batch_size for stage in (config, teacher) if stage is not None)
    whole = datasets.sizes(config)
    datasets.cut(whole, batches * batch_size, batches * (config.unlabeled_batch_size or batch_size))
    cut = datasets.sizes(replace(config, frac=1.0))
    rows = {name: Size(cut[name], size) for name, size in whole.items() if size}
    if config.icon is not None and config.icon.umap_dim and "target" in rows:
        both = Size(cut["train"] + cut["target"], whole["train"] + whole["target"])
        fitted = min(both.real, config.icon.umap_samples)
        # Where the real run fits UMAP to a sample and places the rest, so does the trial.
        tried = both.trial if fitted == both.real else min(fitted, both.trial // 2)
        rows |= {"placed": both, "fitted": Size(tried, fitted)}
    return rows


def _shortened(
    config: TrainConfig, teacher: TrainConfig | None, folder: Path, rows: Mapping[str, Size]
) -> TrainConfig:
    """Return the run with few epochs, in which every term of the real run is on from the start."""
    icon = config.icon
    if icon is not None:
        last = config.n_epochs - 1
        icon = replace(
            icon,
            start_epochs={term: EPOCHS for term in icon.terms if term not in icon.started(last)},
            cluster_backbone_epoch=0 if icon.cluster_is_attached(last) else None,
            relabel_every=int(0 < icon.relabel_every <= last),
            warm_up=0.0,
            umap_samples=rows["fitted"].trial if "fitted" in rows else icon.umap_samples,
        )
    return replace(
        config.without_wandb(),
        icon=icon,
        n_epochs=min(config.n_epochs, EPOCHS),
        teacher_n_epochs=min(teacher.n_epochs, EPOCHS) if teacher else None,
        frac=1.0,
        log_dir=str(folder),
        resume=False,
        overwrite=False,
        save_step=None,
    )


def stage_counts(config: TrainConfig, teacher: TrainConfig | None) -> dict[str, int]:
    """Count how often a run goes through each stage. A stage that is not listed happens once."""
    counts = dict.fromkeys(("UMAP", "training", "evaluation", "saving"), config.n_epochs)
    every = config.icon.relabel_every if config.icon is not None else 0
    counts["labelling"] = math.ceil(config.n_epochs / every) if every else 1
    if teacher is not None:
        counts |= {f"teacher: {stage}": teacher.n_epochs for stage in counts}
    return counts


def forecast_seconds(
    timings: Sequence[Timing], rows: Mapping[str, Size], rounds: Mapping[str, Size]
) -> dict[str, float]:
    """Forecast the real run's seconds in each stage, from the trial's timings.

    `rows` has the sizes of the data, and `rounds` how often each stage runs. The trial's last round
    sets the pace. Any extra time in its first is warming up, and counts once.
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
    """Scale a timing to the real data. The first batch starts the loaders, so it is not scaled."""
    if len(timing.laps) < 2:
        return timing.seconds * growth
    return timing.seconds + (growth - 1) * len(timing.laps) * mean(timing.laps[1:])


def forecast_bytes(config: TrainConfig, folder: Path, rows: Mapping[str, Size]) -> int:
    """Forecast the largest size of the real run's folder, from the folder that its trial wrote."""
    sizes = {path: path.stat().st_size for path in folder.rglob("*") if path.is_file()}
    largest = max((size for path, size in sizes.items() if path.suffix == ".pth"), default=0)
    growth = max(size.real / size.trial for size in rows.values())
    total = sum(size * (growth if "_pred." in path.name else 1) for path, size in sizes.items())
    # Besides the kept epochs, there is the checkpoint before the last, and the one being written.
    kept = config.n_epochs // config.save_step if config.save_step else 0
    return round(total + (kept + 2) * largest)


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


def _host_bytes() -> int:
    """Measure this process's memory, plus what its loader workers do not share with it."""
    process = psutil.Process()
    total = process.memory_info().rss
    for worker in process.children():
        with suppress(psutil.Error):  # a worker ends with its epoch
            total += worker.memory_full_info().uss
    return total


def _smaller_batches(config: TrainConfig) -> str:
    flags = f"--batch_size {max(config.batch_size // 2, 1)}"
    if config.needs_target and config.unlabeled_batch_size:
        flags += f" --unlabeled_batch_size {max(config.unlabeled_batch_size // 2, 2)}"
    return (
        f"Halve the batches with {flags} --gradient_accumulation_steps "
        f"{2 * config.gradient_accumulation_steps}, or share them among GPUs with torchrun."
    )


@contextmanager
def _explaining_out_of_memory(config: TrainConfig) -> Iterator[None]:
    try:
        yield
    except (torch.OutOfMemoryError, MemoryError) as error:
        raise UserError(f"The run does not fit in memory. {_smaller_batches(config)}") from error


def _memory_warnings(config: TrainConfig, memory: PeakMemory) -> Iterator[str]:
    if memory.gpu and memory.gpu > NEARLY_FULL * _gpu_bytes():
        yield f"the GPU's memory is nearly full. {_smaller_batches(config)}"
    if memory.host > NEARLY_FULL * psutil.virtual_memory().total:
        yield (
            "the machine's memory is nearly full. Use fewer workers, with --loader_kwargs "
            "num_workers=2 --unlabeled_loader_kwargs num_workers=2, or smaller batches."
        )


def _describe(seconds: Mapping[str, float], memory: PeakMemory, disk: int, free: int) -> str:
    stages = {stage: time for stage, time in seconds.items() if stage != "loading"}
    lines = ["Forecast for the whole run, as hours:minutes:seconds:"]
    for stage, time in {**stages, "in all": sum(stages.values())}.items():
        lines.append(f"  {stage:22}{_clock(time):>10}" + "  (rough)" * (stage == "UMAP"))
    if "loading" in seconds:
        lines.append(f"Loading the checkpoint to resume took {seconds['loading']:.1f} s.")
    lines.append(f"Peak memory: {_size(memory.host)} of {_size(psutil.virtual_memory().total)}.")
    if memory.gpu:
        lines.append(f"Peak memory of a GPU: {_size(memory.gpu)} of {_size(_gpu_bytes())}.")
    lines.append(f"Disk: {_size(disk)}, with {_size(free)} free.")
    return "\n".join(lines)


def _gpu_bytes() -> int:
    return torch.cuda.mem_get_info()[1]


def _clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


def _size(count: int) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"
