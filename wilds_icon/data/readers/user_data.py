"""`UserData`: a path or an object, as the user gave it. Importing this loads no pandas."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from wilds_icon.config.reading import ReadOptions
from wilds_icon.data.readers.folders import is_path, names_an_image
from wilds_icon.data.samples import Listing
from wilds_icon.errors import UserError

if TYPE_CHECKING:
    import pandas as pd

    from wilds_icon.data.readers.memory import Unpacked
    from wilds_icon.data.readers.table_listing import Table, TableContents


@dataclass(frozen=True)
class UserData:
    """Data that a modality may claim, and then list.

    `given` is a path, an object in memory, or a pair (X, y). `role` is what messages call an
    object. `series` says whether samples of two axes are series or images, if that is known.
    With `peek`, the first sample is enough. A folder is read without the folders in `without`, and
    `known_classes` help to find the level of its class folders.
    """

    given: Any
    options: ReadOptions
    role: str = "the new data"
    series: bool | None = None
    peek: bool = False
    without: Sequence[Path] = ()
    known_classes: Collection[str] = ()

    @property
    def path(self) -> Path | None:
        return Path(self.given) if is_path(self.given) else None

    @property
    def name(self) -> str:
        return str(self.given) if is_path(self.given) else self.role

    @cached_property
    def pair(self) -> tuple[Any, Any]:
        """The X and the y of data in memory. y is None unless the user gave a pair."""
        from wilds_icon.data.readers.memory import split_pair

        return split_pair(self.given)

    @cached_property
    def unpacked(self) -> "Unpacked":
        """Data in memory as a DataFrame or a list, with any labels that it holds."""
        from wilds_icon.data.readers.memory import unpack

        return unpack(self.pair[0], self.options, self.name, self.series, peek=self.peek)

    @property
    def is_table(self) -> bool:
        """Whether this is for the reader of tables. A path need not exist."""
        if (path := self.path) is None:
            return not isinstance(self.unpacked.inputs, list)
        is_bare = not path.suffix and not path.is_file()
        return not (path.is_dir() or is_bare or names_an_image(path))

    @cached_property
    def first_rows(self) -> "pd.DataFrame | None":
        """The start of a table, or None if it is a file of arrays or is not there."""
        if self.path is not None and not self.path.is_file():
            return None
        from wilds_icon.data.readers.table_listing import first_rows

        return first_rows(self.path or self.unpacked.inputs, self.options)

    def list_rows(self, contents: "Callable[[Table], TableContents]", *, labelled: bool) -> Listing:
        """List a table's rows, or the items of a list. `contents` picks a table's samples."""
        from wilds_icon.data.readers.table_listing import list_table

        if self.path is not None:
            return list_table(self.path, contents, self.options, labelled=labelled)
        inputs, own_labels, own_ids, groups = self.unpacked
        labels = own_labels if self.pair[1] is None else self.pair[1]
        if self.is_table:
            in_columns = labelled and labels is None
            found = list_table(inputs, contents, self.options, labelled=in_columns, name=self.name)
            return self.with_labels(found, labels, labelled=False)
        ids: list[str | int] = [str(x) if names_an_image(x) else i for i, x in enumerate(inputs)]
        found = Listing(list(own_ids or ids), inputs, [()] * len(ids), groups)
        return self.with_labels(found, labels, labelled=labelled)

    def with_labels(self, listing: Listing, labels: Any, *, labelled: bool) -> Listing:
        """Give samples in memory these labels, if any. If `labelled`, they must end with some."""
        from wilds_icon.data.readers.memory import labels_as_text

        if labels is None:
            if labelled and not any(listing.names):
                raise UserError(f"There are no labels in {self.name}. Give it as a pair, (X, y).")
            return listing
        names = labels_as_text(labels, self.options)
        if len(names) != len(listing.ids):
            raise UserError(
                f"There are {len(listing.ids)} samples in {self.name}, and {len(names)} labels."
            )
        return listing._replace(names=names)
