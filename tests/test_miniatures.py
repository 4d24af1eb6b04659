"""The WILDS data sets on their synthetic miniatures. This shows plumbing, not accuracy."""

from pathlib import Path

import pandas as pd
import pytest
from own_files import write_distilbert
from small import QUICK, REAL, SMALL, checkpoint, summary

from wilds_icon.wilds.data.datasets import Datasets
from wilds_icon.wilds.settings.train import TrainConfig
from wilds_icon.wilds.train.checkpoints import read_predictions
from wilds_icon.wilds.train.folder import TrainFolder

FROM_THE_START = (
    "--icon_consistency_start_epoch 0 --icon_invariance_start_epoch 0 "
    "--gradient_accumulation_steps 2"
)
TERMS = {"source", "self_training", "cluster", "consistency", "invariance"}
EQINV = {"eqinv_cluster", "eqinv_contrast", "eqinv_variance"}
MOLECULES = pytest.param("ogb-molpcba", marks=pytest.mark.slow)  # 128 tasks take long to score


@pytest.fixture
def train(cli, miniature):
    def run(dataset, *flags):
        root = miniature(dataset)
        return cli("train --algorithm ICON -d", dataset, "--root_dir", root, QUICK, *flags)

    return run


def assert_whole_run(dataset):
    config = TrainConfig.from_flags(summary()["config"])
    expected = TERMS | (EQINV if dataset in ("iwildcam", "fmow") else set())
    assert set(config.icon.started(0)) == expected
    assert (pd.read_csv("logs/terms.csv")[list(expected)] != 0).all(axis=None)
    splits = Datasets(config).subsets(config).splits
    assert summary()["metrics"].keys() == splits.keys()
    for name in splits.keys() - {"train"}:
        predictions = read_predictions(TrainFolder(config).predictions(name, "best"))
        assert len(predictions) == len(splits[name])


# An untrained model is sure of nothing, and `prob`'s bounds wait for clusters to form.
LENIENT = {
    "iwildcam": "--icon_same_bound none",
    "amazon": "--icon_threshold 0.2",
    "civilcomments": "--icon_threshold 0.5",
}


# The least of each miniature that still has every class and group to score.
SHARE = {
    "camelyon17": "--frac 0.04",
    "iwildcam": "--frac 0.4",
    "fmow": "--frac 0.3",
    "poverty": "--frac 0.2",
    "globalwheat": "--frac 0.5",
    "ogb-molpcba": "--frac 0.5",
    "civilcomments": "--frac 0.5",
    "amazon": "--frac 0.5",
}


@pytest.mark.slow
@pytest.mark.parametrize("dataset", REAL)
def test_the_real_model_trains_with_every_term_and_predicts_every_split(train, loop, dataset):
    train(
        dataset, loop, REAL[dataset], SHARE[dataset], FROM_THE_START, LENIENT.get(dataset, "")
    ).ok()
    assert_whole_run(dataset)


@pytest.mark.usefixtures("small_models")
@pytest.mark.parametrize("dataset", [x for x in SMALL if x != "ogb-molpcba"] + [MOLECULES])
def test_a_small_model_does_too_and_evaluates_the_same_again(train, dataset):
    flags = SMALL[dataset], SHARE[dataset], FROM_THE_START, LENIENT.get(dataset, "")
    train(dataset, *flags).ok()
    assert_whole_run(dataset)
    train(dataset, *flags, "--eval_only").ok()
    first, again = pd.read_csv("logs/test_eval.csv").to_dict("records")
    assert again == pytest.approx(first, nan_ok=True)


# With no teacher, so that what is learnt is learnt under ICON's objective.
ALONE = f"{FROM_THE_START} --gradient_accumulation_steps 1 --icon_self_training_weight 0"


@pytest.mark.slow
def test_regression_learns(train, loop):
    train("poverty", loop, SMALL["poverty"], ALONE, "--n_epochs 3 --batch_size 16 --frac 0.6").ok()
    assert summary()["last_metrics"]["test"]["r_all"] > 0.7


@pytest.mark.slow
def test_multi_task_learns(train, loop):
    train("ogb-molpcba", loop, SMALL["ogb-molpcba"], ALONE, "--n_epochs 8 --lr 0.005").ok()
    assert summary()["last_metrics"]["test"]["ap"] > 0.6  # a quarter of the labels are positive


@pytest.mark.slow
def test_text_learns_with_pseudo_labels(train, loop):
    flags = "--n_epochs 3 --lr 3e-4 --gradient_accumulation_steps 1 --save_best False"
    train("civilcomments", loop, SMALL["civilcomments"], flags).ok()
    assert summary()["last_metrics"]["test"]["acc_wg"] == 1
    first, *_, last = pd.read_csv("logs/terms.csv")["pseudo_labels_kept"]
    assert first == 0 < last


@pytest.mark.usefixtures("small_models")
@pytest.mark.slow
def test_detection_learns_from_a_teachers_boxes(train):
    flags = (
        f"{SMALL['globalwheat']} --lr 0.003 --scheduler FixMatchLR --gradient_accumulation_steps 1 "
        f"--precision fp32 --evaluate_all_splits False"
    )
    train("globalwheat", flags, "--algorithm ERM --n_epochs 50 --log_dir teacher").ok()
    train("globalwheat", flags, "--algorithm ERM --lr 0 --log_dir blank").ok()
    student = "--teacher_model_path teacher --icon_relabel_every 0 --n_epochs 50"
    start = "--pretrained_model_path blank/globalwheat_seed:0_epoch:best_model.pth"
    train("globalwheat", flags, student, start).ok()
    assert sum(len(image["boxes"]) for image in checkpoint()["icon"]["pseudo_labels"]) >= 6
    history = pd.read_csv("logs/val_eval.csv")["detection_acc_avg_dom"]
    assert history.iloc[0] <= 0.25  # the empty image is easy
    assert history.nlargest(5).mean() > 0.5


@pytest.mark.usefixtures("small_models")
@pytest.mark.parametrize("algorithm", ["FixMatch", "PseudoLabel", "NoisyStudent"])
@pytest.mark.parametrize("dataset", ["poverty", "globalwheat", MOLECULES])
def test_each_baseline_runs_on_each_kind_of_task(train, dataset, algorithm):
    flags = SHARE[dataset], "--evaluate_all_splits False --algorithm", algorithm
    train(dataset, SMALL[dataset], *flags).ok()
    terms = pd.read_csv("logs/terms.csv")
    assert ("self_training" in terms, "cluster" in terms) == (True, False)
    if algorithm == "NoisyStudent":  # whose teacher is ERM's
        assert "self_training" not in pd.read_csv("logs/teacher/terms.csv")


@pytest.mark.slow
@pytest.mark.usefixtures("small_models")
@pytest.mark.parametrize("dataset", ["globalwheat", "ogb-molpcba"])
def test_graphs_and_boxes_pass_through_loader_workers(train, dataset):
    workers = "--loader_kwargs num_workers=1 --unlabeled_loader_kwargs num_workers=1"
    train(dataset, SMALL[dataset], SHARE[dataset], FROM_THE_START, workers).ok()
    assert_whole_run(dataset)


@pytest.mark.parametrize(
    ("dataset", "flags", "words"),
    [
        ("poverty", "--icon_eqinv_contrast_weight 1", ["`eqinv_contrast` needs one class"]),
        ("poverty", "--target_resolution 224 224", ["views of poverty", "--target_resolution"]),
        ("poverty", "--model resnet18 --model_kwargs num_channels=3", ["--model_kwargs"]),
        ("poverty", "--frac 0.02", ["--frac 0.02", "to score"]),
        ("poverty", "--val_metric acc_avg", ["r_wg"]),
        ("poverty", "--dataset_kwargs fold=F", ["Fold must be"]),
        ("ogb-molpcba", "--icon_entropy_weight 1", ["`entropy` needs one class"]),
        ("ogb-molpcba", "--batch_size 1", ["BatchNorm"]),
        ("ogb-molpcba", "--root_dir nowhere", ["ogbg_molpcba", "--download"]),
        ("globalwheat", "--target_resolution 64 64", ["leave their boxes behind"]),
        ("globalwheat", "--icon_umap_dim 8", ["Detection has no"]),
        (
            "fmow",
            "--model fasterrcnn --model_kwargs pretrained_model=False pretrained_backbone=False",
            ["fasterrcnn"],
        ),
        ("fmow", "--recipe released --save_best False", ["--icon_relabel_from best"]),
    ],
)
def test_settings_that_do_not_suit_the_data_are_refused(train, loop, dataset, flags, words):
    train(dataset, loop, SMALL[dataset], flags).refused(*words)
    assert not Path("logs").exists()


def test_ogb_is_never_asked_to_delete_a_folder(train, loop):
    Path("data/ogbg_molpcba").mkdir(parents=True)
    train("ogb-molpcba", loop, "--root_dir data --download").refused("no RELEASE_v1.txt")


@pytest.mark.gpu
@pytest.mark.usefixtures("offline")
@pytest.mark.parametrize("dataset", REAL)
def test_the_real_model_trains_on_a_gpu(train, loop, dataset):
    if dataset in ("amazon", "civilcomments"):
        write_distilbert(".")
    train(dataset, loop, REAL[dataset], FROM_THE_START, LENIENT.get(dataset, "")).ok()
    assert_whole_run(dataset)
