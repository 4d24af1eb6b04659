"""Tables of numbers and categories. A sample's content is its row of floats."""

import hashlib
import warnings
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from wilds_icon.data.files.samples import class_key, listed
from wilds_icon.data.modalities.base import Description, Modality
from wilds_icon.errors import DataWarning, UserError
from wilds_icon.settings.adapt import TABLE_MODEL, AdaptConfig
from wilds_icon.settings.reading import Reading

if TYPE_CHECKING:
    from torch import Tensor, nn

    from wilds_icon.data.inputs import RawInputs

SHOWN = 16


class Tables(Modality):
    """No path tells this kind from a table of texts. `modality_for` reads the header for that."""

    name, form, default_model = "table", "a table of numbers or categories", TABLE_MODEL
    single_view, loads_slowly, pass_size = True, False, 1024

    def survey(
        self, source: Any, target: Any, reading: Reading, where: str, stored: Description
    ) -> Description:
        from wilds_icon.data.columns import encode_columns, shows_commas, survey_columns
        from wilds_icon.data.lost_columns import with_missing_shares
        from wilds_icon.models.tables import with_statistics

        if "columns" in stored:
            columns, left_out = stored["columns"], stored.get("left_out", [])
        else:
            left_out = _row_numbers(source, target, reading, where)
            source = source.drop(columns=left_out) if left_out else source
            columns = survey_columns(source, reading, where)
            rows = encode_columns(source, columns, reading, where)
            columns = with_missing_shares(with_statistics(columns, rows), rows)
        has_commas = shows_commas(source, columns) and shows_commas(target, columns)
        return {
            "columns": columns,
            "left_out": left_out,
            "decimal": "comma" if has_commas else None,
        }

    def convert(
        self, contents: Any, description: Description, reading: Reading, domain: str, where: str
    ) -> Sequence[Any]:
        from wilds_icon.data.columns import encode_columns
        from wilds_icon.models.tables import require_room, row_type

        require_room(description["columns"], len(contents), where)
        columns, left_out = description["columns"], description.get("left_out", ())
        rows = encode_columns(contents, columns, reading, where, left_out, warn=True)
        return list(rows.astype(row_type(description)))

    def fingerprint(self, content: Any) -> tuple[int, bytes]:
        """A stored run knows its data by these hashes, which are of float32."""
        return 0, hashlib.sha256(content.astype("float32").tobytes()).digest()

    def load_backbone(self, config: AdaptConfig) -> tuple["nn.Module", Description]:
        raise UserError(
            f"{config.source} is read as numbers and categories, which --model {config.model} does "
            f"not take. Leave out --model, or name a column of texts with --text_column."
        )

    def new_backbone(
        self, config: AdaptConfig, found: Description
    ) -> tuple["nn.Module", Description]:
        if config.model != self.default_model:
            return self.load_backbone(config)
        return self.rebuild_backbone(found), {}

    def rebuild_backbone(self, description: Description) -> "nn.Module":
        from wilds_icon.models.tables import ColumnScaler

        if "library" in description:
            return super().rebuild_backbone(description)
        return ColumnScaler(description["columns"])

    def inputs(
        self, contents: Sequence[Any], description: Description, *, random_crop: bool = False
    ) -> "RawInputs":
        import numpy as np

        from wilds_icon.data.inputs import RawInputs
        from wilds_icon.models.tables import row_type

        return RawInputs(contents, partial(np.asarray, dtype=row_type(description)), _stacked)

    def preview(self, content: Any) -> dict[str, str]:
        cells = ", ".join(f"{number:.4g}" for number in content[:SHOWN])
        return {"text": cells + ", ..." * (len(content) > SHOWN)}

    def onnx_signature(
        self, model: "nn.Module", description: Description
    ) -> tuple["nn.Module", dict[str, "Tensor"], dict[int, str]]:
        import torch

        from wilds_icon.models.tables import row_type

        dtype = getattr(torch, row_type(description))
        rows = torch.zeros(2, len(description["columns"]), dtype=dtype)
        return model, {"rows": rows}, {0: "batch"}


def _row_numbers(source: Any, target: Any, reading: Reading, where: str) -> list[str]:
    """Name the columns that only number the rows, unless the user chose the features.

    A user's own module gets the rows as they are.
    """
    from wilds_icon.data.row_numbers import row_counters

    has_module = isinstance(reading, AdaptConfig) and reading.module is not None
    if has_module or reading.feature_columns or not reading.find_ids:
        return []
    chosen = set(map(class_key, reading.categorical_columns))
    found = [name for name in row_counters(source, target) if class_key(name) not in chosen]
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
