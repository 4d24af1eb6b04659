"""What a frozen backbone should see of an image: the whole, a crop, or the whole and its centre."""

from functools import partial
from itertools import product

import pandas as pd
from markdown_tables import show, with_mean
from runs import Panel, accuracy, panel_parser, train
from shifts import IMAGES_AND_TEXTS, Shift, halves, high_or_low, lopsided, odd_or_even

SHIFTS = [
    shift
    for shift in IMAGES_AND_TEXTS
    if shift.data_set in ("office31", "wbc", "digits", "aerial", "tissue")
    and shift.change not in (halves, lopsided, high_or_low, odd_or_even)
]
# The variant of the places, and the flags.
VIEWS = {"whole, and a strong view": ("@whole", {"strong_views": 1}), "a crop": ("@crop", {})}


def scored(panel: Panel, shift: Shift, seed: int) -> dict[str, object]:
    labels = panel.pair(shift)[1].labels
    row: dict[str, object] = {"part": "held out" if shift.is_held_out else "tuning"}
    for name, (variant, flags) in VIEWS.items():
        other = Shift(shift.source + variant, shift.target + variant, shift.change)
        run = partial(train, panel.pair(other), flags | {"seed": seed})
        row[name] = accuracy(panel.kept(other, f"default_{seed}", run), labels)
    return row | {"the default": accuracy(panel.run(shift, "default", seed), labels)}


def main() -> None:
    given = panel_parser(__doc__).parse_args()
    panel = Panel(given.data, given.work)
    runs = pd.DataFrame(
        {"shift": x.name} | scored(panel, x, seed) for x, seed in product(SHIFTS, given.seeds)
    )
    for part, some in runs.groupby("part", sort=False):
        show(str(part), with_mean(some.groupby("shift", sort=False).mean(numeric_only=True)))


if __name__ == "__main__":
    main()
