"""`train` without a WILDS checkout: our models and views, trained by `fit`."""

from collections.abc import Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any

from wilds_icon.runtime import processes
from wilds_icon.training.fit import fit
from wilds_icon.training.learner import Learner
from wilds_icon.wilds.data.datasets import Datasets
from wilds_icon.wilds.data.views import build_views
from wilds_icon.wilds.models.backbones import build_backbone
from wilds_icon.wilds.models.hub_backbones import build_hub_backbone
from wilds_icon.wilds.settings.resolve import resolve
from wilds_icon.wilds.settings.train import TrainConfig
from wilds_icon.wilds.train.assembly import build_train_learner, check_learner
from wilds_icon.wilds.train.optimizers import wilds_optimization
from wilds_icon.wilds.train.store import TrainStore


class BuiltinLoop:
    def configure(self, flags: Mapping[str, Any]) -> TrainConfig:
        return resolve(flags)

    def learner(self, config: TrainConfig, datasets: Datasets) -> Learner:
        views = build_views(config, datasets.labeled)
        build_model = partial(build_backbone, config.model, config.model_kwargs)
        if config.has_hub_model:
            build_model = partial(build_hub_backbone, config)
        subsets, device = datasets.subsets(config), processes.connect()
        return build_train_learner(config, subsets, views, build_model, device)

    def store(self, config: TrainConfig, datasets: Datasets) -> TrainStore:
        """Build the run's learner and optimiser, and the store that holds them."""
        learner = self.learner(config, datasets)
        optimization = wilds_optimization(config, learner.network, learner.schedule_steps)
        return TrainStore(config, learner, optimization, datasets.labeled.eval)

    def check(self, config: TrainConfig, datasets: Datasets) -> None:
        check_learner(config, self.store(config, datasets).learner)

    def run(self, config: TrainConfig, datasets: Datasets) -> None:
        store = self.store(config, datasets)
        with store.logging() if processes.rank() == 0 else nullcontext():
            if config.eval_only:
                store.evaluate_checkpoint()
            else:
                fit(store.learner, store.optimization, store, config.checkpoint_minutes)
