"""Runs a sweep's jobs: in turn, on several GPUs, or through Slurm.

Each launcher runs all the jobs, and returns the reason for each failure under the job's name.
"""

import logging
import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from queue import Empty, SimpleQueue
from threading import Event
from typing import Any, NamedTuple

from wilds_icon.errors import UserError, as_user_error

SLURM_DEFAULTS = {"gpus_per_node": 1, "cpus_per_task": 12, "mem_gb": 64, "timeout_min": 2880}
# Slurm warns a job 90 seconds before its time is up. A run gets this many of them to save itself.
SECONDS_TO_SAVE = 60
# How long a job whose run got SIGTERM waits for Slurm to end it.
SECONDS_TO_LINGER = 900
logger = logging.getLogger(__name__)


class Job(NamedTuple):
    """One `train` command, and the folder that it writes."""

    name: str
    command: tuple[str, ...]
    folder: Path

    @property
    def finished(self) -> bool:
        return (self.folder / "summary.json").exists()

    @property
    def log(self) -> Path:
        return self.folder.with_suffix(".log")

    def begun_at(self) -> int | None:
        """Return the time at which a run last began in the folder, if any did."""
        with suppress(FileNotFoundError):
            return (self.folder / "config.json").stat().st_mtime_ns
        return None


def run(job: Job, gpu: str | None = None, *, echo: bool = False) -> str | None:
    """Run one job with its output in a file beside its folder. Return why it failed, if it did."""
    log = job.log
    log.parent.mkdir(parents=True, exist_ok=True)
    logger.info(
        "Starting %s%s, with its output in %s.", job.name, f" on GPU {gpu}" * bool(gpu), log
    )
    environment = os.environ | {"PYTHONUNBUFFERED": "1"}
    if gpu is not None:
        environment["CUDA_VISIBLE_DEVICES"] = gpu
    with (
        log.open("ab", buffering=0) as file,
        subprocess.Popen(
            job.command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        ) as process,
    ):
        start = file.tell()
        for line in process.stdout or ():
            file.write(line)
            if echo:
                print(line.decode(errors="replace"), end="", file=sys.stderr)
    return _failure(job, process.returncode, start)


def _failure(job: Job, status: int, start: int) -> str | None:
    """Say why a job failed, if it did. Its output begins at byte `start` of its log."""
    if status == 0:
        return None
    last = b"no output"
    with job.log.open("rb") as file:
        file.seek(start)
        for line in file:
            last = line.strip() or last
    return f"status {status}, see {job.log}. It ended: {last.decode(errors='replace')}"


class SlurmTask:
    """Runs one job within Slurm, so that it goes on after a pre-emption or a time limit.

    submitit calls `checkpoint` when Slurm warns of the end, and requeues what that returns.
    """

    def __init__(self, job: Job, begun_at: int | None, *, requeued: bool = False) -> None:
        """`begun_at` is the job's `begun_at()` at the time when it was first submitted."""
        self.job, self.begun_at, self.requeued = job, begun_at, requeued
        self.process: subprocess.Popen[bytes] | None = None

    def __call__(self) -> str | None:
        """Return why the job failed, if it did."""
        self.job.log.parent.mkdir(parents=True, exist_ok=True)
        with self.job.log.open("ab") as file:
            start = file.tell()
            self.process = subprocess.Popen(
                self.command(),
                env=os.environ | {"PYTHONUNBUFFERED": "1"},
                stdout=file,
                stderr=subprocess.STDOUT,
                # Slurm's warning reaches every process, and would kill the run unsaved.
                preexec_fn=lambda: signal.signal(signal.SIGUSR2, signal.SIG_IGN),
            )
        while (status := self.process.poll()) is None:  # `wait` would lock `checkpoint` out
            time.sleep(0.2)
        if status in (128 + signal.SIGTERM, -signal.SIGTERM):
            # Both a pre-emption and `scancel` begin so. Slurm knows which, and requeues the job
            # in the first case. A result from us would report it as over.
            time.sleep(SECONDS_TO_LINGER)
        return _failure(self.job, status, start)

    def command(self) -> tuple[str, ...]:
        """Return the command. A requeued job resumes, unless the folder still has an older run."""
        requeued = self.requeued or int(os.environ.get("SLURM_RESTART_COUNT", "0")) > 0
        earlier_run_remains = self.begun_at is not None and self.begun_at == self.job.begun_at()
        if requeued and not earlier_run_remains:
            return (*self.job.command, "--overwrite=False", "--resume")
        return self.job.command

    def checkpoint(self) -> Any:
        """Have the run save itself and stop, and return the task that continues it."""
        from submitit.helpers import DelayedSubmission

        if self.process is not None:
            self.process.terminate()
            try:
                self.process.wait(SECONDS_TO_SAVE)
            except subprocess.TimeoutExpired:
                self.process.kill()
        return DelayedSubmission(SlurmTask(self.job, self.begun_at, requeued=True))


def in_turn(jobs: Sequence[Job]) -> dict[str, str]:
    """Run the jobs one after another, and show their output."""
    return {job.name: why for job in jobs if (why := run(job, echo=True))}


def on_gpus(jobs: Sequence[Job], gpus: Sequence[int]) -> dict[str, str]:
    """Run one job at a time on each GPU. The GPUs are numbered among the visible ones."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = [visible.split(",")[gpu] if visible else str(gpu) for gpu in gpus]
    waiting: SimpleQueue[Job] = SimpleQueue()
    for job in jobs:
        waiting.put(job)
    failures, stopping = {}, Event()

    def work(gpu: str) -> None:
        while not stopping.is_set():
            try:
                job = waiting.get_nowait()
            except Empty:
                return
            if why := run(job, gpu):
                failures[job.name] = why

    with ThreadPoolExecutor(len(names)) as pool:
        try:
            list(pool.map(work, names))
        finally:
            stopping.set()  # after Ctrl-C, no further job starts
    return failures


def on_slurm(jobs: Sequence[Job], folder: Path, parameters: Mapping[str, Any]) -> dict[str, str]:
    """Submit the jobs as one array, and wait for them."""
    if find_spec("submitit") is None:
        raise UserError("--slurm needs submitit. Run `pip install submitit`, the extra `slurm`.")
    import submitit

    settings = {"name": "wilds-icon", **SLURM_DEFAULTS, **parameters}
    # submitit takes these when the executor is made, and the others afterwards.
    limits = {key: settings.pop(key) for key in parameters if key.endswith("max_num_timeout")}
    refusals = RuntimeError, NameError, AssertionError, submitit.core.utils.FailedJobError
    with as_user_error("Cannot submit to Slurm", *refusals):
        executor = submitit.AutoExecutor(folder, settings.pop("cluster", "slurm"), **limits)
        # Some clusters requeue only the jobs that ask for it.
        extra = settings.pop("additional_parameters", {})
        extra = {"requeue": True, **settings.pop("slurm_additional_parameters", extra)}
        executor.update_parameters(slurm_additional_parameters=extra, **settings)
        tasks = [SlurmTask(job, job.begun_at()) for job in jobs]
        submitted = dict(zip(jobs, executor.submit_array(tasks), strict=True)) if jobs else {}
    for job, handle in submitted.items():
        logger.info(
            "%s is Slurm's job %s. It runs on if you stop waiting.", job.name, handle.job_id
        )
    failures = {}
    for job, handle in submitted.items():
        if handle.exception():
            failures[job.name] = f"Slurm's job {handle.job_id} ended early, see {folder}"
        elif why := handle.result():
            failures[job.name] = why
    return failures
