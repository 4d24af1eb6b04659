"""Backbones for small images that train in a minute on a CPU."""

import torch
from torch import Tensor, nn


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
