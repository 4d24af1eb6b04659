"""The checks at the end of a `train` run: the predictions' class shares, and the pairs."""

import pytest
import torch
from torch.nn.functional import one_hot

from wilds_icon.judging.scoring import score_pairs
from wilds_icon.judging.shares import check_shares
from wilds_icon.method.config import IconConfig

ROWS = 400


def classes(share, rows=ROWS):
    """Two classes, of which class 1 has this share."""
    return (torch.arange(rows) < share * rows).long()


def warning_for(labelled, expected, predicted, rows=ROWS):
    on_labelled, on_new = one_hot(classes(expected), 2), one_hot(classes(predicted, rows), 2)
    return check_shares(classes(labelled), on_labelled, on_new).warning


@pytest.mark.parametrize("shares", [(0.5, 0.5, 0.64), (0.1, 0.08, 0.04), (0.55, 0.85, 0.85)])
def test_a_moderate_change_and_a_models_usual_leaning_get_no_warning(shares):
    assert warning_for(*shares) is None


@pytest.mark.parametrize("shares", [(0.5, 0.5, 0.07), (0.5, 0.5, 0.95), (0.1, 0.0, 0.0)])
def test_predictions_of_nearly_one_class_have_collapsed(shares):
    assert "collapsed" in warning_for(*shares)


def test_predictions_far_from_the_expected_shares_are_named_with_both():
    assert "85% of the new data class 0, against 55%" in warning_for(0.5, 0.45, 0.15)


def test_a_handful_of_samples_is_no_ground_for_a_warning():
    assert warning_for(0.5, 0.5, 0.0, rows=10) is None


def test_pairs_are_scored_without_a_samples_pair_with_itself():
    """The features and the clusters join samples 0, 1 and 2. Only 0 and 1 are of one class."""
    config = IconConfig(topk=1, confident_pairs="cosine", same_ratio=0.5, different_ratio=0.2)
    groups = one_hot(torch.tensor([0, 0, 0, 1])).float()
    found = score_pairs(config, groups, groups, torch.tensor([0, 0, 1, 1]), batch_size=4)
    expected = {"any_same": 1 / 3, "rank_same": 1 / 3, "rank_different": 2 / 3}
    assert found == pytest.approx(
        expected | {"confident_same": 1 / 3, "confident_different": 2 / 3}
    )
