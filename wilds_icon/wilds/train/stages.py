"""Takes a `train` run from start to end, in either loop: checks, teacher, student and summary.

The teacher is a model of the labelled data alone. Noisy Student takes its labels from it, and
`--verdict` compares with it. Unless the user gives one, it is trained first, as an ERM run.
"""

import logging
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

import torch

from wilds_icon.errors import DivergedError, UserError
from wilds_icon.runs.checkpoints import previous_checkpoint, read_checkpoint, recover_checkpoint
from wilds_icon.runs.folder import Metrics, metrics_by_epoch, read_summary
from wilds_icon.runs.lock import locked
from wilds_icon.runtime import processes
from wilds_icon.runtime.devices import require_usable
from wilds_icon.runtime.stopwatch import timed
from wilds_icon.training.learner import Learner
from wilds_icon.training.log import require_tracker
from wilds_icon.wilds.data.datasets import Datasets
from wilds_icon.wilds.data.training_data import has_classes
from wilds_icon.wilds.settings.limits import BUILTIN_MODELS
from wilds_icon.wilds.settings.resolve import dataset_recipes
from wilds_icon.wilds.settings.train import PLAIN_TUNING, TrainConfig, has_single_view
from wilds_icon.wilds.train.builtin_loop import BuiltinLoop
from wilds_icon.wilds.train.checkpoints import resume_position
from wilds_icon.wilds.train.folder import TrainFolder, describe_summary, write_summary
from wilds_icon.wilds.train.review import review

REMEDY = "Try a lower --lr, or --max_grad_norm."
TEACHER_REMEDY = (
    "This was the teacher: train one with --algorithm ERM and a lower --lr, and give it as "
    "--teacher_model_path."
)
# The flags that the teacher takes over where the user gave them. All else is WILDS' default.
INHERITED_FLAGS = (
    "dataset", "loop", "wilds_dir", "device", "seed",
    "root_dir", "download", "version", "split_scheme", "dataset_kwargs", "frac",
    "model", "model_kwargs", "pretrained_model_path", "load_featurizer_only", "freeze_backbone",
    "transform", "target_resolution", "randaugment_n", "max_token_length",
    "batch_size", "loader_kwargs", "train_loader", "groupby_fields", "uniform_over_groups",
    "distinct_groups", "n_groups_per_batch",
    "resume", "overwrite", "progress_bar", "log_every",
)  # fmt: skip
OPTIMIZER_FLAGS = ("optimizer", "optimizer_kwargs", "lr", "weight_decay")
BUILTIN_LOOP_FLAGS = ("precision", "compile", "checkpoint_minutes")

logger = logging.getLogger(__name__)


class Loop(Protocol):
    """What the stages need of a training loop: `BuiltinLoop` or `WildsLoop`."""

    def configure(self, flags: Mapping[str, Any]) -> TrainConfig:
        """Resolve the flags that the user gave."""

    def learner(self, config: TrainConfig, datasets: Datasets) -> Learner:
        """Build the learner that a run of our objective starts with."""

    def check(self, config: TrainConfig, datasets: Datasets) -> None:
        """Raise what `run` would raise about the model and its weights. Write nothing."""

    def run(self, config: TrainConfig, datasets: Datasets) -> None:
        """Train, or with `--eval_only` evaluate, and write WILDS' files."""


def run_stages(loop: Loop, flags: Mapping[str, Any], config: TrainConfig) -> None:
    """Claim the device, lock the run's folder, and train."""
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
    # Only WILDS' loop logs a run that does not train.
    require_tracker(config.to_flags(), logs_evaluations=config.loop == "wilds")
    teacher, is_ready, teacher_loop = None, False, loop_for_teacher(loop, config)
    if trains_teacher(config):
        if folder.evaluates_given_file:
            raise UserError(
                f"The checkout's {config.algorithm} loads a teacher even to evaluate. Give "
                f"--teacher_model_path."
            )
        teacher = teacher_loop.configure(teacher_flags(flags, config))
        teacher = teacher.preprocessing_as(config.to_flags())
        is_ready = teacher_is_ready(teacher)
        if not is_ready:
            _check(TrainFolder(teacher))
            TrainFolder(teacher).check_inputs_survive(teacher)

    student = with_given_teacher(config)
    if config.eval_only:
        read_checkpoint(folder.checkpoint_to_evaluate())
    else:
        folder.check_inputs_survive(student)
    with processes.main_first():
        datasets = datasets or Datasets(config)
        loop.check(student, datasets)

    teacher_scores = None
    if teacher is not None:
        if is_ready:
            logger.info("Reusing the teacher in %s.", teacher.log_dir)
        else:
            logger.info("Training the teacher: ERM for %d epochs.", teacher.n_epochs)
            with timed("teacher"):
                result = _train(
                    teacher_loop, TrainFolder(teacher), teacher, datasets, is_teacher=True
                )
            logger.info("%s", result)
        student = with_trained_teacher(config, teacher)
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


def _check(folder: TrainFolder) -> None:
    """Recover a damaged checkpoint if the run resumes, and check that it may use its folder."""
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
    """Train the teacher or the student, write its summary, and return that in words.

    The folder records the user's settings, while `config` also has the teacher's path.
    """
    last, splits = folder.checkpoint("last"), list(datasets.labeled.split_dict)

    def begin() -> None:
        if folder.resumes:
            folder.rewind(*resume_position(last), splits)
        folder.begin(splits)

    def finish(findings: Mapping[str, Any]) -> str:
        teacher = {"path": config.teacher_model_path, "val": teacher_scores}
        summary = write_summary(folder, splits, teacher if teacher_scores else None, findings)
        previous_checkpoint(folder.checkpoint("last")).unlink(missing_ok=True)
        return f"{describe_summary(summary)}\nThe run is in {folder.path}."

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
        require_usable(torch.device("cuda", index))
    if count:
        torch.cuda.set_device(config.device[0])


@contextmanager
def scratch_folder(log_dir: Path) -> Iterator[Path]:
    """Make a temporary folder that all processes share, on the same disk as `log_dir`."""
    parent = next(path for path in (log_dir, *log_dir.parents) if path.is_dir())
    folder = processes.on_main(lambda: tempfile.mkdtemp(prefix=".scratch-", dir=parent))
    try:
        yield Path(folder)
        processes.collect(None)  # until every process has finished with it
    finally:
        if processes.rank() == 0:
            shutil.rmtree(folder, ignore_errors=True)


def trains_teacher(config: TrainConfig) -> bool:
    return config.needs_teacher and config.teacher_model_path is None


def loop_for_teacher(loop: Loop, student: TrainConfig) -> Loop:
    """Return the loop that trains the teacher, given the student's loop."""
    is_other = student.loop == "wilds" and teaches_in_builtin_loop(student)
    return BuiltinLoop() if is_other else loop


def teaches_in_builtin_loop(student: TrainConfig) -> bool:
    """Say whether the built-in loop trains the teacher.

    It does so for a student in WILDS' loop too, if the student is tuned in a way that WILDS' ERM
    cannot be, and the built-in loop has the model and the data set.
    """
    tuning = {name: getattr(student, name) for name in PLAIN_TUNING} | {"pass_batch_size": None}
    is_tuned = tuning != PLAIN_TUNING or student.recipe == "modern" or student.replaces_randaugment
    has_model = student.has_hub_model or student.model in BUILTIN_MODELS
    can_train = has_model and student.dataset in dataset_recipes()
    return student.loop == "builtin" or (is_tuned and can_train)


def teacher_flags(flags: Mapping[str, Any], student: TrainConfig) -> dict[str, Any]:
    """Return the flags of the teacher's run: ERM on the strong view, in LOG_DIR/teacher."""
    teacher = {name: flags[name] for name in INHERITED_FLAGS if name in flags}
    teacher |= {"algorithm": "ERM", "log_dir": str(Path(student.log_dir, "teacher"))}
    # A fork may have other defaults for these, which the recipe has overruled.
    teacher |= {"frac": student.frac, "train_loader": student.train_loader}
    if student.has_hub_model:  # WILDS has no size for it, and its rate may be too high
        teacher |= {name: flags[name] for name in OPTIMIZER_FLAGS if name in flags}
        if student.target_resolution is not None:
            teacher["target_resolution"] = student.target_resolution
    if teacher.get("batch_size") == 1:  # without unlabelled data, BatchNorm would see one sample
        del teacher["batch_size"]
    if student.additional_train_transform and not has_single_view(student.to_flags()):
        teacher["additional_train_transform"] = "randaugment"
    if student.teacher_n_epochs is not None:
        teacher["n_epochs"] = student.teacher_n_epochs
    if teaches_in_builtin_loop(student):  # WILDS' own ERM has none of these
        teacher |= {name: getattr(student, name) for name in BUILTIN_LOOP_FLAGS} | {
            "loop": "builtin"
        }
        teacher |= {name: flags[name] for name in PLAIN_TUNING if name in flags}
        if student.replaces_randaugment:
            teacher["additional_train_transform"] = student.additional_train_transform
        if student.has_graded_rates:  # the rates are shares of the student's --lr
            teacher |= {name: flags[name] for name in OPTIMIZER_FLAGS if name in flags}
            teacher |= {"lr": student.lr, "optimizer": student.optimizer}
        if student.recipe == "modern":
            teacher["recipe"] = "modern"
    return teacher


def teacher_is_ready(teacher: TrainConfig) -> bool:
    """Say whether an earlier launch finished this teacher. Refuse one with other settings."""
    folder = TrainFolder(teacher)
    if not (folder.summary.exists() and folder.checkpoint("best").exists()):
        return False
    changes = folder.changes(ignored=("loop", "precision"))
    if changes and not teacher.overwrite:
        raise UserError(
            f"The teacher in {folder.path} had other settings: {changes}. Use it all the same "
            f"with --teacher_model_path {folder.path}, or train a new one with --overwrite."
        )
    return not changes


def with_given_teacher(config: TrainConfig) -> TrainConfig:
    """Find the checkpoint of a given teacher. ICON starts from it, unless given other weights."""
    if not config.needs_teacher or config.teacher_model_path is None:
        return config
    path = config.teacher_model_path
    if Path(path).is_dir():
        path = str(TrainFolder(config, path).checkpoint("best"))
    start = config.pretrained_model_path
    if config.algorithm == "ICON" and start in (None, config.teacher_model_path):
        start = path
    return replace(config, teacher_model_path=path, pretrained_model_path=start)


def with_trained_teacher(student: TrainConfig, teacher: TrainConfig) -> TrainConfig:
    """Start the student from its teacher, which itself began from any given weights."""
    path = str(TrainFolder(teacher).checkpoint("best"))
    return replace(
        student, teacher_model_path=path, pretrained_model_path=path, load_featurizer_only=False
    )


@timed("teacher")
def _score_given_teacher(loop: Loop, student: TrainConfig, datasets: Datasets) -> Metrics | None:
    """Evaluate the teacher on this run's `val`, whatever data its own run was scored on."""
    logger.info("Scoring the teacher on `val`.")
    with scratch_folder(Path(student.log_dir)) as path:
        config = evaluation_of_teacher(student, path)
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


def evaluation_of_teacher(student: TrainConfig, log_dir: Path) -> TrainConfig:
    """Return the config that evaluates a given teacher on `val`, into an empty folder."""
    config = replace(
        student.without_wandb(),
        eval_only=True,
        trial=False,
        resume=False,
        log_dir=str(log_dir),
        pretrained_model_path=student.teacher_model_path,
        teacher_model_path=None,
        load_featurizer_only=False,
        evaluate_all_splits=False,
        eval_splits=("val",),
        save_pred=False,
    )
    return config if config.icon else replace(config, algorithm="ERM", unlabeled_split=None)
