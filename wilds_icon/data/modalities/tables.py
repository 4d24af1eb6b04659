"""Tables of numbers and categories. A sample's content is its row of float32."""

import hashlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from wilds_icon.data.modalities.base import Description, Modality
from wilds_icon.errors import UserError
from wilds_icon.settings.adapt import AdaptConfig
from wilds_icon.settings.reading import Reading

if TYPE_CHECKING:
    from torch import Tensor, nn

    from wilds_icon.data.inputs import RawInputs

SHOWN = 16


class Tables(Modality):
    """No path tells this kind from a table of texts. `modality_for` reads the header for that."""

    name, form, default_model = "table", "a table of numbers or categories", "mlp"
    single_view, loads_slowly, pass_size = True, False, 1024

    def survey(
        self, source: Any, target: Any, reading: Reading, where: str, stored: Description
    ) -> Description:
        from wilds_icon.data.columns import encode_columns, survey_columns
        from wilds_icon.models.tables import with_statistics

        if "columns" in stored:
            return {"columns": stored["columns"]}
        columns = survey_columns(source, reading, where)
        return {
            "columns": with_statistics(columns, encode_columns(source, columns, reading, where))
        }

    def convert(
        self, contents: Any, description: Description, reading: Reading, domain: str, where: str
    ) -> Sequence[Any]:
        from wilds_icon.data.columns import encode_columns
        from wilds_icon.models.tables import require_room

        require_room(description["columns"], len(contents), where)
        return list(encode_columns(contents, description["columns"], reading, where))

    def fingerprint(self, content: Any) -> tuple[int, bytes]:
        return 0, hashlib.sha256(content.tobytes()).digest()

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

        return RawInputs(contents, np.asarray, _stacked)

    def preview(self, content: Any) -> dict[str, str]:
        cells = ", ".join(f"{number:.4g}" for number in content[:SHOWN])
        return {"text": cells + ", ..." * (len(content) > SHOWN)}

    def onnx_signature(
        self, model: "nn.Module", description: Description
    ) -> tuple["nn.Module", dict[str, "Tensor"], dict[int, str]]:
        import torch

        return model, {"rows": torch.zeros(2, len(description["columns"]))}, {0: "batch"}


def _stacked(rows: Sequence[Any], view: str) -> "Tensor":
    import numpy as np
    import torch

    return torch.from_numpy(np.stack(rows))
