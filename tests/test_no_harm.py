"""With its defaults, `adapt` does no harm on ordinary tables, and says what it cannot know."""

from itertools import product
from pathlib import Path

import hard_tables
import numpy as np
import pandas as pd
import pytest
import torch
from own_files import measurements, read_csv
from sklearn.datasets import load_breast_cancer
from small import summary

from wilds_icon import ICONClassifier, api
from wilds_icon.errors import UserError
from wilds_icon.judging.instruments import Cells, compare_columns
from wilds_icon.modalities import MODALITIES


def accuracies(found):
    return [part["metrics"]["target"]["acc_avg"] for part in (found["source_only"], found)]


def smaller(case, rows=600):
    old, new = case(0)
    return old[:rows], new[:rows]


@pytest.fixture
def write(cli):
    def both(old, new):
        old.to_csv("old.csv", index=False)
        new.to_csv("new.csv", index=False)
        return "adapt --source old.csv --target new.csv --log_dir"

    return both


@pytest.mark.parametrize(
    ("case", "best"), [(hard_tables.older_patients, 0.88), (hard_tables.age_with_an_offset, 0.77)]
)
def test_a_column_that_only_moved_is_left_alone_until_a_dozen_labels_settle_it(
    cli, write, case, best
):
    old, new = smaller(case)
    flags = write(old, new)
    printed = cli(flags, "run").ok().out
    found = summary("run")
    before, after = accuracies(found)
    assert after == before
    assert found["estimate"]["low"] < after < found["estimate"]["high"]
    assert "`age` is 2" in printed or "`age` is 19" in printed
    assert "If it is measured differently, give `--align age`." in printed
    assert not found["unfamiliar"]["notable"]
    assert not any(row["share"] for row in found["accept"] if row["accuracy"] > 0.9)

    cli("suggest run --n 12 --out labels.csv").ok()
    ids = [int(row["id"]) for row in read_csv("labels.csv")]
    assert ids == found["shift"]["disputed"][:12]
    new["label"].iloc[ids].to_csv("labels.csv", index_label="id")
    cli(flags, "taught --target_labels labels.csv").ok()
    assert accuracies(summary("taught"))[1] > best - 0.02
    assert summary("taught")["shift"]["aligned"] == ["age"] * (best < 0.8)


def test_the_user_can_name_the_columns_to_align(cli, write):
    flags = write(*smaller(hard_tables.age_with_an_offset))
    cli(flags, "run --align height").refused("--align names height", "age")
    assert "aligned: `age`" in cli(flags, "run --align Age").ok().out
    before, after = accuracies(summary("run"))
    assert before < 0.5 < 0.75 < after
    assert cli(flags, "run --align False --dry_run").json()["align"] is False
    with pytest.raises(UserError, match="--align names size"):
        api.adapt("old.csv", "new.csv", "other", align="size")


@pytest.mark.usefixtures("cli")
def test_another_unit_is_aligned_unasked():
    found = api.adapt(*smaller(hard_tables.age_in_months), "run")
    before, after = accuracies(found)
    assert before < 0.45 < 0.75 < after
    assert (found["shift"]["aligned"], found["verdict"]["outcome"]) == (["age"], "helped")
    assert found["estimate"]["low"] < after < found["estimate"]["high"]


@pytest.mark.usefixtures("no_pictures")
def test_other_class_shares_are_followed_and_can_be_undone(cli, write):
    rng = np.random.default_rng(0)
    flags = write(hard_tables.parts(rng, 600), hard_tables.parts(rng, 600, 0.08))
    assert "Only the classes' shares" in cli(flags, "run").ok().out
    before, after = accuracies(summary("run"))
    assert after > before + 0.04
    ours, undone, plain = (
        api.outputs(run, "new.csv", domain=domain).scores
        for run, domain in (("run", "auto"), ("run", "source"), ("run/source_only", "auto"))
    )
    np.testing.assert_allclose(
        ours.max(1), pd.read_csv("run/predictions.csv").confidence, atol=1e-4
    )
    np.testing.assert_allclose(undone, plain, atol=1e-5)


@pytest.mark.usefixtures("no_pictures")
def test_a_model_that_cannot_read_the_new_codes_says_that_it_is_guessing(cli, write):
    printed = cli(write(*smaller(hard_tables.renamed_categories)), "run").ok().out
    found = summary("run")
    assert found["estimate"]["low"] < accuracies(found)[1] < found["estimate"]["high"] < 0.6
    assert "little better than guessing" in printed
    assert "is like your labelled data" not in printed


@pytest.mark.usefixtures("no_pictures")
def test_where_there_is_no_ground_for_a_number_there_is_none(cli, write):
    """The new rows keep their columns' means and spreads, but lie where no old row does."""
    rng = np.random.default_rng(0)
    signs = rng.choice([-1, 1], (2, 400, 2))
    old, new = (
        pd.DataFrame(rng.normal(np.tile(x, 6) * flips, 0.3)).assign(label=x @ [1, 2])
        for x, flips in zip(signs, (1, np.repeat([1, 1, 1, 1, -1, -1], 2)), strict=True)
    )
    assert "There is no estimate." in cli(write(old, new), "run").ok().out
    assert not summary("run").keys() & {"estimate", "accept"}


@pytest.mark.usefixtures("no_pictures")
def test_a_columns_name_stays_text_in_the_reports_advice(cli, write):
    old, new = (x.rename(columns={"age": "<b>"}) for x in smaller(hard_tables.older_patients, 300))
    cli(write(old, new.drop(columns="label")), "run --n_epochs 1").ok()
    cli("report run").ok()
    page = Path("run/report.html").read_text(encoding="utf-8")
    assert "<code>&lt;b&gt;</code> is" in page
    assert "<b>" not in page


@pytest.mark.usefixtures("cli")
def test_labels_that_were_learnt_never_vouch_for_themselves():
    old, new = smaller(hard_tables.two_places, 300)
    noise = np.random.default_rng(0).permutation(new["label"][:60])
    found = api.adapt(old, new, "run", target_labels=dict(enumerate(noise)), n_epochs=2)
    assert found["estimate"]["low"] < 0.5 < found["estimate"]["high"] < 0.75


@pytest.mark.usefixtures("cli")
def test_a_few_labels_in_the_new_data_measure_the_model_and_change_nothing():
    old, new = smaller(hard_tables.older_patients, 300)
    whole = api.adapt(old, new, "whole", n_epochs=1)
    some = api.adapt(old, new.assign(label=new["label"][:40]), "some", n_epochs=1)
    assert read_csv("whole/predictions.csv") == read_csv("some/predictions.csv")
    assert "measured" not in whole
    assert some["measured"]["low"] < accuracies(whole)[1] < some["measured"]["high"]


@pytest.mark.parametrize(("change", "aligned"), [(20, []), (0, ["age"])])
def test_a_regression_is_judged_and_its_error_estimated(cli, write, change, aligned):
    rng = np.random.default_rng(0)
    old, new = hard_tables.patients(rng, 500, 50), hard_tables.patients(rng, 400, 50 + change / 2)
    old, new = (
        x.assign(label=x["age"] + 3 * x["a"] + rng.normal(0, 2, len(x))) for x in (old, new)
    )
    flags = write(old, new.assign(age=new["age"] * (12 if aligned else 1)))
    assert "root mean squared error is about" in cli(flags, "run --task regression").ok().out
    found = summary("run")
    error, plain = (x["metrics"]["target"]["rmse"] for x in (found, found["source_only"]))
    assert found["shift"]["aligned"] == aligned
    assert error < plain / 3 if aligned else error == plain
    assert found["error_estimate"]["low"] < error < found["error_estimate"]["high"]


def changes(old, new):
    scaled = [(x - old.mean(0)) / old.std(0) for x in (old, new)]
    return compare_columns(Cells(old, scaled[0]), Cells(new, scaled[1]), 3.0)


@pytest.mark.parametrize("seed", range(5))
def test_rows_chosen_by_a_column_are_never_taken_for_an_instrument(seed):
    rng = np.random.default_rng(seed)
    rows = np.exp(rng.normal(size=(3000, 3)) @ rng.normal(0, 0.3, (3, 12)))
    rows += rng.normal(0, 0.05, rows.shape)
    is_new = rows[:, seed] > np.quantile(rows[:, seed], rng.uniform(0.3, 0.7))
    assert not changes(np.log(rows[is_new] + 1), np.log(rows[~is_new] + 1)).measured.any()
    assert not changes(np.log(rows[~is_new] + 1), np.log(rows[is_new] + 1)).measured.any()


@pytest.mark.parametrize(("width", "offset"), [(4, 1.6), *product([10], np.arange(1.5, 6, 0.25))])
def test_a_drift_of_every_column_is_aligned_whatever_its_size(width, offset):
    old, new = np.random.default_rng(0).normal(size=(2, 300, width))
    squeezed = (np.arcsinh(x) for x in (old, new + offset))  # as the model reads them
    assert changes(*squeezed).measured.all()


def test_columns_in_other_units_cost_nothing_once_they_are_aligned():
    X, y = load_breast_cancer(return_X_y=True, as_frame=True)
    factors = {"worst concave points": 0.001, "worst perimeter": 18, "mean concave points": 0.45}
    new = X[1::2].assign(**{name: X[name] * x for name, x in factors.items()})
    model = ICONClassifier().fit(X[::2], y[::2], X_target=new)
    assert model.score(new, y[1::2]) >= model.score(X[1::2], y[1::2], sample_domain=0) - 0.01


class Embeddings(api.Modality):
    """Features as a frozen backbone gives them for texts. A sample is a tensor."""

    name, form, default_model, single_view = "embedding", "embeddings", "none", True

    def recognises_object(self, data):
        return isinstance(data, list) and isinstance(data[0], torch.Tensor)

    def fingerprint(self, content):
        return 0, content.numpy().tobytes()

    def load_backbone(self, config):
        return torch.nn.Identity(), {}

    def inputs(self, contents, description, *, random_crop=False):
        return api.RawInputs(contents, torch.as_tensor, lambda rows, _: torch.stack(list(rows)))


@pytest.mark.filterwarnings("ignore:.*like no place")
def test_a_class_that_has_become_commoner_is_not_aligned_away(monkeypatch):
    """The new samples are 95% of one class, and have also moved in ways that no class explains."""
    monkeypatch.setitem(MODALITIES, "embedding", Embeddings())
    rng = np.random.default_rng(0)
    y, truth = (rng.random(500) < share for share in (0.5, 0.95))
    old, new = (rng.normal(size=(500, 60)) + np.outer(x, np.arange(60) < 4) for x in (y, truth))
    new += np.where(np.arange(60) < 4, 0, (-1) ** np.arange(60))
    X, X_new = (list(torch.tensor(x).float()) for x in (old, new))
    ours, unguarded = (
        ICONClassifier(n_epochs=3, settings={"fall_back": x}).fit(X, y, X_target=X_new)
        for x in (True, False)
    )
    assert ours.verdict_.outcome == "hurt"
    kept = ours.score(X_new, truth)
    assert unguarded.score(X_new, truth) < kept - 0.05
    assert ours.adapt(X_new).score(X_new, truth) >= kept  # without the labelled data


@pytest.mark.parametrize("drift", [-4, 5, 7, 10, 20])
def test_one_column_far_out_of_reach_does_not_hide_the_drift_of_the_others(drift):
    old, new = (measurements(drift=x, seed=abs(x))[list("abcd")].to_numpy() for x in (0, drift))
    assert changes(old, new).measured[[0, 2, 3]].all()


@pytest.mark.parametrize("seed", range(5))
def test_each_sign_of_an_instrument_is_found_and_a_plain_offset_is_not(seed):
    rng = np.random.default_rng(seed)
    old, new = 10 + rng.normal(size=(2, 500, 10))
    third = np.arange(10) == 2
    for changed in (new * np.where(third, 2.54, 1), new + 273 * third, new * ~third):
        assert changes(old, changed).measured.tolist() == third.tolist()
    assert changes(old, new + 4 * third).unknown.tolist() == third.tolist()
    assert not changes(old, new + 4 * third).measured.any()
    assert not np.any(changes(old, new))
    # Where columns move together, a small gap across them is one that no people would give.
    bound, moved = (x[:, :1] + 0.1 * x for x in (old, new))
    assert changes(bound, moved + 0.7 * (-1) ** np.arange(10)).measured.all()
    assert changes(bound, moved + 1.5 * third).measured.tolist() == third.tolist()
