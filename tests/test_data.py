"""digits, the views and the loaders."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from wilds_icon.data.batches import SOURCE, TARGET
from wilds_icon.wilds.data.datasets import Datasets
from wilds_icon.wilds.data.digits import DigitViews
from wilds_icon.wilds.data.training_data import wilds_sampler, wilds_training_data
from wilds_icon.wilds.data.views import image_views
from wilds_icon.wilds.settings.resolve import resolve

digit_views = DigitViews()


def digits(**flags):
    config = resolve({"dataset": "digits", "algorithm": "ICON", **flags})
    return config, Datasets(config).subsets(config)


@pytest.fixture(scope="module")
def subsets():
    return digits()[1]


def test_digits_has_the_stated_splits(subsets):
    sizes = {name: len(split) for name, split in subsets.splits.items()}
    assert sizes == {"train": 4500, "id_val": 500, "val": 359, "test": 1438}
    for name, split in subsets.splits.items():
        assert set(split.y_array.tolist()) == set(range(10))
        assert split.metadata_array[:, 0].unique().tolist() == [int(name in ("val", "test"))]


def test_the_unlabelled_split_is_the_images_of_test_without_their_labels(subsets):
    target, test = subsets.target, subsets.splits["test"]
    assert len(target) == len(test)
    assert all(torch.equal(target[row][0], test[row][0]) for row in range(len(test)))
    assert len(target.metadata_array.unique(dim=0)) == 1
    assert not hasattr(target.dataset, "_y_array")


def test_unlabeled_frac_is_one_share_for_every_seed_and_cuts_nothing_else():
    first, second = (digits(seed=seed, unlabeled_frac=0.1)[1] for seed in (0, 1))
    assert len(first.target) == 144
    assert first.target.indices.tolist() == second.target.indices.tolist()
    assert len(first.splits["test"]) == 1438


@given(size=st.integers(2, 40), batch_size=st.integers(2, 9))
def test_an_epoch_has_each_labelled_row_once_and_no_batch_of_one(subsets, size, batch_size):
    config = resolve({"dataset": "digits", "algorithm": "ICON", "batch_size": batch_size})
    subset = subsets.splits["train"].dataset.get_subset("train")
    subset.indices = subset.indices[::100][:size]
    subsets = subsets._replace(splits={"train": subset})
    draw = wilds_sampler(
        config, subsets, shift := wilds_training_data(config, subsets, digit_views)
    )
    orders = draw.requests(SOURCE, 0, 0, None)
    batches = [shift.source[order._replace(views=["plain"])] for order in orders]
    assert len(batches) == draw.n_batches
    assert min(len(batch.rows) for batch in batches) > 1
    rows = torch.cat([batch.rows for batch in batches]).tolist()
    assert len(rows) == len(set(rows)) == size - (size % batch_size == 1)
    for batch in batches:
        for image, label, row in zip(batch.views["plain"], batch.labels, batch.rows, strict=True):
            assert torch.equal(image[:1], subset[row][0])
            assert label == subset[row][1]


@pytest.mark.parametrize(("share", "size"), [(0.1, 64), (0.01, 14)])
def test_unlabelled_batches_are_full_and_carry_no_label_or_metadata(share, size):
    config, subsets = digits(unlabeled_frac=share)
    draw = wilds_sampler(
        config, subsets, shift := wilds_training_data(config, subsets, digit_views)
    )
    batches = list(shift.target.loader(replace(draw, n_batches=7).requests(TARGET, 0, 0, None)))
    assert [len(batch.rows) for batch in batches] == [size] * 7
    assert all(batch.labels is None and batch.metadata is None for batch in batches)
    assert len(torch.cat([batch.rows for batch in batches]).unique()) == len(subsets.target)


def test_the_weak_view_of_a_digit_is_a_shift_by_at_most_one_pixel():
    image = torch.zeros(1, 16, 16)
    image[0, 8, 8] = 1
    torch.manual_seed(0)
    views = digit_views([image] * 100, "weak")[:, 0]
    assert {tuple(spot[1:]) for spot in (views > 0.99).nonzero().tolist()} == {
        (row, column) for row in (7, 8, 9) for column in (7, 8, 9)
    }


def test_the_strong_view_differs_for_each_sample_and_stays_in_range(subsets):
    views = digit_views([subsets.target[0][0]] * 20, "strong")
    assert views.shape == (20, 3, 16, 16)
    assert len(views.unique(dim=0)) == 20
    assert 0 <= views.min() < views.max() <= 1


def test_the_weak_view_of_a_patch_is_a_flip_and_the_strong_one_is_not():
    views = image_views(resolve({"dataset": "camelyon17", "algorithm": "ICON"}), (96, 96))
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (96, 96, 3), dtype=np.uint8))
    torch.manual_seed(0)
    plain = views([image], "plain")[0]
    flips = torch.stack([plain, plain.flip(2)]).unique(dim=0)
    assert torch.equal(views([image] * 20, "weak").unique(dim=0), flips)
    assert len(views([image] * 60, "strong").unique(dim=0)) == 60
