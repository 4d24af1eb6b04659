"""What a report shows of a run's data. It is kept in the run, so that the data may go."""

import base64
import io
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from wilds_icon.inputs.images import open_image
from wilds_icon.inputs.shift import Answers, Shift

POINTS, DIRECTIONS, DOUBTFUL = 1000, 32, 24
THUMBNAIL, EXCERPT = 112, 300


def some_rows(count: int) -> np.ndarray:
    """The rows of a domain that the picture shows."""
    return np.sort(np.random.default_rng(0).permutation(count)[:POINTS])


def gather(
    shift: Shift,
    answers: Answers,
    source_features: Tensor,
    target_features: Tensor,
    probabilities: Tensor,
) -> dict[str, Any]:
    """`source_features` are those of `some_rows`, and the other two cover all of T."""
    confidence, predictions = (it.numpy() for it in probabilities.max(1))
    source_rows, target_rows = some_rows(len(shift.labels)), some_rows(len(predictions))
    features = np.concatenate([source_features, target_features[target_rows]])
    centred = features - features.mean(0)
    points = centred @ np.linalg.svd(centred, full_matrices=False)[2][:DIRECTIONS].T
    ids = dict(zip(answers.rows.tolist(), answers.ids, strict=True))
    doubtful = [
        {
            "id": ids[row],
            "prediction": shift.classes[predictions[row]],
            "confidence": float(confidence[row]),
            **_glimpse(shift.target.contents[row]),
        }
        for row in confidence.argsort(kind="stable")[:DOUBTFUL]
    ]
    n_classes = len(shift.classes)
    return {
        "source_counts": np.bincount(shift.labels, minlength=n_classes).tolist(),
        "target_counts": np.bincount(predictions, minlength=n_classes).tolist(),
        "points": points.astype(float).round(3).tolist(),
        "point_classes": [*shift.labels[source_rows].tolist(), *predictions[target_rows].tolist()],
        "source_points": len(source_rows),
        "doubtful": doubtful,
    }


def _glimpse(content: Path | str) -> dict[str, str]:
    if isinstance(content, str):
        return {"text": content[:EXCERPT] + "..." * (len(content) > EXCERPT)}
    image, file = open_image(content), io.BytesIO()
    image.thumbnail((THUMBNAIL, THUMBNAIL))
    image.save(file, "JPEG")
    return {"jpeg": base64.b64encode(file.getvalue()).decode()}
