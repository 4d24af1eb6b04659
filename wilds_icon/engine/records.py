"""The built-in loop's logs, metrics and predictions, in WILDS' formats."""

import json
import logging
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from typing import Any, NamedTuple

from wilds_icon.training.files import append_row
from wilds_icon.training.folder import RunFolder
from wilds_icon.training.predictions import write_predictions

logger = logging.getLogger(__name__)


class Result(NamedTuple):
    """One split's predictions, and WILDS' metrics of them, as numbers and in words."""

    predictions: Any
    metrics: dict[str, float]
    text: str


class Records:
    def __init__(self, folder: RunFolder) -> None:
        self.folder, self.config = folder, folder.config

    @contextmanager
    def logging(self) -> Iterator[None]:
        """Copy the package's log, with the details that the console leaves out, to log.txt."""
        package = logging.getLogger("wilds_icon")
        with closing(logging.FileHandler(self.folder.log, encoding="utf-8")) as handler:
            package.addHandler(handler)
            try:
                logger.debug("%s\n", json.dumps(self.config.to_flags(), indent=2))
                yield
            finally:
                package.removeHandler(handler)

    def names(self, epoch: int, is_best: bool) -> list[int | str]:
        """The names under which this epoch's files are kept."""
        config = self.config
        wanted: dict[int | str, bool] = {
            epoch: config.save_step is not None and (epoch + 1) % config.save_step == 0,
            "best": config.save_best and is_best,
            "last": config.save_last,
        }
        return [name for name, is_wanted in wanted.items() if is_wanted]

    def write_metrics(
        self, epoch: int, results: Mapping[str, Result], terms: Mapping[str, float], is_best: bool
    ) -> None:
        metric = self.config.val_metric
        scores = "  ".join(f"{split} {it.metrics[metric]:.3f}" for split, it in results.items())
        loss = f"loss {terms['objective']:.3f}  " if terms else ""
        logger.info("Epoch %2d  %s%s: %s%s", epoch, loss, metric, scores, "  (best)" * is_best)
        for split, result in results.items():
            logger.debug("%s:\n%s", split, result.text)
            append_row(self.folder.metrics(split), {"epoch": epoch, **result.metrics})

    def write_predictions(self, name: int | str, results: Mapping[str, Result]) -> None:
        for split, result in results.items():
            # Training draws its batches in a random order, so WILDS keeps no predictions of it.
            if self.config.save_pred and split != "train":
                write_predictions(self.folder.predictions(split, name), result.predictions)
