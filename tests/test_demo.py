"""`wilds-icon demo`."""

import re

from PIL import Image


def test_the_demo_draws_a_picture_and_the_cue_misleads_erm(cli):
    printed = cli("demo --out figure.png").ok().out
    erm, icon = map(float, re.findall(r"([\d.]+)%", printed))
    assert 50 < erm < 99
    assert icon > 50
    assert Image.open("figure.png").size == (1100, 594)
