"""`wilds-icon demo`: the paper's Figure 2."""

from argparse import ArgumentParser
from pathlib import Path

from wilds_icon.cli.flags import add_output, claim_output
from wilds_icon.errors import UserError


def add_demo_flags(parser: ArgumentParser) -> None:
    add_output(parser, "the picture", default=Path("icon_demo.png"))
    parser.add_argument("--seed", type=int, default=0)


def demo(out: Path, overwrite: bool, seed: int) -> None:
    claim_output(out, overwrite)
    if out.suffix.lower() not in (".png", ".pdf", ".svg"):
        raise UserError(f"--out {out} must end in .png, .pdf or .svg.")
    from wilds_icon.outputs.demo import draw

    out.parent.mkdir(parents=True, exist_ok=True)
    scores = ", ".join(f"{name} {accuracy:.1%}" for name, accuracy in draw(out, seed).items())
    print(f"Accuracy on T: {scores}. The picture is {out}.")
