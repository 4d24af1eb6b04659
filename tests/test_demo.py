"""`wilds-icon demo`."""

import re

import pytest
from PIL import Image


@pytest.mark.slow
def test_the_demo_draws_a_picture_and_the_cue_misleads_erm_more_than_icon(cli):
    printed = cli("demo --out figure.png").ok().out
    erm, icon = map(float, re.findall(r"([\d.]+)%", printed))
    assert 50 < erm < icon - 1
    assert Image.open("figure.png").size == (1100, 594)


def test_the_demo_replaces_no_file_unasked(cli, tmp_path):
    (tmp_path / "mine.png").write_text("mine")
    cli("demo --out mine.png").refused("--overwrite")
