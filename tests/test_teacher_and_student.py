"""A run with a teacher says how the two compare on `val`."""

import shutil
from pathlib import Path

import pytest
import torch
from small import checkpoint, summary

from wilds_icon.wilds.train.folder import is_worse

DIGITS = "--dataset digits --frac 0.1 --batch_size 16 --unlabeled_batch_size 8 --n_epochs 1"
STUDENT = f"{DIGITS} --algorithm ICON --icon_self_training noisy_student --teacher_n_epochs 2"
# A student that forgets all it knew.
FORGETFUL = "--weight_decay 30 --lr 0.03"


def on_val(folder):
    return summary(folder)["metrics"]["val"]["acc_avg"]


def test_a_worse_student_is_kept_with_a_warning(cli, loop):
    outcome = cli("train", STUDENT, loop, FORGETFUL).ok()
    teacher, student = on_val("logs/teacher"), on_val("logs")
    assert student < teacher
    assert summary()["teacher"]["val"]["acc_avg"] == teacher
    assert summary()["teacher"]["student_is_worse"]
    comparison, warning, collapse, _ = outcome.out.splitlines()[-4:]
    assert comparison == f"On val, the teacher has {teacher:.4f} and the student {student:.4f}."
    assert warning.startswith("Warning: the student is worse")
    assert summary()["teacher"]["path"] in warning
    assert collapse.startswith("Warning: The predictions for the new data have collapsed: 100%")
    assert summary()["class_shares"]["warning"] in collapse
    kept, teachers = (checkpoint(it, "best")["algorithm"] for it in ("logs", "logs/teacher"))
    assert not torch.equal(kept["model.fc.weight"], teachers["model.fc.weight"])


@pytest.mark.parametrize(
    "algorithm",
    [
        "ICON --icon_self_training noisy_student",
        pytest.param("NoisyStudent", marks=pytest.mark.slow),
    ],
)
def test_a_given_teacher_is_scored_on_the_students_val(cli, loop, algorithm):
    cli("train --algorithm ERM --log_dir erm", DIGITS, loop, "--lr 1e-6").ok()
    shutil.copy(next(Path("erm").glob("*best_model.pth")), "teacher.pth")
    little_heed = "--teacher_model_path teacher.pth --self_training_lambda 0.01"
    outcome = cli("train --algorithm", algorithm, DIGITS, loop, little_heed)
    warned, teacher = "Warning: the student" in outcome.ok().out, summary()["teacher"]
    assert (teacher["path"], teacher["val"]["acc_avg"]) == ("teacher.pth", on_val("erm"))
    assert warned == teacher["student_is_worse"] == (on_val("logs") < on_val("erm"))
    assert not list(Path().rglob(".scratch*"))


@pytest.mark.slow
def test_a_sweep_shows_both_for_each_replicate(cli, launched):
    lines = cli("sweep --log_dir runs", STUDENT, FORGETFUL).ok().out.splitlines()
    *rows, warning = lines[-7:-3]
    assert lines[-1].startswith("Warning, for seed_2: The predictions for the new data have coll")
    for seed, row in enumerate(rows):
        teacher, student = on_val(f"runs/seed_{seed}/teacher"), on_val(f"runs/seed_{seed}")
        assert row.endswith(f"on val:  teacher {teacher:.4f}  student {student:.4f}")
    assert warning.endswith("worse than its teacher in seed_0, seed_1, seed_2.")


@pytest.mark.parametrize(
    ("student", "teacher", "lower_is_better", "expected"),
    [
        (0.5, 0.5, False, False),
        (0.4, 0.5, False, True),
        (0.4, 0.5, True, False),
        (0.6, 0.5, True, True),
        (None, 0.5, True, True),
        (0.5, None, False, False),
    ],
)
def test_worse_follows_the_metrics_direction(student, teacher, lower_is_better, expected):
    assert is_worse(student, teacher, {"val_metric_decreasing": lower_is_better}) is expected
