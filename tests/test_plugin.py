"""The plugin in a real WILDS checkout. Other files run their tests in this loop as well."""

import re
import subprocess
from argparse import Namespace
from itertools import product
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from sklearn.metrics import f1_score
from small import summary
from test_miniatures import SHARE

from wilds_icon.cli.wilds import flag_names
from wilds_icon.method.terms import TERMS
from wilds_icon.wilds.data.datasets import Datasets
from wilds_icon.wilds.data.views import build_views, image_views
from wilds_icon.wilds.settings.resolve import dataset_recipes, resolve
from wilds_icon.wilds.settings.train import has_single_view
from wilds_icon.wilds.train.builtin_loop import BuiltinLoop

pytestmark = pytest.mark.upstream

SHORT = "--dataset digits --frac 0.05 --n_epochs 2"
TINY = (
    "--n_epochs 1 --batch_size 8 --unlabeled_batch_size 8 --loader_kwargs num_workers=0 "
    "pin_memory=False --unlabeled_loader_kwargs num_workers=0 pin_memory=False"
)
IMAGES = "--model resnet18 --model_kwargs pretrained=False --target_resolution 32 32"


@pytest.fixture
def train(cli, wilds_dir):
    return lambda *flags: cli("train --wilds_dir", wilds_dir, *flags)


def test_both_loops_give_the_same_loss_and_gradients(wilds_loop, tmp_path):
    from algorithms.single_model_algorithm import SingleModelAlgorithm

    flags = {
        "dataset": "digits",
        "algorithm": "ICON",
        "log_dir": str(tmp_path),
        "precision": "fp32",
    }
    flags |= {f"icon_{term}_weight": 0.5 for term in TERMS}
    flags |= {
        "icon_confident_pairs": "cosine",
        "icon_threshold": 0.1,
        "icon_invariance_start_epoch": 0,
    }
    config = resolve(flags)
    datasets = Datasets(config)
    builtin = BuiltinLoop().learner(config, datasets)

    config = wilds_loop.configure(
        flags | {"loop": "wilds", "seed": 1, "gradient_accumulation_steps": 9}
    )
    namespace = wilds_loop.hooks.namespace_of(config)
    namespace.device, namespace.use_data_parallel = builtin.device, False
    plugin = wilds_loop.hooks.build_icon(config, namespace, datasets.subsets(config))
    assert isinstance(plugin, SingleModelAlgorithm)
    plugin.model.load_state_dict(builtin.network.state_dict())
    plugin.train()

    for _, *batches in zip(range(3), builtin.source_loader, builtin.target_loader, strict=False):
        loss = builtin.step(*batches)
        loss.total.backward()
        assert plugin.update(*batches)["objective"] == pytest.approx(loss.total.item())
        for ours, theirs in zip(
            builtin.network.parameters(), plugin.model.parameters(), strict=True
        ):
            assert ours.grad.any()
            torch.testing.assert_close(theirs.grad, ours.grad)


@pytest.mark.parametrize(
    "flags",
    [
        "--gradient_accumulation_steps 3 --max_grad_norm 1 --icon_dropout 0.3",
        "--optimizer AdamW --scheduler StepLR --scheduler_kwargs gamma=0.5",
        "--scheduler linear_schedule_with_warmup --icon_self_training pseudo_label",
        "--model resnet18 --model_kwargs pretrained=False --precision fp32 --frac 0.03",
    ],
)
def test_both_loops_give_the_same_run(cli, train, flags):
    train(SHORT, flags, "--algorithm ICON --log_dir wilds").ok()
    cli("train", SHORT, flags, "--algorithm ICON --log_dir builtin").ok()
    name = "digits_seed:0_epoch:last_model.pth"
    theirs, ours = (torch.load(Path(loop, name))["algorithm"] for loop in ("wilds", "builtin"))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    for name in ("terms.csv", "test_eval.csv", "digits_split:val_seed:0_epoch:best_pred.csv"):
        assert Path("wilds", name).read_text() == Path("builtin", name).read_text()


def test_wilds_own_erm_reads_an_icon_checkpoint_and_teaches_the_other_loop(cli, train):
    cli("train", SHORT, "--algorithm ICON --precision fp32").ok()
    predictions = Path("logs/digits_split:test_seed:0_epoch:best_pred.csv")
    expected = predictions.read_text()
    predictions.unlink()
    train(SHORT, "--algorithm ERM --eval_only").ok()
    assert predictions.read_text() == expected
    train(SHORT, "--algorithm ERM --log_dir erm").ok()
    cli("train", SHORT, "--algorithm NoisyStudent --teacher_model_path erm --log_dir student").ok()


def test_our_image_views_are_wilds_own(wilds_loop):
    config = resolve({"dataset": "camelyon17", "algorithm": "ICON", "target_resolution": [48, 48]})
    dataset = SimpleNamespace(original_resolution=(96, 96))
    theirs = wilds_loop.additions.checkout_views(Namespace(**config.to_flags()), dataset)
    ours = image_views(config, dataset.original_resolution)
    image = Image.fromarray(np.random.default_rng(0).integers(30, 220, (96, 96, 3), dtype=np.uint8))
    for view in ("plain", "weak", "strong"):
        for seed in range(100):
            found, expected = (
                torch.manual_seed(seed) and it([image], view) for it in (ours, theirs)
            )
            assert torch.equal(found, expected), (view, seed)


def test_our_poverty_views_are_wilds_own(wilds_loop):
    config = resolve({"dataset": "poverty", "algorithm": "ICON", "target_resolution": [24, 24]})
    dataset = SimpleNamespace(original_resolution=(32, 32))
    theirs = wilds_loop.additions.checkout_views(Namespace(**config.to_flags()), dataset)
    ours, image = build_views(config, dataset), torch.randn(8, 32, 32)
    for view, seed in product(("plain", "weak", "strong"), range(1, 30)):
        found, expected = (torch.manual_seed(seed) and it([image], view) for it in (ours, theirs))
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("dataset", sorted(dataset_recipes().keys() - {"digits"}))
@pytest.mark.parametrize("algorithm", ["ERM", "FixMatch", "PseudoLabel", "NoisyStudent"])
def test_our_presets_have_wilds_defaults(cli, train, algorithm, dataset):
    split = dataset_recipes()[dataset].choices["unlabeled_split"][0]
    flags = "--dry_run --dataset", dataset, "--unlabeled_split", split, "--algorithm", algorithm
    ours, theirs = cli("train", *flags).json(), train(*flags).json()
    compared = [name for name in ours if theirs.get(name) is not None]
    assert {"lr", "n_epochs", "optimizer_kwargs", "loader_kwargs", "val_metric"} <= set(compared)
    differing = {name for name in compared if ours[name] != theirs[name]} - {"loop", "wilds_dir"}
    if has_single_view(ours):  # WILDS lists these for them, and does not use them
        differing -= {"additional_train_transform", "noisystudent_dropout_rate"}
    if dataset == "globalwheat":  # we keep images with no confident box
        differing -= {"process_pseudolabels_function"}
    assert differing == set()


def test_the_only_wilds_flags_that_we_lack_are_for_other_models_and_algorithms(wilds_dir):
    source = (wilds_dir / "examples" / "run_expt.py").read_text()
    lacking = set(re.findall(r"add_argument\('(--\w+)'", source)) - set(flag_names())
    others = ("dann", "afn", "irm", "coral", "dro", "wandb", "resize_scale")
    assert lacking
    assert [flag for flag in lacking if not any(word in flag for word in others)] == []


def test_a_run_leaves_the_checkout_as_it_was(script, wilds_dir, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    clone = tmp_path / "clone"
    subprocess.run(["git", "clone", "--quiet", wilds_dir, clone], check=True)
    outcome = script(SHORT, "--algorithm ICON --log_dir", tmp_path / "logs", cwd=clone).ok()
    assert outcome.err.startswith("Loop: wilds, because the working directory has")
    assert "ICON on digits" in outcome.out  # WILDS would have closed standard output by then
    status = ["git", "-C", clone, "status", "--porcelain", "--ignored"]
    assert subprocess.run(status, capture_output=True, check=True).stdout == b""


def test_our_flags_are_refused_where_the_checkouts_algorithm_would_ignore_them(train):
    train(SHORT, "--algorithm ERM --icon_topk 3").refused("--icon_topk")
    train(SHORT, "--algorithm ERM --precision bf16").refused("--precision bf16")
    train(SHORT, "--algorithm ERM --n_groups_per_batch 2").refused("WILDS refuses")
    train("--algorithm ICON --dataset py150").refused("--loss_function lm_cross_entropy")


def test_doctor_starts_the_checkout(cli, wilds_dir):
    assert "it starts" in cli("doctor --wilds_dir", wilds_dir).ok().out


@pytest.mark.parametrize("algorithm", ["ERM", "deepCORAL", "AFN"])
def test_wilds_own_algorithms_run_on_iwildcam(train, miniature, algorithm):
    flags = "--dataset iwildcam --unlabeled_split extra_unlabeled" * (algorithm != "ERM")
    root = miniature("iwildcam")
    train(
        TINY, IMAGES, "--dataset iwildcam", flags, "--root_dir", root, "--algorithm", algorithm
    ).ok()
    assert summary()["metrics"].keys() == {"train", "val", "test", "id_val", "id_test"}
    truth = pd.read_csv(root / "iwildcam_v2.0/metadata.csv").query("split == 'test'").y
    predicted = np.loadtxt("logs/iwildcam_split:test_seed:0_epoch:best_pred.csv")
    expected = f1_score(truth, predicted, labels=truth.unique(), average="macro")
    assert summary()["metrics"]["test"]["F1-macro_all"] == pytest.approx(expected)
    own_term = {"ERM": "objective", "deepCORAL": "penalty", "AFN": "feature_norm_penalty"}
    assert (pd.read_csv("logs/train_algo.csv")[own_term[algorithm]] > 0).all()


@pytest.mark.parametrize("algorithm", ["groupDRO", "deepCORAL", "DANN", "AFN"])
def test_wilds_own_algorithms_run_on_digits(train, algorithm):
    train(SHORT, "--frac 0.4 --unlabeled_split test_unlabeled --algorithm", algorithm).ok()
    assert summary()["metrics"]["id_val"]["acc_avg"] > 0.3


WHEAT = (
    "--model_kwargs pretrained_model=False pretrained_backbone=False min_size=128 max_size=128 "
    "--target_resolution 128 128 --batch_size 2 --unlabeled_batch_size 2"
)
TARGET = "--unlabeled_split test_unlabeled"


@pytest.mark.parametrize(
    ("dataset", "flags", "words"),
    [
        ("fmow", f"DANN {TARGET}", ["--unlabeled_n_groups_per_batch is 8", "one of: 1, 2."]),
        ("fmow", f"deepCORAL {TARGET}", ["--unlabeled_n_groups_per_batch is 8"]),
        ("fmow", "IRM --n_groups_per_batch 16 --batch_size 16", ["--n_groups_per_batch is 16"]),
        ("fmow", "IRM --n_groups_per_batch 3", ["must divide --batch_size 8"]),
        ("fmow", "AFN", ["--unlabeled_split"]),
        (
            "globalwheat",
            f"DANN {TARGET} --n_groups_per_batch 2",
            ["--unlabeled_n_groups_per_batch is not set"],
        ),
        ("globalwheat", "IRM", ["--algorithm IRM", "detection"]),
    ],
)
def test_batches_that_wilds_cannot_draw_are_refused_first(train, miniature, dataset, flags, words):
    model = IMAGES if dataset == "fmow" else WHEAT
    data = "--dataset", dataset, "--root_dir", miniature(dataset)
    train(TINY, model, *data, "--algorithm", flags).refused(*words)
    assert not Path("logs").exists()


def test_dann_runs_on_fmow_with_the_groups_that_it_was_offered(train, miniature):
    flags = TINY, IMAGES, TARGET, "--dataset fmow --root_dir", miniature("fmow")
    train(*flags, "--algorithm DANN --unlabeled_n_groups_per_batch 2 --model small_cnn").ok()


def test_irm_refuses_unlabelled_data(train):
    flags = "--algorithm IRM --unlabeled_n_groups_per_batch 1"
    train(SHORT, TARGET, flags).refused("IRM cannot use unlabelled data")


# Between them these runs need every repair.
REPAIRED = {
    "fmow": f"{IMAGES} --algorithm FixMatch --unlabeled_split test_unlabeled",
    "poverty": "--target_resolution 32 32 --algorithm ERM",
    "globalwheat": f"{WHEAT} --algorithm PseudoLabel --unlabeled_split test_unlabeled "
    "--self_training_threshold 0.5",
    "ogb-molpcba": "--algorithm NoisyStudent --unlabeled_split test_unlabeled --teacher_n_epochs 1",
    "civilcomments": "--max_token_length 16 --algorithm PseudoLabel "
    "--unlabeled_split extra_unlabeled",
    "amazon": "--max_token_length 16 --algorithm ERM",
}


@pytest.mark.slow
@pytest.mark.parametrize("dataset", REPAIRED)
def test_wilds_trains_and_reloads_on_its_other_data_sets(train, miniature, dataset):
    data = "--dataset", dataset, "--root_dir", miniature(dataset)
    flags = TINY, SHARE[dataset], REPAIRED[dataset], *data
    train(*flags).ok()
    found = summary()
    assert found["metrics"]["val"][found["config"]["val_metric"]] is not None
    train(*flags, "--eval_only").ok()
    assert len(pd.read_csv("logs/test_eval.csv")) == 2


@pytest.mark.slow
def test_distilbert_starts_from_a_masked_language_models_file(wilds_loop, tmp_path):
    from transformers import DistilBertForMaskedLM

    weights = DistilBertForMaskedLM.from_pretrained("distilbert-base-uncased").state_dict()
    weights["distilbert.embeddings.LayerNorm.bias"].fill_(7)
    torch.save(weights, tmp_path / "mlm.bin")
    flags = {"dataset": "amazon", "algorithm": "ERM", "loop": "wilds"}
    config = wilds_loop.configure(flags | {"pretrained_model_path": str(tmp_path / "mlm.bin")})
    namespace = wilds_loop.hooks.namespace_of(config)
    whole = wilds_loop.additions.initialize_model(namespace, 5)
    featurizer, _ = wilds_loop.additions.initialize_model(namespace, 5, is_featurizer=True)
    for encoder in (whole.distilbert, featurizer):
        assert (encoder.embeddings.LayerNorm.bias == 7).all()
