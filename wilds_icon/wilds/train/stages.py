"""A run from start to end, in either loop: every check, the teacher, the student, the summary."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

import torch

from wilds_icon.errors import DivergedError, UserError
from wilds_icon.runs.checkpoints import previous_checkpoint, read_checkpoint, recover_checkpoint
from wilds_icon.runs.folder import Metrics, metrics_by_epoch, read_summary
from wilds_icon.runs.lock import locked
from wilds_icon.runtime import processes
from wilds_icon.runtime.stopwatch import timed
from wilds_icon.training.learner import Learner
from wilds_icon.training.log import require_tracker
from wilds_icon.wilds.data.datasets import Datasets
from wilds_icon.wilds.data.training_data import has_classes
from wilds_icon.wilds.settings.train import TrainConfig
from wilds_icon.wilds.train import teacher as teachers
from wilds_icon.wilds.train.builtin_loop import BuiltinLoop
from wilds_icon.wilds.train.checkpoints import position
from wilds_icon.wilds.train.folder import TrainFolder
from wilds_icon.wilds.train.review import review
from wilds_icon.wilds.train.scratch import scratch_folder
from wilds_icon.wilds.train.summary import describe, write_summary

REMEDY = "Try a lower --lr, or --max_grad_norm."
TEACHER_REMEDY = (
    "This was the teacher: train one with --algorithm ERM and a lower --lr, and give it as "
    "--teacher_model_path."
)
logger = logging.getLogger(__name__)


class Loop(Protocol):
    def configure(self, flags: Mapping[str, Any]) -> TrainConfig:
        """Resolve the flags that the user gave."""

    def learner(self, config: TrainConfig, datasets: Datasets) -> Learner:
        """Build the learner that a run of our objective starts with."""

    def check(self, config: TrainConfig, datasets: Datasets) -> None:
        """Raise what `run` would raise about the model and its weights. Write nothing."""

    def run(self, config: TrainConfig, datasets: Datasets) -> None:
        """Train, or with `--eval_only` evaluate, and write WILDS' files."""


def teachers_loop(loop: Loop, student: TrainConfig) -> Loop:
    """Return the loop that trains the teacher of a student who is in this one."""
    is_other = student.loop == "wilds" and teachers.teaches_in_builtin_loop(student)
    return BuiltinLoop() if is_other else loop


def run_stages(loop: Loop, flags: Mapping[str, Any], config: TrainConfig) -> None:
    claim_device(config)
    with locked(Path(config.log_dir)):
        train_stages(loop, flags, config)


def train_stages(
    loop: Loop, flags: Mapping[str, Any], config: TrainConfig, datasets: Datasets | None = None
) -> TrainConfig:
    """Run the stages, and return the student's config with the path of its teacher.

    Nothing is written or removed until every check of both stages has passed.
    """
    if (began := TrainFolder(config).flags_to_continue()) is not None:
        config = config.preprocessing_as(began)
    folder = TrainFolder(config)
    _check(folder)
    require_tracker(config.to_flags())
    teacher, teacher_is_ready, teaching = None, False, teachers_loop(loop, config)
    if teachers.trains_teacher(config):
        if folder.evaluates_given_file:
            raise UserError(
                f"The checkout's {config.algorithm} loads a teacher even to evaluate. Give "
                f"--teacher_model_path."
            )
        teacher = teaching.configure(teachers.teacher_flags(flags, config))
        teacher = teacher.preprocessing_as(config.to_flags())
        teacher_is_ready = teachers.teacher_is_ready(teacher)
        if not teacher_is_ready:
            _check(TrainFolder(teacher))
            TrainFolder(teacher).check_inputs_survive(teacher)

    student = teachers.with_given_teacher(config)
    if config.eval_only:
        read_checkpoint(folder.checkpoint_to_evaluate())
    else:
        folder.check_inputs_survive(student)
    with processes.main_first():
        datasets = datasets or Datasets(config)
        loop.check(student, datasets)

    teacher_scores = None
    if teacher is not None:
        if teacher_is_ready:
            logger.info("Reusing the teacher in %s.", teacher.log_dir)
        else:
            logger.info("Training the teacher: ERM for %d epochs.", teacher.n_epochs)
            with timed("teacher"):
                result = _train(teaching, TrainFolder(teacher), teacher, datasets, is_teacher=True)
            logger.info("%s", result)
        student = teachers.with_trained_teacher(config, teacher)
        teacher_scores = read_summary(TrainFolder(teacher).path)["metrics"]["val"]
    elif config.needs_teacher and not config.eval_only:
        teacher_scores = _score_given_teacher(loop, student, datasets)
    if config.eval_only:
        evaluated, start = folder.checkpoint_to_evaluate(), config.pretrained_model_path
        logger.info("Evaluating %s.", evaluated)
        if start is not None and Path(start).resolve() != evaluated.resolve():
            logger.info("Note: to evaluate %s instead, choose a --log_dir with no run.", start)
        loop.run(student, datasets)
    else:
        processes.print_once(_train(loop, folder, student, datasets, teacher_scores))
    return student


@timed("teacher")
def _score_given_teacher(loop: Loop, student: TrainConfig, datasets: Datasets) -> Metrics | None:
    """Evaluate the teacher on this run's `val`, whatever data its own run was scored on."""
    logger.info("Scoring the teacher on `val`.")
    with scratch_folder(Path(student.log_dir)) as path:
        config = teachers.evaluation_of_teacher(student, path)
        try:
            loop.run(config, datasets)
        except UserError as error:
            if student.icon is not None:
                raise
            # WILDS' Noisy Student takes teachers of more layouts than its ERM can evaluate.
            logger.warning("The student will not be compared with its teacher. %s", error)
            return None
        history = processes.on_main(lambda: metrics_by_epoch(TrainFolder(config).metrics("val")))
    return history.popitem()[1]


def _check(folder: TrainFolder) -> None:
    if folder.config.resume:
        processes.on_main(lambda: recover_checkpoint(folder.checkpoint("last")))
    folder.check()


def _train(
    loop: Loop,
    folder: TrainFolder,
    config: TrainConfig,
    datasets: Datasets,
    teacher_scores: Metrics | None = None,
    *,
    is_teacher: bool = False,
) -> str:
    """Train one stage. The folder records the user's settings; `config` also has the teacher."""
    last, splits = folder.checkpoint("last"), list(datasets.labeled.split_dict)

    def begin() -> None:
        if folder.resumes:
            folder.rewind(*position(last), splits)
        folder.begin(splits)

    def finish(findings: Mapping[str, Any]) -> str:
        teacher = {"path": config.teacher_model_path, "val": teacher_scores}
        summary = write_summary(folder, splits, teacher if teacher_scores else None, findings)
        previous_checkpoint(folder.checkpoint("last")).unlink(missing_ok=True)
        return f"{describe(summary)}\nThe run is in {folder.path}."

    processes.on_main(begin)
    try:
        loop.run(config, datasets)
    except DivergedError as error:
        kept = f"The last good checkpoint is {last}" if last.exists() else "No checkpoint was saved"
        remedy = TEACHER_REMEDY if is_teacher else REMEDY
        raise DivergedError(f"{error} {kept}. {remedy}") from error
    findings = {}
    if config.icon is not None and has_classes(datasets.labeled) and not is_teacher:
        with timed("review"):
            findings = review(config, loop.learner(config, datasets))
    return processes.on_main(lambda: finish(findings))


def claim_device(config: TrainConfig) -> None:
    """Make "cuda" mean the first GPU of `--device`, or refuse a launch that cannot work."""
    if processes.launched_as_several():
        if config.loop == "wilds":
            raise UserError("WILDS' loop runs in one process. For several, use --loop builtin.")
        if config.device != (0,):
            raise UserError("Each process takes the GPU of its local rank. Leave out --device.")
        processes.connect()
        return
    count = torch.cuda.device_count()
    if max(config.device) >= max(count, 1):
        raise UserError(f"--device {max(config.device)} does not exist: there are {count} GPUs.")
    for index in config.device if count else ():
        processes.require_usable(torch.device("cuda", index))
    if count:
        torch.cuda.set_device(config.device[0])
