"""Adds and merges LoRA adapters, through peft. A saved backbone always has them merged."""

import copy
import re

from torch import nn

from wilds_icon.errors import UserError


def add_adapters(backbone: nn.Module, rank: int) -> None:
    """Freeze a backbone's weights, and give each linear layer and plain convolution an adapter."""
    from peft import LoraConfig, inject_adapter_in_model

    encoder = getattr(backbone, "distilbert", backbone)  # the hidden layer after it learns whole
    names = [
        re.escape(name)
        for name, layer in encoder.named_modules()
        if type(layer) is nn.Linear or (type(layer) is nn.Conv2d and layer.groups == 1)
    ]
    if not names:
        raise UserError("--lora_rank needs a backbone with linear layers or convolutions.")
    for layer in encoder.modules():
        if hasattr(layer, "qkv_bias_separate"):  # or timm would read the weight past its adapter
            layer.qkv_bias_separate = True
    settings = LoraConfig(r=rank, lora_alpha=rank, target_modules="|".join(names))
    inject_adapter_in_model(settings, encoder)


def has_adapters(backbone: nn.Module) -> bool:
    return any(hasattr(layer, "lora_A") for layer in backbone.modules())


def merge_adapters(backbone: nn.Module) -> nn.Module:
    """Add any adapters to the weights and remove them, which leaves the backbone's own keys."""
    for name, layer in list(backbone.named_modules()):
        if hasattr(layer, "lora_A"):
            layer.merge()
            backbone.set_submodule(name, layer.get_base_layer())
    return backbone


def merged(backbone: nn.Module) -> nn.Module:
    """Return a backbone with no adapters: this one if it has none, and else a copy."""
    return merge_adapters(copy.deepcopy(backbone)) if has_adapters(backbone) else backbone
