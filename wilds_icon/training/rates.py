"""Layer-wise decay: the earlier a block of the backbone, the more slowly it learns."""

import re
from typing import Any

from torch import nn

from wilds_icon.models.network import Network

# A block's name ends with the first number in a parameter's, as in "encoder.layer.3".
BLOCK = re.compile(r".*?\d+\.")


def depths(backbone: nn.Module) -> dict[nn.Parameter, int]:
    """Count the blocks that come after each parameter. One in no block joins the last before it."""
    blocks: dict[str, int] = {}
    numbers, current = {}, 0
    for name, parameter in backbone.named_parameters():
        if block := BLOCK.match(name):
            current = blocks.setdefault(block.group(), len(blocks) + 1)
        numbers[parameter] = current
    return {parameter: len(blocks) - number for parameter, number in numbers.items()}


def graded_groups(network: Network, lr: float, share: float, decay: float) -> list[dict[str, Any]]:
    """Group the parameters that learn by their rates. Biases and norms have no weight decay.

    The heads learn at `lr`, the backbone's last block at `share` of that, and each other block at
    `decay` of the next one's rate.
    """
    depth, groups = depths(network.backbone), dict[tuple[float, bool], list[nn.Parameter]]()
    for parameter in network.parameters():
        if parameter.requires_grad:
            rate = lr * share * decay ** depth[parameter] if parameter in depth else lr
            groups.setdefault((rate, parameter.dim() < 2), []).append(parameter)
    return [
        {"params": parameters, "lr": rate, **({"weight_decay": 0.0} if spared else {})}
        for (rate, spared), parameters in groups.items()
    ]
