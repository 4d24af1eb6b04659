"""The manual's commands and code run as they stand, and its links lead somewhere."""

import re
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from conftest import REPO
from own_files import TUNED, measurements, read_csv, reviews, write_domain, write_table
from small import summary
from test_own_model import fine_tuned
from torch import nn

QUICK = "--n_epochs 1 --steps_per_epoch 10"


def blocks(page, language, start=""):
    """Return a page's blocks of code in one language, from the heading `start` on."""
    text = (REPO / page).read_text(encoding="utf-8")
    return re.findall(rf"```{language}\n(.*?)```", text[text.index(start) :], re.DOTALL)


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


def anchors(page):
    """Return the anchor that GitHub gives each heading of a page."""
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in headings}


def test_every_link_in_the_manual_resolves():
    pages = [REPO / "README.md", REPO / "CHANGELOG.md", *REPO.glob("docs/*.md")]
    links = [(x, y) for x in pages for y in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(x))]
    assert len(links) > 100
    broken = []
    for page, link in links:
        name, _, anchor = link.partition("#")
        path = page.parent / name if name else page
        if not path.is_file() or (anchor and anchor not in anchors(path)):
            broken.append(f"{page.name}: {link}")
    assert broken == []


def test_every_page_that_the_source_names_exists():
    named = {
        (path.name, page)
        for folder in ("wilds_icon", "benchmarks", "tests")
        for path in (REPO / folder).rglob("*")
        if path.suffix in (".py", ".toml", ".html")
        for page in re.findall(r"docs/[\w-]+\.md", path.read_text(encoding="utf-8"))
    }
    assert named
    assert {(source, page) for source, page in named if not (REPO / page).is_file()} == set()


def test_the_readme_lists_every_page():
    listed = re.findall(r"^\| \[.+?\]\(docs/(.+?)\)", prose(REPO / "README.md"), re.MULTILINE)
    assert sorted(listed) == sorted(page.name for page in REPO.glob("docs/*.md"))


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


@pytest.mark.slow
def test_every_way_in_runs(cli, text_model):
    answers = write_everything(text_model)
    lines = "".join(blocks("docs/own-data.md", "sh", "## Adapt other forms of data")).splitlines()
    commands = [shlex.split(line)[1:] for line in lines]
    assert len(commands) == 15
    for words in commands:
        if words[0] == "suggest":
            cli(words).ok()
            few = pd.read_csv("few.csv")
            few.assign(label=answers[few.id].to_numpy()).to_csv("few.csv", index=False)
            continue
        has_images = "unlabelled" in words or "--image_column" in words
        cli(words, TUNED * has_images, QUICK).ok()
        assert read_csv(f"{words[-1]}/predictions.csv")
    assert len(summary("taught")["target_labels"]) == 30
    assert summary("mine")["verdict"]["baseline"] == summary("next")["verdict"]["baseline"] == "own"


def test_the_estimator_in_the_readme_adapts(capsys):
    (code,) = blocks("README.md", "python")
    assert len([line for line in code.splitlines() if line]) == 5
    exec(code, {})
    assert float(capsys.readouterr().out.split()[0]) > 0.9


@pytest.mark.slow
@pytest.mark.parametrize("heading", ["## The scikit-learn estimators", "### Data in memory"])
def test_the_code_for_data_in_memory_runs(cli, heading):
    old, new = (measurements(drift=x).iloc[:, :4].to_numpy() for x in (0, 5))
    scope = {"X": old, "y": np.arange(150) % 3, "X_new": new, "module": nn.Linear(4, 3)}
    for code in blocks("docs/python.md", "python", heading)[:2]:
        exec(code, scope)
    if "pipeline" in scope:
        assert scope["pipeline"].score(new, scope["y"]) > 0.9
    else:
        assert [row.prediction for row in scope["predictions"]][:6] == list("012012")
