"""Convolutional networks by name: torchvision's, and two small ones that suit a CPU."""

from typing import Any

import torch
import torchvision
from torch import Tensor, nn

from wilds_icon.errors import UserError


def _block(inputs: int, outputs: int) -> list[nn.Module]:
    convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
    return [convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]


class SmallCNN(nn.Module):
    """Three convolutions and 128 features, for images of 16 x 16 pixels or more."""

    def __init__(self, num_classes: int = 10, num_channels: int = 3) -> None:
        super().__init__()
        self.convolutions = nn.Sequential(
            *_block(num_channels, 16),
            nn.MaxPool2d(2),
            *_block(16, 32),
            nn.AdaptiveMaxPool2d(4),
            *_block(32, 64),
        )
        self.dense = nn.Sequential(
            nn.Flatten(), nn.Linear(64 * 4 * 4, 128, bias=False), nn.BatchNorm1d(128), nn.ReLU()
        )
        self.fc = nn.Linear(128, num_classes)

    def forward(self, images: Tensor) -> Tensor:
        return self.fc(self.dense(self.convolutions(images)))


class TextureCNN(nn.Module):
    """Four convolutions whose 128 features are averaged over the image, as suits tissue.

    Unlike `SmallCNN`, it does not know where in the image a pattern lies.
    """

    def __init__(self, num_classes: int = 10, num_channels: int = 3) -> None:
        super().__init__()
        self.convolutions = nn.Sequential(
            *_block(num_channels, 16),
            nn.MaxPool2d(2),
            *_block(16, 32),
            nn.MaxPool2d(2),
            *_block(32, 64),
            nn.MaxPool2d(2),
            *_block(64, 128),
        )
        self.fc = nn.Linear(128, num_classes)

    def forward(self, images: Tensor) -> Tensor:
        # A CPU pools several times faster with the channels last.
        images = images.contiguous(memory_format=torch.channels_last)
        return self.fc(self.convolutions(images).mean((2, 3)))


# The models that we add to WILDS' names.
SMALL_MODELS = {"small_cnn": SmallCNN, "texture_cnn": TextureCNN}
TORCHVISION_NAMES = {"wideresnet50": "wide_resnet50_2"}


def _multispectral_resnet(num_channels: int = 3) -> nn.Module:
    model = torchvision.models.resnet18()
    model.conv1 = nn.Conv2d(num_channels, 64, 7, stride=2, padding=3, bias=False)
    nn.init.kaiming_normal_(model.conv1.weight, mode="fan_out", nonlinearity="relu")
    return model


def build_cnn(name: str, pretrained: bool = False, **kwargs: Any) -> tuple[nn.Module, int]:
    """Build a network without its last layer, and return it with its number of features."""
    own: dict[str, Any] = {**SMALL_MODELS, "resnet18_ms": _multispectral_resnet}
    if name not in own:
        # torchvision's first weights, which `pretrained=True` meant when it was an argument there.
        kwargs.setdefault("weights", "IMAGENET1K_V1" if pretrained else None)
        model = torchvision.models.get_model(TORCHVISION_NAMES.get(name, name), **kwargs)
    elif pretrained:
        raise UserError(f"{name} has no pretrained weights. Give --model_kwargs pretrained=False.")
    else:
        model = own[name](**kwargs)
    last = "fc" if hasattr(model, "fc") else "classifier"
    width = getattr(model, last).in_features
    setattr(model, last, nn.Identity())
    return model, width
