"""The backbone for tables, which only scales their columns. The bottleneck does the learning."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from wilds_icon.data.labels import needs_float64
from wilds_icon.errors import UserError

Column = dict[str, Any]
MAX_FEATURES = 200_000_000  # of a whole table, once each category is a column of its own


def with_statistics(columns: Sequence[Column], rows: np.ndarray) -> list[Column]:
    """Give each column of numbers its usual `size`, and the `centre` and `spread` after that.

    One that float32 would blur, such as seconds since 1970, is first measured from an `origin`.
    """
    described = []
    for column, values in zip(columns, rows.T, strict=True):
        if "categories" not in column:
            known = np.sort(values[~np.isnan(values)]).astype(np.float64)
            if needs_float64(known):
                column = column | {"origin": float(known.mean())}
            known = (known - column.get("origin", 0)).astype(np.float32).astype(np.float64)
            size = float(np.median(np.abs(known[known != 0]))) if known.any() else 1.0
            drawn_in = np.arcsinh(known / size) if len(known) else np.zeros(1)
            spread = float(drawn_in.std()) if np.ptp(drawn_in) else 0.0
            column = column | {"size": size, "centre": float(drawn_in.mean()), "spread": spread}
        described.append(column)
    return described


def row_type(description: Mapping[str, Any]) -> str:
    """Name the type of the rows that a model takes. A user's own module has no `ColumnScaler`."""
    columns = () if "library" in description else description.get("columns", ())
    return "float64" if any("origin" in column for column in columns) else "float32"


def require_room(columns: Sequence[Column], n_rows: int, where: str) -> None:
    """Refuse a table whose categories would make it too large to hold."""
    width = sum(len(column.get("categories", [0])) for column in columns)
    if n_rows * width > MAX_FEATURES:
        raise UserError(
            f"With a column for each category, {where} has {n_rows * width:,} cells, and the limit "
            f"is {MAX_FEATURES:,}. Use fewer rows, or choose columns with --feature_columns."
        )


def columns_of_features(columns: Sequence[Column]) -> list[int]:
    """Return the place of the column that each of `ColumnScaler`'s features comes from."""
    numeric = [i for i, column in enumerate(columns) if "categories" not in column]
    return numeric + [i for i, column in enumerate(columns) for _ in column.get("categories", ())]


class ColumnScaler(nn.Module):
    """Turns rows of numbers and of categories' places into features. NaN is a missing value.

    A number goes through asinh, which is like a logarithm above its column's usual size, since a
    drift often multiplies. It is then standardised, and far outliers are drawn in. A category
    becomes a 1 among 0s.
    A missing value gives 0, and so does a column that never varied in the labelled data.
    """

    numeric: Tensor
    sizes: Tensor
    centre: Tensor
    factor: Tensor
    coded: Tensor
    codes: Tensor
    origins: Tensor | None

    def __init__(self, columns: Sequence[Column]) -> None:
        super().__init__()
        numeric = {i: x for i, x in enumerate(columns) if "categories" not in x}
        codes = [(i, n) for i, x in enumerate(columns) for n in range(len(x.get("categories", ())))]
        sizes, centre, spread = (
            torch.tensor([x[key] for x in numeric.values()], dtype=torch.float32)
            for key in ("size", "centre", "spread")
        )
        tables = {
            "numeric": torch.tensor([*numeric], dtype=torch.long),
            "sizes": sizes,
            "centre": centre,
            "factor": (1 / spread).nan_to_num(posinf=0),
            "coded": torch.tensor([i for i, _ in codes], dtype=torch.long),
            "codes": torch.tensor([n for _, n in codes], dtype=torch.float32),
        }
        for name, table in tables.items():
            self.register_buffer(name, table)
        origins = torch.tensor([x.get("origin", 0) for x in columns], dtype=torch.float64)
        self.register_buffer("origins", origins if origins.any() else None)

    def forward(self, rows: Tensor) -> Tensor:
        if (origins := getattr(self, "origins", None)) is not None:  # an older pickle has none
            rows = (rows - origins).float()
        scaled = ((rows[:, self.numeric] / self.sizes).asinh() - self.centre) * self.factor
        chosen = (rows[:, self.coded] == self.codes).to(rows.dtype)
        return torch.cat([3 * (scaled.nan_to_num(0, 1e6, -1e6) / 3).asinh(), chosen], dim=1)
