"""The ensemble, the classes' names, and the defaults that go with them."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from own_files import TINY, reviews, write_table
from small import summary
from torch.nn.functional import one_hot

from wilds_icon import api
from wilds_icon.method.ensemble import Hints, ensemble, given_weight
from wilds_icon.method.names import name_logits
from wilds_icon.method.space import FeatureSpace
from wilds_icon.modalities.texts import is_english
from wilds_icon.saved_models import open_model

LABELS = torch.arange(300) % 5


def blobs(seed, shift=0.6, width=40):
    """Five classes, each of which has moved in a direction of its own. T is labelled as S is."""
    rng = torch.Generator().manual_seed(seed)
    means, moves = torch.randn(2, 5, width, generator=rng) * 0.8
    source, target = torch.randn(2, 300, width, generator=rng)
    source, target = source + means[LABELS], target + (means + shift * moves)[LABELS]
    return FeatureSpace.of(source[None], LABELS, target[None], 5), rng


def accuracy(probabilities):
    return float((probabilities.argmax(1) == LABELS).float().mean())


@pytest.mark.parametrize(("seed", "width"), [(0, 40), (2, 300)])
def test_the_ensemble_mends_a_network_that_errs_at_random(seed, width):
    space, rng = blobs(seed, width=width)
    network = (1.5 * one_hot(LABELS) + torch.randn(300, 5, generator=rng)).softmax(1)
    found = ensemble(space, network, Hints())
    assert accuracy(network) < 0.75 < 0.97 < accuracy(found)
    torch.testing.assert_close(found.sum(1), torch.ones(300))


def test_the_overlap_falls_and_given_labels_count_for_more_as_the_shift_grows():
    near, far = blobs(0, 0)[0], blobs(0, 2)[0]
    assert far.overlap < 0.1 < 0.85 < near.overlap
    assert given_weight(near, 15) < 0.3 < 0.9 < given_weight(far, 15)


def test_given_labels_are_kept_and_spread_to_their_clusters():
    space, _ = blobs(0, 3)
    space = replace(space, labels=(LABELS + 1) % 5)  # so that S misleads
    given = torch.where(torch.arange(300) < 15, LABELS, -1)
    found = ensemble(space, None, Hints(given))
    assert accuracy(ensemble(space, None, Hints())) < 0.5 < 0.95 < accuracy(found)
    assert torch.equal(found[:15], one_hot(LABELS[:15]).float())


def test_samples_that_are_all_alike_give_finite_probabilities():
    space = FeatureSpace.of(torch.ones(1, 300, 4), LABELS, torch.ones(1, 40, 4), 5)
    assert ensemble(space, torch.full((40, 5), 0.2), Hints()).isfinite().all()


def test_names_are_trusted_as_far_as_they_classify_the_labelled_data():
    rng = torch.Generator().manual_seed(0)
    names = torch.randn(5, 40, generator=rng)
    source, target = names[LABELS] + 3 + torch.randn(2, 300, 40, generator=rng)
    logits, trust = name_logits(names, source, LABELS, target)
    assert min(trust, accuracy(logits)) > 0.95
    assert name_logits(names.roll(1, 0), source, LABELS, target)[1] == 0
    misled = replace(blobs(0, 3)[0], labels=(LABELS + 1) % 5)
    assert accuracy(ensemble(misled, None, Hints(None, logits, trust))) > 0.9


def test_an_image_text_model_reads_the_names_and_exports(cli, aligned_folders, joint_model):
    write_table("names.csv", [("alarm clock", "good book"), ("Bike", "oven")], ("class", "words"))
    notes = cli(aligned_folders, joint_model, "--class_names names.csv").ok().err
    assert "names get a weight" in notes
    assert "there is no GPU" in notes or torch.cuda.is_available()
    model, theirs = open_model(Path("run")), transformers.AutoModel.from_pretrained("joint")
    pixels = torch.randn(2, 3, 32, 32)
    if not torch.cuda.is_available():  # where it was frozen
        centre = torch.nn.functional.interpolate(pixels[..., 2:30, 2:30], 32, mode="bilinear")
        whole, zoomed = (theirs.vision_model(x).pooler_output for x in (pixels, centre))
        torch.testing.assert_close(model[0](pixels), (whole + zoomed) / 2)
    cli("export run --out folder").ok()
    write_table("names.csv", [("Car", "oven")], ("class", "words"))
    cli(aligned_folders, joint_model, "--class_names names.csv --overwrite").refused("names Car")
    cli(
        aligned_folders, joint_model, "--class_names names.csv --overwrite --recipe robust"
    ).refused("--class_names needs")


def test_an_earlier_run_leads_back_to_the_model_that_reads_names(cli, aligned_folders, joint_model):
    """Model files do not record the folder that holds the half for texts."""
    cli(aligned_folders, joint_model).ok()
    cli("export run --out export.safetensors").ok()
    again = aligned_folders, joint_model, "--keep_head False --log_dir again --overwrite --model"
    assert "names get a weight" in cli(*again, "run").ok().err
    assert "names are not read" in cli(*again, "export.safetensors").ok().err


def test_names_that_are_numbers_change_nothing(cli, tables):
    write_table("S.csv", [(text, int(label == "positive")) for text, label in reviews("book")])
    assert "names get" not in cli(tables, "--n_epochs 1").ok().err
    write_table("names.csv", [(0, "bad"), (1, "good")], ("class", "words"))
    notes = cli(tables, "--n_epochs 1 --class_names names.csv --overwrite").ok().err
    assert "names get a weight of 1.00" in notes


def test_a_sentence_encoder_reads_the_names_only_if_asked(cli, tables, text_model):
    flags = tables, "--n_epochs 1 --steps_per_epoch 2 --verdict False --model encoder"
    shutil.copytree(text_model, "encoder")
    assert "names get" in cli(*flags, "--log_dir other").ok().err
    Path("encoder/modules.json").write_text("[]")
    assert "names get" not in cli(*flags).ok().err
    assert "has finished" in cli(*flags, "--resume").ok().err
    write_table("names.csv", [("positive", "good")], ("class", "words"))
    for asked in ("--class_names names.csv", "--use_names"):
        assert "names get" in cli(*flags, asked, "--overwrite").ok().err
    assert cli(*flags, "--resume --dry_run").json()["use_names"]  # as the default once was


def test_a_run_resumes_only_with_the_same_words_for_its_classes(cli, tables):
    flags = tables, "--n_epochs 1 --steps_per_epoch 2 --verdict False --resume"
    write_table("names.csv", [("positive", "good")], ("class", "words"))
    cli(*flags, "--class_names names.csv").ok()
    Path("names.csv").rename("moved.csv")
    assert "has finished" in cli(*flags, "--class_names moved.csv").ok().err
    cli(*flags).refused("--class_names")
    write_table("moved.csv", [("positive", "bad")], ("class", "words"))
    cli(*flags, "--class_names moved.csv").refused("--class_names", "moved.csv")


def test_without_a_gpu_the_backbone_is_frozen_unless_a_flag_fine_tunes(cli, tables, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    flags = tables, "--n_epochs 1 --steps_per_epoch 2 --verdict False --overwrite"
    for more, is_frozen in {
        "": True,
        "--backbone_lr_share 1": False,
        "--recipe robust": False,
    }.items():
        assert ("there is no GPU" in cli(*flags, more).ok().err) == is_frozen
        assert summary("run")["config"]["freeze_backbone"] == is_frozen
    cli(*flags).ok()
    assert "has finished" in cli(tables, flags[1].replace("overwrite", "resume")).ok().err


def test_fine_tuning_on_images_trains_new_heads_first_and_leaves_trained_ones(cli, folders):
    flags = folders, TINY, "--n_epochs 1 --steps_per_epoch 2 --batch_size 4"
    assert cli(*flags).ok().err.count("heads first") == 2  # the baseline's too
    assert "heads first" not in cli(*flags, "--model run --log_dir next").ok().err


def test_texts_that_are_not_english_get_a_multilingual_model(cli, tables, text_model, monkeypatch):
    english = ["This is one of the best books that I have read.", "It broke after a week."]
    assert is_english(english)
    for other in ("Der Ofen ist leider nach einer Woche kaputtgegangen.", "เตาอบเสีย", "ओवन टूट गया"):
        assert not is_english([*english, other, other])
    monkeypatch.setattr("wilds_icon.modalities.texts.MULTILINGUAL", str(text_model))
    write_table("T.csv", [("Der Ofen ist gut", ""), ("Ein Buch", "")])
    api.adapt("S.csv", "T.csv", "run", n_epochs=1, verdict=False)
    assert json.loads(Path("run/config.json").read_bytes())["config"]["model"] == str(text_model)


@pytest.mark.slow
def test_the_saved_model_gives_the_ensembles_labels_to_new_samples(cli):
    """Each class has moved its own way, so one alignment cannot mend it, and T's clusters can."""
    rng = np.random.default_rng(3)
    means, moves = rng.normal(0, 0.8, (2, 5, 40))
    source, target, later = rng.normal(0, 1, (3, 300, 40)) + means[LABELS]
    target, later = (x + 1.5 * moves[LABELS] for x in (target, later))
    widen = rng.normal(size=(40, 256))  # to the width of an embedding
    source, target, later = (x @ widen for x in (source, target, later))
    right = {}
    for name in ("refined", "plain"):
        api.adapt((source, LABELS), target, name, ensemble=name == "refined", verdict=False)
        right[name] = accuracy(torch.from_numpy(api.outputs(name, later).scores))
    assert 1 - right["refined"] < (1 - right["plain"]) / 2
