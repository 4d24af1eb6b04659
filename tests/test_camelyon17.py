"""camelyon17 on tiles of another stain, and on its synthetic miniature, which shows plumbing.

`benchmarks/stand_ins.py` compares the recipe with its teacher on real images, which takes minutes.
"""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from scipy.ndimage import gaussian_filter
from small import summary
from stand_ins import Picture, write_hospitals

from wilds_icon.wilds.data.datasets import Datasets
from wilds_icon.wilds.models.backbones import build_backbone
from wilds_icon.wilds.settings.resolve import resolve

ICON = (
    "train --algorithm ICON --dataset camelyon17 --unlabeled_frac 0.0005 "
    "--loader_kwargs num_workers=0 --unlabeled_loader_kwargs num_workers=0"
)
SMALL = (
    "--model small_cnn --target_resolution 16 16 --batch_size 20 --unlabeled_batch_size 20 "
    "--precision fp32"
)
# The weights of `released` suit SwAV's features. From random ones, they drown the faint stripes.
LIGHT_EQINV = "--icon_eqinv_contrast_weight 0.05 --icon_eqinv_variance_weight 0.05"


@pytest.fixture
def root(miniature):
    return ["--root_dir", miniature("camelyon17")]


def accuracy(folder, split):
    return json.loads(Path(folder, "summary.json").read_text())["metrics"][split]["acc_avg"]


def saved(name="last"):
    return torch.load(f"logs/camelyon17_seed:0_epoch:{name}_model.pth", weights_only=True)


def stained_tiles(count, stain, seed):
    """Tiles whose nuclei are larger in a tumour. `stain` is each colour's optical density."""
    rng, pictures = np.random.default_rng(seed), []
    for number in range(count):
        kind, size = [("normal", 0.7), ("tumor", 1.4)][number % 2]
        field = gaussian_filter(rng.normal(size=(16, 16)), size, mode="wrap")
        # Tumours are also a little paler, which is a cue only within one hospital.
        density = (0.5 + 0.25 * field / field.std()).clip(0) * (1.1 - 0.2 * (number % 2))
        pixels = 255 * np.exp(-density[..., None] * stain)
        pictures.append(Picture([Image.fromarray(pixels.astype(np.uint8))], kind))
    return [pictures[i] for i in rng.permutation(count)]


@pytest.mark.slow
def test_the_default_crosses_a_change_of_stain_on_which_plain_training_collapses(cli):
    old, new = np.array([0.8, 1.3, 0.9]), np.array([1.4, 2.4, 0.8])
    domains = [stained_tiles(600, old, 0), stained_tiles(200, old, 1), stained_tiles(600, new, 2)]
    write_hospitals(Path("data"), domains, skewed=False)
    small = "--model texture_cnn --target_resolution 16 16 --n_epochs 3"
    plain = cli(ICON, small, "--algorithm ERM --log_dir erm").ok()
    assert accuracy("erm", "val") > 0.9
    assert accuracy("erm", "test") < 0.65
    assert "have collapsed" in plain.out.splitlines()[-2]

    cli(ICON, small).ok()
    assert accuracy("logs", "test") > 0.9
    assert summary()["class_shares"]["warning"] is None
    assert summary()["pairs_right"]["confident_same"] > 0.9

    # Where a tenth of the new data is tumour, a student could collapse to the other class.
    write_hospitals(Path("skewed"), domains, skewed=True)
    cli(ICON, small, "--root_dir skewed --log_dir second --teacher_model_path logs/teacher").ok()
    assert accuracy("second", "test") > 0.9


@pytest.mark.slow
def test_one_command_trains_the_teacher_and_a_student_that_learns(cli, loop, root):
    cli(ICON, SMALL, loop, root, "--teacher_n_epochs 25 --n_epochs 4").ok()
    assert accuracy("logs/teacher", "val") > 0.9
    # The miniature's hospitals differ by a tint, on which `test` swings from seed to seed.
    assert all(accuracy("logs", split) > 0.75 for split in ("id_val", "val"))
    terms = pd.read_csv("logs/terms.csv")[["self_training", "cluster", "consistency", "invariance"]]
    assert (terms > 0).all(axis=None)
    assert len(saved()["icon"]["pseudo_labels"]) == 300


@pytest.mark.slow
def test_from_swav_weights_icon_needs_no_teacher_and_learns_by_itself(cli, loop, root):
    torch.manual_seed(0)
    backbone, _ = build_backbone("small_cnn", {}, 2)
    backbone.dense[2].num_batches_tracked += 1000  # marks these weights, which are random
    weights = backbone.state_dict(prefix="module.base_model.")
    weights["module.prototypes.weight"] = torch.ones(20, 128)
    torch.save({"state_dict": weights}, "swav.pth")
    quicker = "--lr 0.01 --gradient_accumulation_steps 1 --additional_train_transform weak"
    swav = "--recipe released --pretrained_model_path swav.pth"
    cli(ICON, SMALL, LIGHT_EQINV, loop, root, swav, quicker, "--n_epochs 5").ok()
    assert not Path("logs/teacher").exists()
    assert saved()["algorithm"]["model.dense.2.num_batches_tracked"] == 1000 + 5 * 30 * 2
    assert all(accuracy("logs", split) > 0.9 for split in ("train", "id_val", "val"))


@pytest.mark.slow
def test_labels_in_the_unlabelled_metadata_are_erased_on_loading(miniature):
    flags = {"algorithm": "ICON", "dataset": "camelyon17", "root_dir": miniature("camelyon17")}
    unlabeled = Datasets(resolve(flags)).unlabeled
    assert not unlabeled.metadata_array[:, unlabeled.metadata_fields.index("y")].any()
    assert not hasattr(unlabeled, "_y_array")


@pytest.mark.slow
def test_the_real_densenet_trains_at_96_pixels(cli, loop, root):
    flags = "--frac 0.02 --unlabeled_frac 0.001 --batch_size 6 --unlabeled_batch_size 6"
    cli(
        ICON, loop, root, flags, "--n_epochs 1 --teacher_n_epochs 1 --evaluate_all_splits False"
    ).ok()
    student = saved()["algorithm"]
    teacher = torch.load("logs/teacher/camelyon17_seed:0_epoch:best_model.pth")["algorithm"]
    assert student["model.classifier.weight"].shape == (2, 1024)
    assert student.keys() == teacher.keys()
    assert not torch.equal(
        student["model.features.conv0.weight"], teacher["model.features.conv0.weight"]
    )
    assert json.loads(Path("logs/config.json").read_text())["config"]["target_resolution"] == [
        96,
        96,
    ]
