"""Flags, recipes and --dry_run."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from wilds_icon.cli.main import build_parser
from wilds_icon.cli.wilds import flag_names
from wilds_icon.method.terms import TERMS
from wilds_icon.wilds.settings.limits import ALGORITHMS
from wilds_icon.wilds.settings.resolve import dataset_recipes, resolve, shared_recipe
from wilds_icon.wilds.settings.train import TrainConfig
from wilds_icon.wilds.train.stages import teacher_flags

CAMELYON = "train --dry_run --algorithm ICON --dataset camelyon17"
DIGITS = "train --dry_run --algorithm ICON --dataset digits"
# The authors' camelyon17 command, under our names.
RELEASED = {
    "unlabeled_split": "test_unlabeled", "batch_size": 42, "unlabeled_batch_size": 126,
    "n_epochs": 1, "gradient_accumulation_steps": 4, "lr": 0.00092, "scheduler": "FixMatchLR",
    "model": "densenet121", "target_resolution": [96, 96], "weight_decay": 0.01,
    "load_featurizer_only": True, "icon_dropout": 0, "icon_confident_pairs": "cosine",
    "icon_same_ratio": 0.1, "icon_different_ratio": 0.005, "icon_same_bound": None,
    "icon_cluster_backbone_epoch": None, "icon_eqinv_cluster_on": "both", "icon_topk": 5,
}  # fmt: skip
WEIGHTS = {
    "source": 1, "cluster": 1, "consistency": 0.1,
    "eqinv_cluster": 1, "eqinv_contrast": 1, "eqinv_variance": 1,
}  # fmt: skip


def weights(config):
    return {term: config[f"icon_{term}_weight"] for term in TERMS if config[f"icon_{term}_weight"]}


def test_released_camelyon17_is_the_authors_command(cli, loop):
    config = cli(CAMELYON, loop, "--recipe released --pretrained_model_path swav.pth").json()
    assert {name: config[name] for name in RELEASED} == RELEASED
    assert weights(config) == WEIGHTS


def test_paper_camelyon17_adds_invariance_and_without_swav_a_teacher(cli):
    with_swav, without = cli(CAMELYON, "--pretrained_model_path swav.pth"), cli(CAMELYON)
    assert weights(with_swav.json()) == WEIGHTS | {"invariance": 0.1}
    assert {name: with_swav.json()[name] for name in RELEASED} == RELEASED
    ours = {"source": 1, "self_training": 1, "cluster": 10, "consistency": 30, "invariance": 0.1}
    assert weights(without.json()) == ours
    assert without.json()["icon_self_training"] == "noisy_student"
    assert "SwAV" in without.err
    assert "SwAV" not in with_swav.err


def test_robust_on_camelyon17_takes_nothing_from_the_teachers_recipe(cli):
    config = cli(CAMELYON, "--recipe robust").json()
    assert (config["lr"], config["icon_topk"], config["icon_balanced"]) == (0.00092, 5, False)
    assert weights(config) == {"source": 1, "neighbours": 1}
    assert (config["optimizer"], config["optimizer_kwargs"]) == ("SGD", {"momentum": 0.9})
    assert config["additional_train_transform"] == "randaugment"


def test_camelyon17s_teacher_has_the_students_views_and_its_own_optimiser():
    def teacher(**flags):
        flags |= {"algorithm": "ICON", "dataset": "camelyon17"}
        config = resolve(teacher_flags(flags, resolve(flags)))
        return config.additional_train_transform, config.optimizer, config.lr

    assert teacher() == ("tissue", "AdamW", 0.002)
    assert teacher(additional_train_transform="randaugment") == ("randaugment", "SGD", 0.001)


def test_a_teacher_that_is_named_twice_is_not_taken_for_swav(cli):
    config = cli(CAMELYON, "--pretrained_model_path t.pth --teacher_model_path t.pth").json()
    assert (config["icon_self_training_weight"], config["load_featurizer_only"]) == (1, False)


def test_a_flag_beats_the_recipe(cli, loop):
    flags = (
        "--lr 0.5 --gradient_accumulation_steps 1 --icon_cluster_backbone_epoch 2 --scheduler none "
        "--self_training_lambda 0 --optimizer SGD --optimizer_kwargs dampening=1e-8 "
        "--save_best False"
    )
    config = cli(CAMELYON, loop, flags).json()
    assert (config["lr"], config["gradient_accumulation_steps"]) == (0.5, 1)
    assert (config["icon_cluster_backbone_epoch"], config["scheduler"]) == (2, None)
    assert config["icon_self_training_weight"] == config["self_training_lambda"] == 0
    assert config["optimizer_kwargs"] == {"momentum": 0.9, "dampening": 1e-8}
    assert config["save_best"] is False


def test_another_optimiser_drops_the_recipes_arguments(cli):
    assert cli(DIGITS, "--optimizer Adam").json()["optimizer_kwargs"] == {}


@pytest.mark.parametrize("dataset", dataset_recipes())
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_every_preset_resolves_to_flags_that_give_it_back(cli, dataset, algorithm):
    printed = cli("train --dry_run --algorithm", algorithm, "--dataset", dataset).json()
    assert {f"--{name}" for name in printed} <= set(flag_names())
    assert TrainConfig.from_flags(printed).to_flags() == printed


def test_baselines_on_digits_get_icons_backbone_and_steps():
    shared = ("model", "transform", "batch_size", "n_epochs", "lr", "scheduler", "weight_decay")
    icon, *baselines = (resolve({"dataset": "digits", "algorithm": name}) for name in ALGORITHMS)
    for baseline in baselines:
        assert all(getattr(baseline, name) == getattr(icon, name) for name in shared)
        assert baseline.icon.source_view == icon.icon.source_view == "strong"
        assert baseline.icon.is_baseline


def test_every_value_names_its_source():
    layers = [
        it for r in (shared_recipe("algorithms"), *dataset_recipes().values()) for it in r.layers
    ]
    assert {layer.source for layer in layers} == {"paper", "released", "wilds", "ours"}


@given(st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.booleans() | st.none())
def test_keyword_arguments_keep_their_type(value):
    flags = build_parser().parse_args(["train", "--model_kwargs", f"key={value}", "path=a=b"])
    assert flags.model_kwargs == {"key": value, "path": "a=b"}
    assert type(flags.model_kwargs["key"]) is type(value)


@pytest.mark.parametrize(
    "flags",
    [
        "train --help",
        CAMELYON,
        "recipes",
        "classic DIR -s A -t W --dry_run",
        "adapt --source S --target T --log_dir D --dry_run",
    ],
)
def test_help_and_dry_runs_import_nothing_heavy_and_write_nothing(flags, with_imports, tmp_path):
    outcome, imported = with_imports(flags)
    outcome.ok()
    assert "wilds_icon.wilds.settings.train" in imported
    assert not imported & {"torch", "numpy", "wilds", "transformers"}
    assert not list(tmp_path.iterdir())


def test_recipes_prints_values_with_their_sources(cli):
    rows = [line.split() for line in cli("recipes camelyon17").ok().out.splitlines()]
    assert ["lr", "released", "0.00092"] in rows
    assert ["icon_invariance_weight", "ours", "0.1"] in rows
    assert ["icon_invariance_weight", "released", "0.0"] in rows
    assert ["weight_decay", "wilds", "0.01"] in rows
    cli("recipes digit").refused("camelyon17", "Did you mean digits?")


def test_doctor_reports_what_is_found_and_missing(cli, miniature):
    report = cli("doctor").ok().out
    assert "built-in loop" in report
    assert "not in" in report
    lines = cli("doctor --root_dir", miniature("camelyon17")).ok().out.splitlines()
    assert ["camelyon17", "in", str(miniature("camelyon17"))] in [line.split() for line in lines]
    broken = cli("doctor --wilds_dir nowhere")
    assert (broken.status, "not a WILDS checkout" in broken.out) == (1, True)


# For each data set: T, the batches, the rate, the epochs, dropout, and `consistency`'s first epoch.
TABLE = {
    "iwildcam": ("extra_unlabeled", 6, 12, 0.0002253717686699905, 21, 0.5, 3),
    "fmow": ("test_unlabeled", 14, 42, 0.00013443151989778619, 31, 0.5, 2),
    "poverty": ("test_unlabeled", 30, 90, 7.5e-4, 38, 0.5, 2),
    "globalwheat": ("test_unlabeled", 2, 6, 8e-6, 3, 0, 0),
    "ogb-molpcba": ("test_unlabeled", 1024, 3072, 1e-3, 50, 0, 2),
    "civilcomments": ("extra_unlabeled", 12, 36, 1.2e-5, 3, 0, 0),
    "amazon": ("test_unlabeled", 6, 18, 1.2e-5, 2, 0, 0),
}
COLUMNS = (
    "unlabeled_split", "batch_size", "unlabeled_batch_size", "lr", "n_epochs", "icon_dropout",
    "icon_consistency_start_epoch",
)  # fmt: skip


@pytest.mark.parametrize("dataset", TABLE)
def test_paper_has_the_terms_of_released_and_invariance_and_relabels_every_epoch(cli, dataset):
    paper, released = (
        cli("train --dry_run --algorithm ICON -d", dataset, "--recipe", name).json()
        for name in ("paper", "released")
    )
    assert tuple(paper[name] for name in COLUMNS) == TABLE[dataset]
    assert (paper["gradient_accumulation_steps"], paper["scheduler"]) == (4, "FixMatchLR")
    assert weights(paper) == weights(released) | {"invariance": 0.1}
    assert paper["icon_invariance_start_epoch"] == paper["icon_consistency_start_epoch"]
    relabelling = released["icon_relabel_every"], released["icon_relabel_from"]
    expected = {"iwildcam": (5, "best"), "fmow": (15, "best")}.get(dataset, (1, "current"))
    assert (relabelling, paper["icon_relabel_every"]) == (expected, 1)
    rate = next(
        line for line in cli("recipes", dataset).out.splitlines() if line.startswith("  lr")
    )
    assert rate.split()[1] == ("released" if dataset in ("iwildcam", "fmow") else "ours")


@pytest.mark.parametrize(
    "command",
    [
        "--dataset fmow --lr 1e-4 --self_training_lambda 1 --self_training_threshold 0.8 "
        "--scheduler FixMatchLR --teacher_model_path t.pth --pretrained_model_path t.pth "
        "--noisystudent_dropout_rate 0.5 --soft_pseudolabels --batch_size 9 "
        "--loader_kwargs num_workers=4 pin_memory=True",
        "--dataset globalwheat --process_pseudolabels_function pseudolabel_detection --lr 1e-4 "
        "--batch_size 1 --unlabeled_batch_size 7 --noisystudent_add_dropout False",
        "--dataset civilcomments --groupby_fields y --uniform_over_groups --pseudolabel_T2 0.4 "
        "--lr 1e-4 --batch_size 3 --max_token_length 300",
        "--dataset poverty --dataset_kwargs fold=B --lr 1e-4 --batch_size 1 --device 0",
        "--dataset ogb-molpcba --download --lr 1e-4 --groupby_fields from_source_domain "
        "--batch_size 512",
    ],
)
def test_a_command_in_the_style_of_wilds_worksheet_is_taken_as_it_is(cli, loop, command):
    common = "--root_dir . --log_dir out --seed 1 --gradient_accumulation_steps 4 --n_epochs 6"
    config = cli("train --dry_run --algorithm ICON", loop, command, common).json()
    assert (config["lr"], config["n_epochs"]) == (1e-4, 6)
    assert f"--batch_size {config['batch_size']} " in f"{command} "
    assert config["icon_cluster_weight"] == 1
