"""Wraps a timm or transformers model as a backbone: a module from a batch to its features.

Pickled estimators name these classes and their attributes, so neither may move or be renamed.
"""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from wilds_icon.data.modality import Description
from wilds_icon.errors import as_user_error
from wilds_icon.models.text import TextBackbone


def as_backbone(model: nn.Module, description: Description) -> nn.Module:
    """Wrap a library's model in the class that its description calls for."""
    is_headless = "head_layer" in description
    if description["input"] == "image":
        return ImageBackbone(model if is_headless else encoder_of(model, "image"), description)
    if is_headless:
        return HeadlessText(model)
    if description.get("pooling") == "first":
        backbone = TextBackbone(model)
        backbone.set_hidden_layer(description["hidden_layer"])
        return backbone
    return MeanOfTokens(encoder_of(model, "text"))


def encoder_of(model: Any, kind: str) -> nn.Module:
    """Find the part of a model that gives the features of an "image" or a "text"."""
    if kind == "image":
        return getattr(model, "vision_model", model)
    encoder = model.get_encoder() if model.config.is_encoder_decoder else model
    return getattr(encoder, "text_model", encoder)


@torch.no_grad()
def feature_width(name: str, backbone: nn.Module, example: Tensor) -> int:
    """Find a backbone's number of features from a batch, or refuse one that cannot take it."""
    misfit = f"--model {name} cannot take inputs of the shape {tuple(example.shape[1:])}"
    with as_user_error(misfit, RuntimeError, AssertionError, IndexError):
        return backbone.eval()(example).shape[1]


class ImageBackbone(nn.Module):
    """Computes the features of images. It normalises uint8, and takes floats to be normalised.

    With a `centre_share` under 1, they are the mean of the whole image's and of its centre's.
    """

    mean: Tensor
    std: Tensor
    centre_share = 1.0

    def __init__(self, model: nn.Module, description: Description) -> None:
        super().__init__()
        self.model, self.gives_features = model, description["library"] != "transformers"
        self.undoes, self.is_headless = False, "head_layer" in description
        self.is_joint = description.get("pooling") == "joint"
        self.centre_share = description.get("centre_share", 1.0)
        for name in ("mean", "std"):
            self.register_buffer(name, torch.tensor(description[name]).view(-1, 1, 1), False)
        resizes = "interpolate_pos_encoding" in inspect.signature(model.forward).parameters
        self.kwargs = {"interpolate_pos_encoding": True} if resizes else {}
        config = description.get("config", {})
        shuffles = config.get("model_type") == "vit_mae" and not config["mask_ratio"]
        self.shuffled_patch_size = config["patch_size"] if shuffles else None
        names = [name for name, _ in model.named_parameters()]
        self.has_class_token = any(
            name.endswith(("cls_token", "class_embedding")) for name in names
        )

    def undo(self, mean: Sequence[float], std: Sequence[float]) -> None:
        """From now on take images that have this other normalisation, and apply the model's own."""
        other_mean, other_std = (torch.tensor(values).view(-1, 1, 1) for values in (mean, std))
        self.mean, self.std = (self.mean - other_mean) / other_std, self.std / other_std
        self.undoes = True

    def _patch_order(self, images: Tensor) -> dict[str, Tensor]:
        """Keep ViT-MAE's patches in order. It would shuffle them even where it masks none."""
        if (side := self.shuffled_patch_size) is None:
            return {}
        count = (images.shape[2] // side) * (images.shape[3] // side)
        order = torch.arange(count, dtype=torch.float32, device=images.device)
        return {"noise": order.expand(images.shape[0], -1)}

    def forward(self, images: Tensor) -> Tensor:
        if images.dtype == torch.uint8:
            images = (images / 255 - self.mean) / self.std
        elif self.undoes:
            images = (images - self.mean) / self.std
        if self.centre_share == 1:
            return self._features(images)
        side = images.shape[2]
        margin = round(side * (1 - self.centre_share) / 2)
        centre = images[:, :, margin : side - margin, margin : side - margin]
        centre = nn.functional.interpolate(centre, (side, side), mode="bilinear")
        return (self._features(images) + self._features(centre)) / 2

    def _features(self, images: Tensor) -> Tensor:
        if self.gives_features:
            return self.model(images)
        if self.is_headless:
            return self.model(pixel_values=images, return_dict=True, **self.kwargs).logits
        outputs = self.model(pixel_values=images, **self.kwargs, **self._patch_order(images))
        if self.is_joint:  # the output that is compared with texts
            return outputs.pooler_output
        # Not transformers' pooler, whose weights a classifier's checkpoint lacks.
        states = outputs.last_hidden_state
        if states.dim() == 4:
            return states.mean((2, 3))
        return states[:, 0] if self.has_class_token else states.mean(1)


class MeanOfTokens(nn.Module):
    """Averages the features of a text's tokens. Inputs are (batch, tokens, 2): number and mask."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: Tensor) -> Tensor:
        numbers, mask = tokens.unbind(2)
        states = self.model(input_ids=numbers, attention_mask=mask).last_hidden_state
        return (states.float() * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


class HeadlessText(nn.Module):
    """Computes the features of texts with a classifier whose last layer has been taken off.

    Padding gets the model's own token, since models such as GPT-2 find a text's end by it.
    """

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, self.padding = model, getattr(model.config, "pad_token_id", None) or 0

    def forward(self, tokens: Tensor) -> Tensor:
        numbers, mask = tokens.unbind(2)
        numbers = numbers.masked_fill(mask == 0, self.padding)
        return self.model(input_ids=numbers, attention_mask=mask, return_dict=True).logits
