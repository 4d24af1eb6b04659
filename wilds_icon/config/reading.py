"""How a user's files are read. This module imports no torch."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self, get_args

from wilds_icon.errors import UserError
from wilds_icon.options import check_options, option, options

TaskName = Literal["auto", "classification", "regression", "multilabel"]
PERIODS = ("day", "week", "month", "quarter", "year")  # into which `monitor` splits a table


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """Each option is the flag of `adapt` with the same name. See docs/inputs.md.

    `inherited` names the options that come from a saved model, and were not given for this data.
    Those give way where a file is plainly in another form. With `keeps_columns`, a table's rows
    reach the model whole, as a user's own module needs them.
    """

    inherited: frozenset[str] = frozenset()
    keeps_columns: bool = False

    task: TaskName = option("auto: classification, unless the labels look like amounts", "auto")
    label_column: str = option("the tables' column of labels", "label")
    label_columns: tuple[str, ...] = option("multilabel: a column of 0 and 1 for each label", ())
    missing_label: tuple[str, ...] = option("labels that mean that a row has none, such as NA", ())
    exact_labels: bool = option("keep labels apart that differ in case, such as A and a", False)
    source_labels: str | None = option("a file with a label for each row of --source", None)

    text_column: str = option("the tables' column of texts", "text")
    image_column: str | None = option("the column of images' paths, relative to the table", None)
    feature_columns: tuple[str, ...] = option("default: all but the label, id and group", ())
    categorical_columns: tuple[str, ...] = option("columns whose numbers are only codes", ())
    merge_categories: bool = option("False: Oslo and OSLO are two categories", True)
    id_column: str | None = option("the column that names each row in predictions.csv", None)
    find_ids: bool = option("False: texts ignore a column id, and row numbers are features", True)
    group_column: str | None = option("such as the patient: a group is held out whole", None)
    encoding: str | None = option("of text files, such as cp1252; default: UTF-8", None)
    decimal: Literal["auto", "point", "comma"] = option("the mark in 1.5 or 1,5", "auto")

    class_level: int | None = option(
        "1 for --source/CLASS/...; 2 for --source/SITE/CLASS/...; default: found", None, low=1
    )
    pixel_range: tuple[float, ...] = option(
        "black and white in images of more than 8 bits, as in 0 4095; default: found", ()
    )
    find_pixel_range: bool = option("False: white is 65535, or for floats 1 or 255", True)
    white_is_zero: bool = option("False: ignore this mark in TIFFs of more than 8 bits", True)

    def check_reading(self) -> None:
        if self.pixel_range and not (
            len(self.pixel_range) == 2 and self.pixel_range[0] < self.pixel_range[1]
        ):
            raise UserError("--pixel_range takes black and then white, as in: 0 4095")
        if self.label_columns and self.task != "multilabel":
            raise UserError("--label_columns needs --task multilabel. For one, use --label_column.")
        if self.image_column and self.feature_columns:
            raise UserError("A model reads --image_column or --feature_columns. Give only one.")

    def recorded_flags(self) -> dict[str, Any]:
        """Return the options that a model records: all but the one that is a path."""
        names = (item.name for item in options(ReadOptions) if item.name != "source_labels")
        return {name: getattr(self, name) for name in names}

    @classmethod
    def from_values(cls, values: Mapping[str, Any]) -> Self:
        """Take the flags of this class from among others. JSON's lists become tuples."""
        return cls(**as_options(cls, values))

    def __post_init__(self) -> None:
        check_options(self)
        self.check_reading()


def as_options(config: Any, values: Mapping[str, Any]) -> dict[str, Any]:
    """Pick a config's options from `values`. Where one takes several, a lone value will do."""
    picked = {}
    for item in options(config):
        if item.name in values:
            value = values[item.name]
            if item.default == ():
                several = value if isinstance(value, list | tuple) else [value]
                kind, _ = get_args(item.type)
                value = tuple(kind(each) for each in several if each is not None)
            picked[item.name] = value
    return picked
