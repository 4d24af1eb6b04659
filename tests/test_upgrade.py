"""Defaults may change between releases. A run keeps those that it began with."""

import json
from pathlib import Path

import pytest
from small import QUICK, SMALL, checkpoint, summary

from wilds_icon.options import as_words
from wilds_icon.wilds.settings.resolve import resolve

# What the first release resolved, for each recipe that has changed since.
FIRST_RELEASE = {
    ("amazon", "paper"): {"icon_threshold": 0.7, "icon_different_ratio": 0.5},
    ("camelyon17", "paper"): {
        "icon_self_training_weight": 1,
        "icon_cluster_weight": 1,
        "icon_cluster_backbone_epoch": None,
        "icon_eqinv_contrast_weight": 1,
        "icon_eqinv_variance_weight": 1,
    },
    ("civilcomments", "paper"): {"icon_threshold": 0.7, "icon_different_ratio": 0.5},
    ("globalwheat", "paper"): {"icon_different_ratio": 0.5},
    ("ogb-molpcba", "released"): {"schedule_epochs": None},
}


def write_config(folder, config, **more):
    """The first release recorded neither the settings that came later, nor which were given."""
    later = ("trial", "schedule_epochs", "icon_balanced", "icon_consistency_detached")
    stored = {name: value for name, value in config.items() if more or name not in later}
    Path(folder).mkdir(parents=True, exist_ok=True)
    Path(folder, "config.json").write_text(json.dumps({"format": 1, "config": stored, **more}))


@pytest.mark.parametrize(("dataset", "recipe"), FIRST_RELEASE)
def test_a_resumed_run_gets_the_defaults_that_it_began_with(cli, dataset, recipe):
    command = f"train --dry_run --algorithm ICON -d {dataset} --recipe {recipe} --resume"
    began = {"icon_consistency_detached": True, "icon_balanced": False}
    began |= FIRST_RELEASE[dataset, recipe]
    today, former = cli(command).json(), cli(command, as_words(began)).json()
    assert today != former

    write_config("logs", former)
    outcome = cli(command)
    assert outcome.json() == former
    assert "other defaults" in outcome.err
    assert cli(command, "--resume False").json() == today | {"resume": False}

    write_config("logs", today, given=[])
    assert cli(command).json() == today


def test_a_default_is_kept_and_a_flag_that_the_user_gave_must_be_given_again(cli):
    command = "train --dry_run --algorithm ICON -d digits --resume"
    began = cli(command, "--n_epochs 77").json()
    write_config("logs", began, given=["algorithm", "dataset"])
    assert cli(command).json() == began
    write_config("logs", began, given=["algorithm", "dataset", "n_epochs"])
    assert cli(command).json()["n_epochs"] != 77


def test_a_run_of_adapt_keeps_a_default_that_has_changed_but_no_flag_that_is_left_out(cli, numbers):
    cli(numbers, "--n_epochs 1 --steps_per_epoch 2 --verdict False").ok()
    cli(numbers, "--resume --verdict False").refused("--n_epochs was 1, not 7")
    stored = json.loads(Path("run/config.json").read_text())
    assert {"n_epochs", "steps_per_epoch", "verdict"} < set(stored["given"])
    Path("run/config.json").write_text(json.dumps(stored | {"given": []}))
    assert "has finished" in cli(numbers, "--resume").ok().err


def test_a_run_of_classic_that_is_older_than_the_reading_flags_resumes(cli):
    command = "classic office -s A -t D --dry_run --resume"
    stored = cli(command).json()
    assert stored.pop("white_is_zero")
    write_config("logs/A2D", stored)
    assert cli(command).json() == stored | {"white_is_zero": False}


def test_a_camelyon17_run_from_between_two_changes_keeps_its_own_values(cli):
    began = {
        "additional_train_transform": "randaugment",
        "optimizer": "SGD",
        "optimizer_kwargs": {"momentum": 0.9},
        "lr": 0.003,
        "scheduler": "FixMatchLR",
        "scheduler_kwargs": {},
        "unlabeled_batch_size": 126,
        "gradient_accumulation_steps": 4,
        "icon_cluster_weight": 30,
        "icon_consistency_weight": 0.1,
        "icon_same_ratio": 0.1,
        "icon_different_ratio": 0.005,
    }
    command = "train --dry_run --algorithm ICON -d camelyon17 --resume"
    stored = cli(command).json() | began
    del stored["icon_consistency_detached"]
    Path("logs").mkdir()
    Path("logs/config.json").write_text(json.dumps({"format": 1, "config": stored}))
    assert cli(command).json() == stored | {"icon_consistency_detached": True}


def test_a_run_that_is_older_than_the_quick_umap_resumes_with_umaps_own(cli):
    command = "train --dry_run --algorithm ICON -d digits --icon_umap_dim 8 --resume"
    stored = cli(command).json()
    assert stored.pop("icon_umap_components") == 128
    write_config("logs", stored)
    assert cli(command).json()["icon_umap_components"] == 0


@pytest.mark.parametrize("recipe", ["released", "robust", "modern"])
def test_amazons_other_recipes_keep_the_values_that_its_default_had(recipe):
    config = resolve({"algorithm": "ICON", "dataset": "amazon", "recipe": recipe})
    assert config.to_flags().items() >= FIRST_RELEASE["amazon", "paper"].items()


def test_a_flag_beats_a_former_value(cli):
    command = "train --dry_run --algorithm ICON -d globalwheat --resume"
    write_config("logs", cli(command, "--icon_different_ratio 0.5").json())
    assert cli(command, "--icon_different_ratio 0.2").json()["icon_different_ratio"] == 0.2


def test_a_sweep_that_began_with_former_values_gives_them_to_every_replicate(cli):
    command = "sweep --dry_run -d globalwheat --log_dir runs"
    write_config("runs/seed_1", cli(command, "--icon_different_ratio 0.5").json()["seed_1"])
    for flags, expected in (("", 0.5), ("--overwrite", 0.005)):
        ratios = [it["icon_different_ratio"] for it in cli(command, flags).json().values()]
        assert ratios == [expected] * 3


@pytest.mark.parametrize("dataset", ["amazon", "civilcomments", "ogb-molpcba"])
def test_released_sizes_these_schedules_by_two_epochs(dataset):
    flags = {"algorithm": "ICON", "dataset": dataset}
    assert resolve(flags | {"recipe": "released"}).schedule_epochs == 2
    assert resolve(flags).schedule_epochs is None


@pytest.mark.slow
def test_the_rate_falls_on_after_the_epochs_that_size_its_schedule(cli, loop, miniature):
    flags = "-d ogb-molpcba --root_dir", miniature("ogb-molpcba"), QUICK, SMALL["ogb-molpcba"]
    cli("train --algorithm ICON --recipe released --frac 0.25", loop, *flags, "--n_epochs 4").ok()
    (group,) = checkpoint()["icon"]["optimizer"]["param_groups"]
    assert group["lr"] == pytest.approx(summary()["config"]["lr"] * (1 + 10 * 4 / 2) ** -0.75)
