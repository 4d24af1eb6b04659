"""ICON as a WILDS algorithm. This module imports from the checkout, which must be active."""

from argparse import Namespace
from typing import Any

from algorithms.single_model_algorithm import SingleModelAlgorithm
from configs.supported import algo_log_metrics
from losses import initialize_loss
from torch import Tensor

from wilds_icon.data.batches import Batch
from wilds_icon.errors import UserError, as_user_error
from wilds_icon.runtime.devices import to_device
from wilds_icon.training.learner import Learner


class ICON(SingleModelAlgorithm):
    """WILDS steps the optimiser, the schedule and its logs. The `Learner` gives the loss."""

    def __init__(
        self, config: Namespace, learner: Learner, grouper: Any, optimizer: Any = None
    ) -> None:
        if optimizer is not None:  # WILDS builds one only for an algorithm that has none
            self.optimizer = optimizer
        with as_user_error("Cannot build the optimiser or its schedule from these flags"):
            super().__init__(
                config=config,
                model=learner.network,
                grouper=grouper,
                loss=initialize_loss(config.loss_function, config),
                metric=algo_log_metrics[config.algo_log_metric],
                n_train_steps=learner.schedule_steps,
            )
        if optimizer is not None and self.optimizer is not optimizer:
            raise UserError(
                "This checkout builds its own optimiser, so it cannot honour --layer_decay or "
                "--backbone_lr_share. Set both to 1, or use --loop builtin."
            )
        self.learner = learner

    def train(self, mode: bool = True) -> None:
        super().train(mode)
        self.logged_fields = ["objective", *(self.learner.icon.terms if mode else ())]

    def process_batch(self, batch: Any, unlabeled_batch: Batch | None = None) -> dict[str, Any]:
        """Training takes the learner's batches, and evaluation WILDS' own (x, y, metadata)."""
        if self.is_training:
            loss = self.learner.step(batch, unlabeled_batch)
            labels, metadata = batch.labels, batch.metadata
            results = {name: term.detach() for name, term in loss.terms.items()}
            results |= {"y_pred": loss.source_outputs, "icon_total": loss.total}
        else:
            inputs, labels, metadata = batch
            results = {"y_pred": self.model(inputs.to(self.device))}
        groups = self.grouper.metadata_to_group(metadata).to(self.device)
        labels = to_device(labels, self.device)
        return results | {"y_true": labels, "g": groups, "metadata": metadata}

    def objective(self, results: dict[str, Any]) -> Tensor:
        if self.is_training:
            return results["icon_total"]
        return self.loss.compute(results["y_pred"], results["y_true"], return_dict=False)
