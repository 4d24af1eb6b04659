"""A backbone with ICON's heads."""

import torch
from torch import Tensor, nn

from wilds_icon.method.heads import Heads


class Network(nn.Module):
    """Called on inputs, it is a plain classifier. The objective reads `features` and `heads`."""

    def __init__(self, backbone: nn.Module, heads: Heads, *, autocast: bool = False) -> None:
        super().__init__()
        self.backbone = backbone
        self.heads = heads
        self.autocast = autocast

    def features(self, inputs: Tensor) -> Tensor:
        """The backbone's features in float32. Only the backbone runs in bfloat16."""
        if self.autocast and inputs.dim() == 4:
            inputs = inputs.contiguous(memory_format=torch.channels_last)
        with torch.autocast(inputs.device.type, torch.bfloat16, enabled=self.autocast):
            return self.backbone(inputs).float()

    def forward(self, inputs: Tensor) -> Tensor:
        return self.heads.classifier(self.heads.dropout(self.features(inputs)))
