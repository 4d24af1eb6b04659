"""What the classes' names gain, with an image-text backbone, a sentence encoder and DistilBERT."""

from itertools import product

import pandas as pd
from markdown_tables import show
from runs import Panel, accuracy, panel_parser
from shifts import IMAGES_AND_TEXTS, JOINT

COLUMNS = ("no names", "names")


def main() -> None:
    given = panel_parser(__doc__).parse_args()
    panel = Panel(given.data, given.work)
    shifts = [*JOINT, *(x for x in IMAGES_AND_TEXTS if x.data_set in ("topics", "reviews"))]
    rows = [
        (shift.name, column, accuracy(panel.run(shift, column, seed), panel.pair(shift)[1].labels))
        for shift, column, seed in product(shifts, COLUMNS, given.seeds)
    ]
    runs = pd.DataFrame(rows, columns=["shift", "column", "accuracy"])
    show("Accuracy", runs.pivot_table("accuracy", "shift", "column", sort=False))


if __name__ == "__main__":
    main()
