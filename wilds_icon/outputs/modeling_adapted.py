"""A classifier that wilds-icon adapted: a backbone, perhaps a bottleneck, and a linear layer.

This file is copied into an exported folder, where transformers runs it without wilds-icon.
"""

from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForImageClassification,
    AutoModelForSequenceClassification,
    BatchFeature,
    PretrainedConfig,
    PreTrainedModel,
)
from transformers.image_processing_utils import BaseImageProcessor
from transformers.image_transforms import to_pil_image
from transformers.image_utils import make_list_of_images, to_numpy_array
from transformers.modeling_outputs import ImageClassifierOutput, SequenceClassifierOutput

BILINEAR = 2  # Pillow's number for this filter


class AdaptedConfig(PretrainedConfig):
    """The settings of an adapted classifier. Beside those of its labels, they are:

    - `backbone_settings`: the backbone's own config, and `backbone_kwargs`: more for its `forward`.
    - `pooling`: the features are the `first` token, the `mean` of all, the `pooled` output, or
      the `logits` of a classifier whose last layer, `head_layer`, is left out.
    - `centre_share`, if any: an image's features are averaged with those of its centre.
    - `feature_width`, and `bottleneck_width`, which is None without a bottleneck.
    - `gate`, if any: a logistic regression for whether a sample is from the new place. The layers
      are set for that place by an `alignment` and a `calibration`, which the old one goes without.
    - `origin`, if any, is added to a regression's number.
    - `threshold`, if any: the logit of its `class` is raised by `source` in the old place, and by
      `target` in the new. The highest logit is then the prediction, but overstates that class.
    - `router`, if any: the chance that a sample is from each `earlier` place, which has layers and
      any `threshold` of its own, or from the latest. Those chances mix their probabilities.
    """

    model_type = "wilds_icon_adapted"


class AdaptedModel(PreTrainedModel):
    """What the classifiers of images and of texts share."""

    config_class = AdaptedConfig
    auto_classifier: Any
    tower: str  # the part that is kept of a model of both images and texts

    def __init__(self, config: AdaptedConfig) -> None:
        super().__init__(config)
        settings = AutoConfig.for_model(**config.backbone_settings)
        if config.pooling == "logits":
            self.backbone = self.auto_classifier.from_config(settings)
            self.backbone.set_submodule(config.head_layer, nn.Identity())
        else:
            whole = AutoModel.from_config(settings)
            encoder = whole.get_encoder() if getattr(settings, "is_encoder_decoder", 0) else whole
            self.backbone = getattr(encoder, self.tower, encoder)
        width, self.bottleneck = config.feature_width, nn.Sequential()
        if (narrow := config.bottleneck_width) is not None:
            self.bottleneck.extend([nn.Linear(width, narrow), nn.BatchNorm1d(narrow), nn.ReLU()])
        self.classifier = nn.Linear(narrow or width, config.num_labels)
        layers = nn.Sequential(self.bottleneck, self.classifier)
        self.earlier = nn.ModuleList(deepcopy(layers) for _ in config.earlier)
        self.post_init()

    def features(self, mask: Tensor | None, **inputs: Tensor) -> Tensor:
        """Return the features of the backbone's inputs. `mask` is 0 where a token is padding."""
        output = self.backbone(**inputs, **self.config.backbone_kwargs, return_dict=True)
        return self.pool(output, mask)

    def classify(self, features: Tensor) -> Tensor:
        outputs = self.with_threshold(self.classifier(self.bottleneck(features)), "target")
        if self.config.gate:
            outputs = self.for_either_place(features, outputs)
        if self.config.router:
            outputs = self.for_any_place(features, outputs)
        return outputs.double() + self.config.origin if self.config.origin else outputs

    def for_any_place(self, features: Tensor, latest: Tensor) -> Tensor:
        """Mix the outputs for the latest place with those for each earlier one."""
        router, tensor = self.config.router, features.new_tensor
        centred = features - tensor(router["centre"])
        terms = torch.cat([centred, centred.abs()], dim=1)
        chances = (terms @ tensor(router["weights"]).T + tensor(router["bias"])).softmax(1)
        earlier = [
            self.with_threshold(layers(features), "target", about["threshold"])
            for layers, about in zip(self.earlier, self.config.earlier, strict=True)
        ]
        mixed = chances[..., None] * torch.stack([*earlier, latest], dim=1).softmax(2)
        return (mixed.sum(1) + 1e-30).log()

    def with_threshold(self, logits: Tensor, place: str, record: Any = None) -> Tensor:
        if not (record := record or self.config.threshold):
            return logits
        raised = logits.new_zeros(logits.shape[1])
        raised[self.config.label2id[record["class"]]] = record[place]
        return logits + raised

    def for_either_place(self, features: Tensor, new: Tensor) -> Tensor:
        """Mix the outputs for the new place with those for the old, by each one's chance."""
        config, tensor = self.config, features.new_tensor
        centred = features - tensor(config.gate["centre"])
        signed, unsigned = tensor(config.gate["weights"])
        chance = (centred @ signed + centred.abs() @ unsigned + config.gate["bias"]).sigmoid()
        if config.alignment:
            scale, offset = (tensor(config.alignment[name]) for name in ("scale", "offset"))
            features = (features - offset) / scale
        old = self.classifier(self.bottleneck(features)) / (config.calibration or 1)
        old = self.with_threshold(old, "source")

        def mix(function: Any) -> Tensor:
            return function(old) * (1 - chance[:, None]) + function(new) * chance[:, None] + 1e-30

        if config.problem_type == "regression":
            return mix(lambda x: x)
        if config.problem_type == "multi_label_classification":
            return mix(torch.sigmoid).log() - mix(lambda x: torch.sigmoid(-x)).log()
        return mix(lambda x: x.softmax(1)).log()

    def pool(self, output: Any, mask: Tensor | None) -> Tensor:
        """Turn the backbone's output into one row of features for each sample."""
        if self.config.pooling == "logits":
            return output.logits
        if self.config.pooling == "pooled":
            return output.pooler_output
        states = output.last_hidden_state
        if states.dim() == 4:
            return states.mean((2, 3))
        if self.config.pooling == "first":
            return states[:, 0]
        if mask is None:
            return states.mean(1)
        return (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


class AdaptedForImageClassification(AdaptedModel):
    main_input_name, tower = "pixel_values", "vision_model"
    auto_classifier = AutoModelForImageClassification

    def forward(self, pixel_values: Tensor, **_: Any) -> ImageClassifierOutput:
        features, side = self.features(None, pixel_values=pixel_values), pixel_values.shape[2]
        if self.config.centre_share:
            margin = round(side * (1 - self.config.centre_share) / 2)
            centre = pixel_values[:, :, margin : side - margin, margin : side - margin]
            centre = nn.functional.interpolate(centre, (side, side), mode="bilinear")
            features = (features + self.features(None, pixel_values=centre)) / 2
        return ImageClassifierOutput(logits=self.classify(features))


class AdaptedForSequenceClassification(AdaptedModel):
    main_input_name, tower = "input_ids", "text_model"
    auto_classifier = AutoModelForSequenceClassification

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, **_: Any
    ) -> SequenceClassifierOutput:
        mask = torch.ones_like(input_ids) if attention_mask is None else attention_mask
        features = self.features(mask, input_ids=input_ids, attention_mask=mask)
        return SequenceClassifierOutput(logits=self.classify(features))


class AdaptedImageProcessor(BaseImageProcessor):
    """Squashes an image to a square of `resize_side`, keeps the central `crop_side`, normalises."""

    model_input_names = ["pixel_values"]  # noqa: RUF012

    def preprocess(self, images: Any, return_tensors: str | None = "pt", **_: Any) -> BatchFeature:
        pixels = torch.stack([self.pixels_of(image) for image in make_list_of_images(images)])
        mean, std = (torch.tensor(x).view(3, 1, 1) for x in (self.image_mean, self.image_std))
        return BatchFeature({"pixel_values": (pixels / 255 - mean) / std}, return_tensors)

    def pixels_of(self, image: Any) -> Tensor:
        square = to_pil_image(image).convert("RGB").resize((self.resize_side,) * 2, BILINEAR)
        start = round((self.resize_side - self.crop_side) / 2)
        centre = square.crop((start, start, start + self.crop_side, start + self.crop_side))
        return torch.tensor(to_numpy_array(centre)).permute(2, 0, 1)
