"""`Network`: a backbone with ICON's heads, as it is trained."""

from typing import Any

import torch
from torch import Tensor, nn

from wilds_icon.method.heads import Heads
from wilds_icon.models.inference import in_parts, infer


class Network(nn.Module):
    """Joins a backbone, an optional bottleneck and the heads. Calling it gives the logits.

    The new data's features pass through the `aligner` on their way to the bottleneck. With `exact`,
    the network evaluates in float32 even if it trains in bfloat16, and so agrees with its export.
    The rank statistics read the backbone's features or, with `ranks_bottleneck`, the bottleneck's.
    """

    def __init__(
        self,
        backbone: nn.Module,
        heads: Heads,
        *,
        autocast: bool = False,
        bottleneck: nn.Module | None = None,
        exact: bool = False,
        ranks_bottleneck: bool = False,
    ) -> None:
        super().__init__()
        self.backbone = backbone
        self.bottleneck = bottleneck or nn.Identity()
        self.aligner: nn.Module = nn.Identity()
        self.heads = heads
        self.autocast, self.exact, self.ranks_bottleneck = autocast, exact, ranks_bottleneck

    @property
    def device(self) -> torch.device:
        return self.heads.classifier.weight.device

    def casting(self) -> torch.autocast:
        """Return the context in which the backbone runs. Nothing else runs in bfloat16."""
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.autocast)

    def laid_out(self, inputs: Any) -> Any:
        """Put the channels of images last under bfloat16, where convolutions are then fastest."""
        if self.autocast and isinstance(inputs, Tensor) and inputs.dim() == 4:
            return inputs.contiguous(memory_format=torch.channels_last)
        return inputs

    def features(self, inputs: Any) -> Tensor:
        """Compute the backbone's features of a batch of images, tokens or graphs, in float32."""
        if self.exact and not self.training:
            return infer(self.backbone, inputs)
        inputs = self.laid_out(inputs)
        with self.casting():
            if self.training or torch.is_grad_enabled():
                return self.backbone(inputs).float()
            return torch.cat([self.backbone(part) for part in in_parts(inputs)]).float()

    def rough_features(self, inputs: Any) -> Tensor:
        """Compute the features without gradients, in the precision of training even if `exact`."""
        if self.exact:
            return infer(self.backbone, inputs, bfloat16=self.autocast)
        return self.features(inputs)

    def ranked(self, features: Tensor) -> Tensor:
        """Turn the backbone's features into those that the rank statistics read."""
        return self.bottleneck(features) if self.ranks_bottleneck else features

    def classify(self, features: Tensor) -> Tensor:
        return self.heads.classifier(self.heads.dropout(self.bottleneck(self.aligner(features))))

    def forward(self, inputs: Any) -> Tensor:
        return self.classify(self.features(inputs))

    def compile_backbone(self) -> None:
        self.backbone.compile()
