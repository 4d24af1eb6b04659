"""How both loops of `train` compare epochs on `val`."""

import logging
import math
from typing import SupportsFloat

from wilds_icon.settings.train import TrainConfig

logger = logging.getLogger(__name__)


def comparable(score: SupportsFloat, config: TrainConfig) -> float:
    """A score on `val`, or the worst possible one if it is not finite.

    Nothing compares as better than a NaN, so a first epoch that had one would stay the best.
    """
    worst = math.inf if config.val_metric_decreasing else -math.inf
    return float(score) if math.isfinite(score) else worst


def epoch_score(score: SupportsFloat, config: TrainConfig, epoch: int) -> float:
    """Return an epoch's score as `comparable` does, and warn if it is not finite."""
    if not math.isfinite(score):
        logger.warning(
            "Warning: %s on `val` is %s in epoch %d. Any epoch with a finite one counts as better.",
            config.val_metric, float(score), epoch,
        )  # fmt: skip
    return comparable(score, config)
