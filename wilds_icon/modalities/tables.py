"""Tables of numbers and categories. A sample's content is its row of floats."""

import hashlib
import logging
import warnings
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from wilds_icon.config.adapt import TABLE_MODEL, ModelOptions
from wilds_icon.config.reading import ReadOptions
from wilds_icon.data.modality import Description, Modality
from wilds_icon.data.readers.user_data import UserData
from wilds_icon.data.samples import Listing, class_key
from wilds_icon.errors import DataWarning, UserError, listed

if TYPE_CHECKING:
    import numpy as np
    from torch import Tensor, nn

    from wilds_icon.data.inputs import RawInputs
    from wilds_icon.data.labels import LabelEncoder

logger = logging.getLogger(__name__)


class Tables(Modality):
    name, form, default_model = "table", "a table of numbers or categories", TABLE_MODEL
    single_view, loads_slowly, pass_size = True, False, 1024
    reads_any_table, takes_series, has_cheap_features, shows_examples = True, True, True, False
    own_flags = ("feature_columns", "categorical_columns", "align_columns", "align_gap")

    def claims(self, data: UserData) -> bool:
        return True

    def list_samples(self, data: UserData, *, labelled: bool) -> Listing:
        from wilds_icon.data.readers.table_listing import feature_contents

        return data.list_rows(feature_contents, labelled=labelled)

    def without_leaks(self, contents: Any, labels: "np.ndarray", encoder: "LabelEncoder") -> Any:
        """Leave out a column that repeats the labels, or the new data's would reach the model."""
        from wilds_icon.data.column_leaks import label_copies

        copies = label_copies(contents, labels, encoder)
        if not copies or len(copies) == contents.shape[1]:
            return contents
        logger.info("Note: the column %s repeats the labels, so it is no feature.", listed(copies))
        return contents.drop(columns=copies)

    def survey(
        self, source: Any, target: Any, reading: ReadOptions, where: str, stored: Description
    ) -> Description:
        from wilds_icon.data.column_shift import with_missing_shares
        from wilds_icon.data.columns import encode_columns, has_decimal_commas, survey_columns
        from wilds_icon.models.tables import with_statistics

        if "columns" in stored:
            columns, left_out = stored["columns"], stored.get("left_out", [])
        else:
            left_out = _row_numbers(source, target, reading, where)
            source = source.drop(columns=left_out) if left_out else source
            columns = survey_columns(source, reading, where)
            rows = encode_columns(source, columns, reading, where)
            columns = with_missing_shares(with_statistics(columns, rows), rows)
        has_commas = has_decimal_commas(source, columns) and has_decimal_commas(target, columns)
        return {
            "columns": columns,
            "left_out": left_out,
            "decimal": "comma" if has_commas else None,
        }

    def convert(
        self, contents: Any, description: Description, reading: ReadOptions, domain: str, where: str
    ) -> Sequence[Any]:
        from wilds_icon.data.columns import encode_columns
        from wilds_icon.models.tables import require_room, row_type

        require_room(description["columns"], len(contents), where)
        columns, left_out = description["columns"], description.get("left_out", ())
        rows = encode_columns(contents, columns, reading, where, left_out, warn=True)
        rows = rows.astype(row_type(description))  # and the wider array is freed
        return list(rows)

    def fingerprint(self, content: Any) -> tuple[int, bytes]:
        """A stored run knows its data by these hashes, which are of float32."""
        return 0, hashlib.sha256(content.astype("float32").tobytes()).digest()

    def load_backbone(self, config: ModelOptions) -> tuple["nn.Module", Description]:
        raise UserError(
            f"Your data is read as numbers and categories, which --model {config.model} "
            f"does not take. Leave out --model, or name a column of texts with --text_column."
        )

    def new_backbone(
        self, config: ModelOptions, found: Description
    ) -> tuple["nn.Module", Description]:
        from wilds_icon.models.tables import ColumnScaler

        if config.model != self.default_model:
            return self.load_backbone(config)
        return ColumnScaler(found["columns"]), {}

    def rebuild_backbone(self, description: Description) -> "nn.Module | None":
        from wilds_icon.models.tables import ColumnScaler

        return None if "library" in description else ColumnScaler(description["columns"])

    def inputs(
        self, contents: Sequence[Any], description: Description, *, random_crop: bool = False
    ) -> "RawInputs":
        import numpy as np

        from wilds_icon.data.inputs import RawInputs
        from wilds_icon.models.tables import row_type

        return RawInputs(contents, partial(np.asarray, dtype=row_type(description)), _stacked)

    def show(self, content: Any, description: Description) -> dict[str, str]:
        from wilds_icon.data.column_shift import named_cells

        return {"text": named_cells(content, description["columns"])}

    def compare(
        self, labelled: Sequence[Any], new: Sequence[Any], description: Description
    ) -> dict[str, Any]:
        from wilds_icon.data.column_shift import column_gaps

        return {"columns": column_gaps(labelled, new, description["columns"])}

    def onnx_signature(
        self, model: "nn.Module", description: Description
    ) -> tuple["nn.Module", dict[str, "Tensor"], dict[int, str]]:
        import torch

        from wilds_icon.models.tables import row_type

        dtype = getattr(torch, row_type(description))
        rows = torch.zeros(2, len(description["columns"]), dtype=dtype)
        return model, {"rows": rows}, {0: "batch"}


def _row_numbers(source: Any, target: Any, reading: ReadOptions, where: str) -> list[str]:
    """Name the columns that only number the rows, unless the user chose the features.

    A user's own module gets the rows as they are.
    """
    from wilds_icon.data.column_leaks import row_number_columns

    if reading.keeps_columns or reading.feature_columns or not reading.find_ids:
        return []
    chosen = set(map(class_key, reading.categorical_columns))
    found = [name for name in row_number_columns(source, target) if class_key(name) not in chosen]
    if found:
        warnings.warn(
            f"These columns of {where} only number its rows, and are left out: {listed(found)}. To "
            f"learn from one, name all the features with --feature_columns.",
            DataWarning,
            stacklevel=2,
        )
    return found


def _stacked(rows: Sequence[Any], view: str) -> "Tensor":
    import numpy as np
    import torch

    return torch.from_numpy(np.stack(rows))
