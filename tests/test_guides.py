"""The commands and the code of the guides run as they stand."""

import re
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from conftest import REPO
from own_files import TINY, measurements, read_csv, reviews, write_domain, write_table
from small import summary
from test_own_model import fine_tuned
from torch import nn

QUICK = "--n_epochs 1 --steps_per_epoch 10"


def blocks(page, language):
    text = (REPO / page).read_text(encoding="utf-8")
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def write_everything(text_model):
    old, new = measurements(), measurements(drift=5, seed=1)
    old.assign(price=100 * old.a).to_csv("old.csv", index=False)
    new.assign(price=100 * new.a).to_excel("new.xlsx", index=False)
    new.assign(price=1).to_csv("third.csv", index=False)
    tags = old.label + ";" + old.site
    old.drop(columns="label").assign(tags=tags).to_csv("tagged.csv", index=False)
    np.savez("old.npz", X=old.iloc[:, :4], y=old.label.to_numpy(str))
    np.save("old.npy", old.iloc[:, :4])
    np.save("new.npy", new.iloc[:, :4])
    Path("labels.txt").write_text("\n".join(old.label))
    for domain, folder in enumerate(["sites/north", "sites/south", "unlabelled"]):
        write_domain(folder, domain, 4)
    for domain, name in enumerate(["old", "new"]):
        paths = sorted(write_domain(f"scans/{name}", domain, 4).glob("*/*"))
        rows = [(x.relative_to("scans"), x.parent.name, x.stem, x.stem[-1]) for x in paths]
        write_table(f"scans/{name}.csv", rows, ("file", "label", "scan", "patient"))
    for name, topic in {"S.csv": "book", "reviews.csv": "book", "kitchen.csv": "oven"}.items():
        write_table(name, reviews(topic))
    fine_tuned(text_model, ["positive", "negative"])
    Path("mine").rename("my_classifier")
    return new.label


def test_every_way_in_runs(cli, text_model):
    answers = write_everything(text_model)
    commands = [shlex.split(x)[1:] for y in blocks("docs/ways-in.md", "sh") for x in y.splitlines()]
    assert len(commands) == 12
    for words in commands:
        if words[0] == "suggest":
            cli(words).ok()
            few = pd.read_csv("few.csv")
            few.assign(label=answers[few.id].to_numpy()).to_csv("few.csv", index=False)
            continue
        has_images = "unlabelled" in words or "--image_column" in words
        cli(words, QUICK, TINY * has_images).ok()
        assert read_csv(f"{words[-1]}/predictions.csv")
    assert len(summary("taught")["target_labels"]) == 30
    assert summary("mine")["verdict"]["baseline"] == summary("next")["verdict"]["baseline"] == "own"


def test_the_estimator_in_the_readme_adapts(capsys):
    (code,) = blocks("README.md", "python")
    assert len([line for line in code.splitlines() if line]) == 5
    exec(code, {})
    assert float(capsys.readouterr().out.split()[0]) > 0.9


@pytest.mark.parametrize(
    ("page", "places"), [("docs/estimators.md", [0, 1]), ("docs/python.md", [1, 2])]
)
def test_the_code_for_data_in_memory_runs(cli, page, places):
    old, new = (measurements(drift=x).iloc[:, :4].to_numpy() for x in (0, 5))
    scope = {"X": old, "y": np.arange(150) % 3, "X_new": new, "module": nn.Linear(4, 3)}
    for place in places:
        exec(blocks(page, "python")[place], scope)
    if "pipeline" in scope:
        assert scope["pipeline"].score(new, scope["y"]) > 0.9
    else:
        assert [row.prediction for row in scope["predictions"]][:6] == list("012012")
