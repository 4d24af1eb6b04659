"""Pre-trains a backbone on the labelled and the unlabelled images, with SwAV.

SwAV (Caron et al., 2020) trains the crops of one image to fall in the same clusters. It reads no
labels.
"""

import logging
import math
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from lightly.loss import SwaVLoss
from lightly.models.modules import SwaVProjectionHead, SwaVPrototypes
from lightly.transforms.multi_crop_transform import MultiCropTranform
from lightly.transforms.swav_transform import SwaVViewTransform
from lightly.utils.lars import LARS
from torch import Tensor, nn
from torch.nn import functional
from torch.optim.lr_scheduler import CosineAnnealingLR
from torch.utils.data import DataLoader, Dataset, DistributedSampler
from torchvision.transforms import Compose
from tqdm import tqdm

from wilds_icon.errors import DivergedError, UserError, as_user_error
from wilds_icon.runs.checkpoints import read_checkpoint, save_checkpoint
from wilds_icon.runs.folder import as_json, differences, require_folder
from wilds_icon.runs.lock import locked
from wilds_icon.runtime import processes
from wilds_icon.runtime.devices import to_device, uses_bfloat16
from wilds_icon.runtime.files import write_rows
from wilds_icon.runtime.seeds import seed_stage
from wilds_icon.wilds.data.datasets import Datasets, Subsets
from wilds_icon.wilds.data.views import poverty_strong_steps
from wilds_icon.wilds.models.backbones import build_backbone
from wilds_icon.wilds.settings.swav import SwavConfig
from wilds_icon.wilds.train.stages import claim_device

HIDDEN, PROJECTED = 2048, 128  # the widths of the projection head
# The least and the greatest share of an image that a large and a small crop cover (SwAV's).
LEAST_AREA, GREATEST_AREA = (0.14, 0.05), (1.0, 0.14)

logger = logging.getLogger(__name__)


class Crops(Dataset[list[Tensor]]):
    """Gives each image of both domains as several random crops, the large ones first."""

    def __init__(self, config: SwavConfig, subsets: Subsets) -> None:
        self.source: Any = subsets.splits["train"]
        self.target: Any = subsets.target
        bands, kinds = config.run.transform == "poverty", len(config.crop_sizes)
        self.crop = MultiCropTranform(
            config.crop_sizes,
            config.crop_counts,
            LEAST_AREA[:kinds],
            GREATEST_AREA[:kinds],
            Compose(poverty_strong_steps()) if bands else SwaVViewTransform(),
        )

    def __len__(self) -> int:
        return len(self.source) + len(self.target)

    def __getitem__(self, row: int) -> list[Any]:
        subset = self.source
        if row >= len(subset):
            subset, row = self.target, row - len(subset)
        return self.crop(subset.dataset.get_input(subset.indices[row]))


class SwavModel(nn.Module):
    """A backbone with SwAV's head and prototypes, under the keys of WILDS' SwAV checkpoints."""

    def __init__(self, config: SwavConfig, *, bfloat16: bool) -> None:
        super().__init__()
        self.autocast = bfloat16
        self.base_model, classifier = build_backbone(config.run.model, config.run.model_kwargs, 1)
        self.projection_head = SwaVProjectionHead(classifier.in_features, HIDDEN, PROJECTED)
        self.prototypes = SwaVPrototypes(PROJECTED, config.prototypes)

    def forward(self, crops: list[Tensor]) -> list[Tensor]:
        """Return each crop's scores, (batch, prototypes). Crops of one size share a pass."""
        batches = [torch.cat(list(alike)) for _, alike in groupby(crops, key=Tensor.size)]
        if self.autocast:
            batches = [x.contiguous(memory_format=torch.channels_last) for x in batches]
        with torch.autocast(crops[0].device.type, torch.bfloat16, enabled=self.autocast):
            features = torch.cat([self.base_model(batch) for batch in batches]).float()
        self.prototypes.normalize()
        projected = functional.normalize(self.projection_head(features), dim=1)
        return list(self.prototypes(projected).chunk(len(crops)))


class Pretrainer:
    """Trains SwAV, in one process or in each of several. Building it writes nothing."""

    def __init__(self, config: SwavConfig) -> None:
        self.config, run = config, config.run
        self.accelerator = accelerator = processes.accelerator()
        self.flags = as_json(config.to_flags())
        self.path = Path(run.log_dir, f"{run.dataset}_swav.pth")
        earlier = self._earlier_state()
        with processes.main_first():  # only one process downloads
            self.crops = Crops(config, Datasets(run).subsets(run))
            seed_stage(run.seed)
            self.model = SwavModel(
                config, bfloat16=uses_bfloat16(run.precision, accelerator.device)
            )
        self.loader = self._loader(self.crops)
        if accelerator.num_processes > 1 and accelerator.device.type == "cuda":
            self.model = nn.SyncBatchNorm.convert_sync_batchnorm(self.model)
        self.parallel = accelerator.prepare(self.model)
        self.criterion = SwaVLoss(
            sinkhorn_epsilon=config.epsilon,
            sinkhorn_gather_distributed=accelerator.num_processes > 1,
        )
        self.optimizer = LARS(
            self.model.parameters(), config.lr, momentum=0.9, weight_decay=config.weight_decay
        )
        n_steps = len(self.loader) * config.n_epochs
        self.schedule = CosineAnnealingLR(self.optimizer, n_steps, eta_min=config.lr / 1000)
        self.losses: list[float] = []
        if earlier is not None:
            self.model.load_state_dict(earlier["state_dict"])
            self.optimizer.load_state_dict(earlier["swav"]["optimizer"])
            self.schedule.load_state_dict(earlier["swav"]["scheduler"])
            self.losses = earlier["swav"]["losses"]
            self._say("Resuming from epoch %d.", len(self.losses))

    def _earlier_state(self) -> dict[str, Any] | None:
        """Return the checkpoint to resume from, if any. Refuse to replace one unasked."""
        run = self.config.run
        require_folder(self.path.parent)
        if run.overwrite or not self.path.exists():
            return None
        if not run.resume:
            raise UserError(
                f"{self.path} exists. Continue it with --resume, replace it with --overwrite, or "
                f"choose another --log_dir."
            )
        earlier = read_checkpoint(self.path)
        if "swav" not in earlier:
            raise UserError(f"{self.path} holds only weights, which is too little for --resume.")
        if changes := differences(earlier["swav"]["config"], self.flags):
            raise UserError(f"{self.path} had other settings: {changes}. Give the same ones.")
        return earlier

    def _loader(self, crops: Crops) -> DataLoader[list[Tensor]]:
        config, accelerator = self.config, self.accelerator
        if len(crops) < config.batch_size * accelerator.num_processes:
            raise UserError(f"There are {len(crops)} images: too few for --batch_size. Lower it.")
        with (
            as_user_error(
                f"--model {config.run.model} cannot take these crops", RuntimeError, AttributeError
            ),
            torch.no_grad(),
        ):
            self.model.eval()([crop[None] for crop in crops[0]])
        self.sampler: DistributedSampler[int] = DistributedSampler(
            crops, accelerator.num_processes, accelerator.process_index, seed=config.run.seed
        )
        kwargs: dict[str, Any] = config.run.loader_kwargs | {"drop_last": True}
        if not torch.cuda.is_available():
            kwargs["pin_memory"] = False
        with as_user_error("Cannot build the loader from --loader_kwargs"):
            return DataLoader(crops, config.batch_size, sampler=self.sampler, **kwargs)

    def fit(self) -> None:
        self._say("SwAV: %d images, %d steps an epoch.", len(self.crops), len(self.loader))
        for epoch in range(len(self.losses), self.config.n_epochs):
            loss = self.train_epoch(epoch)
            if not math.isfinite(loss):
                raise DivergedError(f"The loss stopped being finite in epoch {epoch}. Lower --lr.")
            self.losses.append(loss)
            self._say("Epoch %2d  loss %.4f", epoch, loss)
            processes.on_main(self._save)

    def train_epoch(self, epoch: int) -> float:
        accelerator, run = self.accelerator, self.config.run
        seed_stage(run.seed, epoch, accelerator.process_index)
        self.sampler.set_epoch(epoch)
        self.parallel.train()
        total = torch.zeros(1, device=accelerator.device)
        quiet = not (run.progress_bar and accelerator.is_main_process)
        for crops in tqdm(self.loader, f"Epoch {epoch}", leave=False, disable=quiet):
            scores = self.parallel(to_device(crops, accelerator.device))
            # Two large crops are assigned to the prototypes, and every other crop predicts that.
            loss = self.criterion(scores[:2], scores[2:])
            accelerator.backward(loss)
            if epoch == 0:  # the prototypes stand still at first, as in the SwAV paper
                self.model.prototypes.zero_grad()
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.schedule.step()
            total += loss.detach()
        return accelerator.reduce(total, "mean").item() / len(self.loader)

    def _save(self) -> None:
        state = {
            "config": self.flags,
            "losses": self.losses,
            "optimizer": self.optimizer.state_dict(),
            "scheduler": self.schedule.state_dict(),
        }
        self.path.parent.mkdir(parents=True, exist_ok=True)
        save_checkpoint(self.path, {"state_dict": self.model.state_dict(), "swav": state})
        rows = [{"epoch": epoch, "loss": loss} for epoch, loss in enumerate(self.losses)]
        write_rows(self.path.with_suffix(".csv"), rows)

    def _say(self, message: str, *values: Any) -> None:
        if self.accelerator.is_main_process:
            logger.info(message, *values)


def run_swav(config: SwavConfig) -> Path:
    """Pre-train a backbone, with the folder locked, and return the path of its checkpoint."""
    claim_device(config.run)  # joins the processes, with a longer timeout than accelerate's
    with locked(Path(config.run.log_dir)):
        pretrainer = Pretrainer(config)
        pretrainer.fit()
    return pretrainer.path
