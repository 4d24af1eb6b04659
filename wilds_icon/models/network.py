"""A backbone with ICON's heads."""

from typing import Any

import torch
from torch import Tensor, nn

from wilds_icon.method.heads import Heads


class Network(nn.Module):
    """Called on inputs, it is a plain classifier. The heads read the bottleneck, if any.

    In training, T's features pass through the `aligner` on their way to the bottleneck.
    """

    def __init__(
        self,
        backbone: nn.Module,
        heads: Heads,
        *,
        autocast: bool = False,
        bottleneck: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.backbone = backbone
        self.bottleneck = bottleneck or nn.Identity()
        self.aligner: nn.Module = nn.Identity()
        self.heads = heads
        self.autocast = autocast

    @property
    def device(self) -> torch.device:
        return self.heads.classifier.weight.device

    def casting(self) -> torch.autocast:
        """The block in which the backbone runs. Nothing else runs in bfloat16."""
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.autocast)

    def laid_out(self, inputs: Any) -> Any:
        """Convolutions in bfloat16 are fastest with the channels last."""
        if self.autocast and isinstance(inputs, Tensor) and inputs.dim() == 4:
            return inputs.contiguous(memory_format=torch.channels_last)
        return inputs

    def features(self, inputs: Any) -> Tensor:
        """The backbone's features of a batch of images, tokens or graphs, in float32."""
        with self.casting():
            return self.backbone(self.laid_out(inputs)).float()

    def classify(self, features: Tensor) -> Tensor:
        return self.heads.classifier(self.heads.dropout(self.bottleneck(features)))

    def forward(self, inputs: Any) -> Tensor:
        return self.classify(self.features(inputs))

    def compile_backbone(self) -> None:
        self.backbone.compile()
