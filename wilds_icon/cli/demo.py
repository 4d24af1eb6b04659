"""`wilds-icon demo`: the paper's Figure 2."""

from argparse import ArgumentParser
from pathlib import Path

from wilds_icon.errors import UserError


def add_demo_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--out", type=Path, default=Path("icon_demo.png"), help="the picture")
    parser.add_argument("--seed", type=int, default=0)


def demo(out: Path, seed: int) -> None:
    if out.suffix.lower() not in (".png", ".pdf", ".svg"):
        raise UserError(f"--out {out} must end in .png, .pdf or .svg.")
    from wilds_icon.demo.picture import draw

    out.parent.mkdir(parents=True, exist_ok=True)
    scores = ", ".join(f"{name} {accuracy:.1%}" for name, accuracy in draw(out, seed).items())
    print(f"Accuracy on T: {scores}. The picture is {out}.")
