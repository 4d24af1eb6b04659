"""Prediction files in WILDS' formats: a table with no header, or a list of each image's boxes."""

import io
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from wilds_icon.runtime.files import replacing


def write_predictions(path: Path, predictions: Any) -> None:
    with replacing(path) as aside:
        if path.suffix == ".pth":
            content = io.BytesIO()  # torch would hide why a write failed
            torch.save(predictions, content)
            aside.write_bytes(content.getbuffer())
        else:
            pd.DataFrame(predictions.numpy()).to_csv(aside, index=False, header=False)


def read_predictions(path: Path) -> Any:
    """A tensor (rows, columns), or a list with each image's boxes."""
    if path.suffix == ".pth":
        return torch.load(path, map_location="cpu", weights_only=True)
    return torch.tensor(pd.read_csv(path, header=None).to_numpy())
