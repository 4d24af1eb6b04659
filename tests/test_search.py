"""`sweep --search`, and the marks that `submit` names."""

import json
import shlex
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from small import summary
from test_leaderboard import sweep_flags

from wilds_icon.wilds.settings.resolve import resolve
from wilds_icon.wilds.submission import TEST_DOMAIN, marks
from wilds_icon.wilds.sweep import best_trial, search_ranges, trial_values


def test_a_search_chooses_on_val_and_prints_the_replicates_command(cli, miniature, launched):
    words = sweep_flags("fmow", miniature("fmow")), "--algorithm ERM --log_dir runs"
    cli(*words, "--search 2").ok()
    first = Path("runs/search_1/summary.json").stat().st_mtime_ns
    out = cli(*words, "--search 3").ok().out
    assert Path("runs/search_1/summary.json").stat().st_mtime_ns == first

    runs = [summary(f"runs/search_{number}") for number in range(3)]
    assert len({run["config"]["lr"] for run in runs}) == 3
    assert not list(Path("runs").rglob("*test*"))
    best = max(runs, key=lambda run: run["metrics"]["val"][run["config"]["val_metric"]])
    record = json.loads(Path("runs/search.json").read_text())
    assert record["runs"][record["chosen"]]["values"] == {"lr": best["config"]["lr"]}
    program, *command = shlex.split(out.splitlines()[-1])
    replicates = cli([Path(word) for word in command], "--dry_run").json()
    assert program == "wilds-icon"
    assert [it["lr"] for it in replicates.values()] == [best["config"]["lr"]] * 3
    assert all(it["evaluate_all_splits"] for it in replicates.values())


def test_a_search_leaves_the_users_flags_alone(cli):
    search = "sweep -d fmow --log_dir runs --dry_run --search"
    configs = cli(search, "4 --recipe modern --lr 0.5").json().values()
    assert {it["lr"] for it in configs} == {0.5}
    assert len({it["backbone_lr_share"] for it in configs}) == 4
    cli(search, "4 --lr 0.5").refused("nothing left to search")
    cli(search, "0").refused("--search must be between 1 and")


@given(st.integers(0, 999))
def test_draws_lie_in_wilds_range(number):
    config = resolve({"algorithm": "ICON", "dataset": "poverty"}).to_flags()
    ranges = search_ranges(config, ())
    assert ranges == {"lr": [7.5e-4, 7.5e-2]}
    assert 7.5e-4 <= trial_values(config, ranges, number)["lr"] <= 7.5e-2


def test_a_run_without_a_finite_score_is_never_chosen():
    scores = {"a": float("nan"), "b": None, "c": 0.2, "d": 0.7}
    assert best_trial(scores, decreasing=False) == "d"
    assert best_trial(scores, decreasing=True) == "c"
    assert best_trial({"a": None}, decreasing=False) is None


@pytest.mark.parametrize(
    ("dataset", "flags", "expected"),
    [
        ("camelyon17", {}, ("no", "no", "yes")),
        ("camelyon17", {"algorithm": "ERM"}, ("no", "no", "no")),
        ("camelyon17", {"recipe": "modern"}, ("yes", "yes", "yes")),
        ("camelyon17", {"model_kwargs": {"pretrained": True}}, ("yes", "no", "yes")),
        ("camelyon17", {"pretrained_model_path": "swav.pth"}, ("only if", "no", "yes")),
        ("camelyon17", {"unlabeled_split": "val_unlabeled"}, ("no", "no", "no")),
        ("iwildcam", {}, ("no", "no", "no")),
        ("iwildcam", {"model": "resnet101"}, ("no", "yes", "no")),
        (
            "iwildcam",
            {"augment": "copy_paste", "augment_kwargs": {"masks": "m"}},
            ("yes", "no", "no"),
        ),
        ("civilcomments", {"recipe": "modern"}, ("yes", "yes", "no")),
    ],
)
def test_the_leaderboards_marks(dataset, flags, expected):
    found = marks(resolve({"algorithm": "ICON", "dataset": dataset} | flags))
    answers = [found[mark] for mark in ("outside data", "a non-standard model", TEST_DOMAIN)]
    assert all(map(str.startswith, answers, expected))
