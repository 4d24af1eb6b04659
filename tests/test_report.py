"""What the report says of a run, and the evidence that it reads."""

import json
import re
import shutil
from collections import Counter
from html import unescape
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import REPO
from own_files import measurements, read_csv
from scipy.stats import ks_2samp

from wilds_icon import api
from wilds_icon.data.column_shift import column_gaps, named_cells
from wilds_icon.outputs.evidence import confusion, gather_evidence
from wilds_icon.outputs.report import figures
from wilds_icon.outputs.report.page import write_report

ESTIMATE = {"accuracy": 0.8, "low": 0.7, "high": 0.9, "labels_to_halve": 77, "near_chance": False}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """A run on tables in which the column `a` drifts, and a fifth of the new labels are wrong."""
    folder = tmp_path_factory.mktemp("report")
    new = measurements(seed=1)
    new.loc[::5, "label"] = "oak"
    measurements().to_csv(folder / "old.csv", index=False)
    new.assign(a=new.a + 9).to_csv(folder / "new.csv", index=False)
    api.adapt(folder / "old.csv", folder / "new.csv", folder / "run", n_epochs=2)
    return folder


@pytest.fixture(autouse=True)
def without_pictures(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(figures, "domain_map", lambda _: [])
    monkeypatch.setattr(figures, "curves", lambda *_: [])


@pytest.fixture
def variant(finished):
    """Copies the run, as if it had scored `before` and `after` adapting, or had no labels."""

    def write(name="run", before=None, after=None, outcome="helped", config=None, **entries):
        shutil.copytree(finished / "run", name)
        path = Path(name, "summary.json")
        found = json.loads(path.read_text())
        fell_back = outcome == "hurt"
        found["verdict"] |= {
            "outcome": outcome,
            "changed": 0.2,
            "model": "source_only" if fell_back else "adapted",
        }
        given = before if fell_back else after
        for model, x in ((found["source_only"], before), (found["adapted"], after), (found, given)):
            model["metrics"] = {"source_val": {"acc_avg": 0.987}}
            model["metrics"] |= {} if x is None else {"target": {"acc_avg": x}}
        found["config"] |= config or {}
        found |= {"estimate": ESTIMATE, "unfamiliar": {"share": 0, "notable": False}}
        path.write_text(json.dumps(found | {"n_scored": 0 if after is None else 150} | entries))
        return name

    return write


def page_of(*runs):
    write_report([*map(Path, runs)], Path("page.html"))
    return Path("page.html").read_text(encoding="utf-8").split("<body>")[1]


def text_of(html):
    return " ".join(unescape(re.sub("<[^>]*>", " ", html)).split())


def answers_in(page):
    """The tone and the text of each of the boxes at the top."""
    boxes = re.findall(r'<section class="answer (\w+)">.*?</h2>(.*?)</section>', page, re.S)
    return [(tone, text_of(body)) for tone, body in boxes]


def tables_in(page):
    return [
        [
            [text_of(cell) for cell in re.findall("<t[hd].*?</t[hd]>", row, re.S)]
            for row in table.split("<tr>")[1:]
        ]
        for table in re.findall("<table.*?</table>", page, re.S)
    ]


def test_without_labels_the_top_has_the_estimate_and_no_held_out_score(variant):
    page = page_of(variant())
    (_, quality), (tone, helped), (_, steps) = answers_in(page)
    assert quality.startswith("About 80% right Probably between 70% and 90%")
    assert (tone, helped[:12]) == ("good", "Probably yes")
    assert "wilds-icon suggest run --n 30" in steps
    assert "Check 77 random predictions" in steps
    top, rest = page.split("What differs")
    assert "98.7" not in top
    assert "98.7" in rest


def test_labels_overrule_the_verdict_and_the_estimate(variant):
    (_, quality), (tone, helped), (_, steps) = answers_in(page_of(variant(before=0.75, after=0.6)))
    assert quality.startswith("60.0% right That may be little better than always answering")
    assert "the commonest class, which gets 47%. Measured on 150 labels" in quality
    assert "It was wrong" in quality
    assert (tone, helped[:16]) == ("warning", "No: -15.0 points")
    assert "Trust the measurement" in helped
    assert f"predict {Path('run/source_only')}" in steps.replace("'", "")
    assert "--min_confidence" not in steps


def test_after_a_fall_back_the_score_is_that_of_the_model_that_the_user_gets(variant):
    page = page_of(variant(before=0.7, after=0.85, outcome="hurt"))
    (_, quality), (_, helped), (_, steps) = answers_in(page)
    assert quality.startswith("70.0% right")
    assert helped.startswith("Yes: +15.0 points You get a model trained on your labelled data")
    assert "adapted.safetensors" in steps


@pytest.mark.parametrize(
    ("entries", "is_green"),
    [
        ({"before": 0.7, "after": 0.85}, True),
        ({"before": 0.7, "after": 0.72}, False),  # could be luck
        ({"before": 0.2, "after": 0.4}, False),  # near chance
        ({"before": 0.3, "after": 0.5}, False),  # as good as always naming the commonest class
        ({"estimate": ESTIMATE | {"near_chance": True}}, False),
        ({"estimate": None}, False),
        ({"unfamiliar": {"share": 0.4, "notable": True}}, False),
    ],
)
def test_green_needs_a_clear_gain_and_a_model_clear_of_chance(variant, entries, is_green):
    assert ("good" in dict(answers_in(page_of(variant(**entries))))) == is_green


@pytest.mark.parametrize(
    ("r2", "warning"), [(-0.1, "worse than"), (0.1, "little better than"), (0.25, None)]
)
def test_a_regression_is_compared_with_the_mean_and_not_with_guessing(variant, r2, warning):
    run = variant(config={"task": "regression"}, task="regression", metrics={"target": {"r2": r2}})
    (_, quality), *_ = answers_in(page_of(run))
    assert re.findall("That (.*?)[.]", quality) == (
        [f"is {warning} always naming the mean"] if warning else []
    )


def test_only_seeds_of_one_setting_are_averaged(variant):
    runs = [
        variant(f"run_{seed}", 0.5, after, seed=seed, config={"seed": seed, "log_dir": str(seed)})
        for seed, after in enumerate((0.7, 0.8, 0.9))
    ]
    page = page_of(*runs, variant("other", 0.5, 0.6, seed=3, config={"lr": 0.5}), runs[0])
    first, helped, _, other, _, _ = (text for _, text in answers_in(page))
    assert first.startswith("80.0 ± 10.0% right")
    assert helped.startswith("Yes: +30.0 ± 10.0 points")
    assert other.startswith("60.0% right")


def test_the_confusion_table_counts_the_runs_predictions(finished):
    predicted = [row["prediction"] for row in read_csv(finished / "run/predictions.csv")]
    counts = Counter(zip(pd.read_csv(finished / "new.csv").label, predicted, strict=True))
    (header, *rows) = next(x for x in tables_in(page_of(finished / "run")) if x[0][0] == "Label")
    assert counts["oak", "ash"] != counts["ash", "oak"]
    assert rows == [[x, *(str(counts[x, y]) for y in header[1:])] for x in ("ash", "elm", "oak")]


def test_the_column_that_drifted_comes_first(finished):
    table = next(x for x in tables_in(page_of(finished / "run")) if x[0][0] == "Column")
    assert table[1][:2] == ["a", "1.00"]
    assert float(table[2][1]) < 0.3


def test_no_page_has_an_empty_column_or_the_papers_symbols(finished, variant):
    shutil.unpack_archive(REPO / "tests" / "format_1.tar.xz")
    for runs in ([finished / "run"], [variant()], ["adapt"], ["train"], ["run", "adapt", "train"]):
        page = page_of(*runs)
        ours = re.sub(">[ST]<", "><", page)  # the released run's folders have these names
        assert not re.search(r"\b(S|T|source_val|None|nan)\b", text_of(ours))
        for _, *rows in tables_in(page):
            assert all(re.search(r"\w", "".join(column)) for column in zip(*rows, strict=True))


def test_a_released_run_says_what_it_did_not_record():
    shutil.unpack_archive(REPO / "tests" / "format_1.tar.xz")
    quality, _, _, _, helped, _ = (text for _, text in answers_in(page_of("adapt", "train")))
    assert quality.startswith("58.3% right Measured on the new data's labels, whose number")
    assert helped.startswith("Not known")


def test_gaps_are_the_usual_distances_and_count_missing_cells():
    rng = np.random.default_rng(0)
    old, new = rng.normal(0, 1, (200, 3)), rng.normal(0.5, 1, (100, 3))
    old[:, 1], new[:, 1] = np.arange(200) < 20, np.arange(100) < 70
    new[:, 2] = np.nan
    columns = [{"name": "x"}, {"name": "site", "categories": ["north", "south"]}, {"name": "gone"}]
    gone, site, x = column_gaps(list(old), list(new), columns)
    assert (gone["gap"], gone["missing"], gone["quartiles"][1]) == (1, [0, 1], None)
    assert site["gap"] == pytest.approx(0.6)
    assert x["gap"] == pytest.approx(ks_2samp(old[:, 0], new[:, 0]).statistic)
    assert named_cells(np.array([1.5, 1, np.nan]), columns) == "x: 1.5, site: south, gone: missing"


def test_evidence_for_thousands_of_classes_shows_few_samples_each_under_its_class():
    count, described = 2000, []
    torch.manual_seed(0)
    labels, probabilities = np.arange(2 * count) % count, torch.randn(3000, count).softmax(1)

    def describe(row):
        described.append(row)
        return {"id": row}

    features = torch.randn(1000, 8), torch.randn(3000, 8)
    names, predictions = [*map(str, range(count))], probabilities.argmax(1).numpy()
    evidence = gather_evidence(names, labels, *features, probabilities, describe, describe)
    assert 24 < len(described) < 100
    for example in evidence["examples"]:
        assert {names[labels[x["id"]]] for x in example["source"]} == {example["class"]}
        assert {names[predictions[x["id"]]] for x in example["target"]} == {example["class"]}
    assert len(confusion(predictions, labels[:3000], count)["mistakes"]) == 200
