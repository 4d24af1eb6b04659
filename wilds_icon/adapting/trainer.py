"""`Trainer`: trains one of a run's models, and makes a `Candidate` of it."""

from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from wilds_icon.adapting.epochs import EpochHistory, SavedEpochHistory, Scorer
from wilds_icon.adapting.result import (
    BackboneFeatures,
    Candidate,
    pictured_rows,
    with_gate,
    with_stack,
)
from wilds_icon.adapting.starting_model import StartingModel
from wilds_icon.adapting.training_data import build_learner
from wilds_icon.config.adapt import AdaptConfig
from wilds_icon.data.batches import SOURCE, TARGET, Split, TrainingData
from wilds_icon.data.inputs import FrozenInputs
from wilds_icon.errors import DivergedError
from wilds_icon.judging.places import PartialAlignment, outline
from wilds_icon.method.alignment import Aligner, Alignment, sampled_rows
from wilds_icon.models.lora import merge_adapters
from wilds_icon.models.model import rescaled
from wilds_icon.models.stack import Stack
from wilds_icon.runs.adapt_folder import AdaptFolder
from wilds_icon.tasks.regression import Regression
from wilds_icon.training.fit import fit
from wilds_icon.training.learner import Learner
from wilds_icon.training.passes import apply_to_all


class SampledFeatures(NamedTuple):
    """The backbone's features (views, rows, width) of a few thousand samples of each data set."""

    source: Tensor
    labels: Tensor
    target: Tensor
    rows: np.ndarray


def sample_features(
    learner: Learner, data: TrainingData, source_rows: np.ndarray
) -> SampledFeatures:
    """Sample the backbone's features as they are now. Those of `data` serve if it is frozen."""
    rows = [
        source_rows[sampled_rows(data.classes[source_rows].numpy())],
        sampled_rows(np.zeros(len(data.domain(TARGET)))),
    ]
    if data.given is not None:
        rows[TARGET] = np.union1d(rows[TARGET], data.given.rows[sampled_rows(0 * data.given.rows)])
    source, target = (
        inputs.features[:2, rows[domain]]
        if isinstance(inputs := data.domain(domain).inputs, FrozenInputs)
        else learner.features_of(domain, rows[domain])[None]
        for domain in (SOURCE, TARGET)
    )
    return SampledFeatures(source, data.classes[rows[SOURCE]], target, rows[TARGET])


class Trainer:
    """`moves` marks the features that are aligned, where not all are."""

    def __init__(
        self,
        config: AdaptConfig,
        start: StartingModel,
        data: TrainingData,
        moves: Tensor | None = None,
        folder: AdaptFolder | None = None,
        score_hidden: Scorer = lambda _: {},
    ) -> None:
        self.config, self.model, self.data = config, start.model, data
        task, model = data.task, start.model
        if isinstance(task, Regression) and start.has_trained_head:
            offset = (model.description.get("origin", 0) - task.mean) / task.spread
            model.classifier = rescaled(model[2], 1 / task.spread, offset)
        log_folder = folder.path if folder else None
        self.learner, self.placement = build_learner(config, start, data, log_folder, moves)
        self.store = (
            SavedEpochHistory(folder, self.learner, score_hidden)
            if folder
            else EpochHistory(config, self.learner, score_hidden)
        )

    def weigh_given_labels(self, weight: float) -> None:
        data = self.learner.data
        if data.given is not None:
            self.learner.data = replace(data, given=data.given._replace(weight=weight))

    def train(self) -> None:
        store = self.store
        if self.data.is_drawn and self.data.given is None:
            return  # the network has learnt from the real rows, and drawn ones teach it no more
        try:
            fit(self.learner, store.optimization, store, self.config.checkpoint_minutes)
        except DivergedError as error:
            raise DivergedError(f"{error} Try a lower --lr.") from error
        store.load_best()

    @cached_property
    def sample(self) -> tuple[SampledFeatures, PartialAlignment | None]:
        """The trained backbone's features of some rows, and how the new ones are aligned."""
        found = sample_features(self.learner, self.data, self.data.training_rows)
        if self.placement is not None:
            sampled_views = (x[: len(found.target)] for x in self.placement.alignment)
            return found, PartialAlignment(
                Alignment(*sampled_views), self.placement.moved[found.rows]
            )
        if not isinstance(aligner := self.learner.network.aligner, Aligner):
            return found, None
        placement = PartialAlignment.of(
            found.source, found.labels, found.target, self.learner.settings.moves
        )
        if placement.moved.all():
            placement = placement._replace(
                alignment=Alignment(*(x.cpu() for x in aligner.alignment))
            )
        return found, placement

    @torch.no_grad()
    def finish(self, stack: Stack | None, adapting: float) -> Candidate:
        """Put the model in its final form, and find its outputs.

        In the new place, the share `adapting` of the stack's vote goes to the network.
        """
        config, data, store, model = self.config, self.data, self.store, self.model
        merge_adapters(self.learner.network.backbone)
        samples = self._samples()
        knows_two_places = config.align or config.calibrate
        found, placement = self.sample if knows_two_places else (None, None)
        self.learner.network.aligner = nn.Identity()
        model.cpu().eval()
        if isinstance(task := data.task, Regression):
            model.classifier = rescaled(model[2], task.spread, 0 if task.double else task.mean)
            about = {key: x for key, x in model.description.items() if key != "origin"}
            model.description = about | ({"origin": task.mean} if task.double else {})
        is_adapted = bool(store.history) or (data.is_drawn and config.algorithm != "ERM")
        if not is_adapted:  # the user's own model, as it came
            return Candidate.of(model, None, [], samples)

        if placement is not None:
            model.fold(placement.alignment)
        share = model.description["network_share"]["source"] if data.is_drawn and stack else None
        model, new = with_stack(model, stack, samples, adapting, data.given, share), samples.target
        if found is not None:
            new = found.target[0] if placement is None else found.target[0, placement.moved]
            how = {"calibrates": config.calibrate, "is_partial": len(new) < len(found.rows)}
            model = with_gate(model, found.source[0], new, **how)
        places = {"source": samples.pictured} | (
            {} if config.algorithm == "ERM" else {"target": new}
        )
        outlines = {name: it for name, rows in places.items() if (it := outline(rows))}
        model = model.changed(model.description | {"outlines": outlines})
        return Candidate.of(
            model, store.chosen_epoch if store.history else None, store.predictions, samples
        )

    def _samples(self) -> BackboneFeatures:
        network, data = self.learner.network, self.data

        def features_of(split: Split, rows: np.ndarray | None = None) -> Tensor:
            return apply_to_all(network, network.features, split.in_order(rows))

        pictured = features_of(data.source, pictured_rows(len(data.source)))
        target = features_of(data.target) if data.target else pictured[:0]
        held_out = features_of(data.source, data.held_out) if len(data.held_out) else target[:0]
        return BackboneFeatures(
            target, held_out, data.source.labels[data.held_out].numpy(), pictured
        )
