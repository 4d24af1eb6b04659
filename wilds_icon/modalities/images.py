"""Images. A sample's content is its path or a PIL image, with its range if it has many bits."""

import base64
import io
import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from wilds_icon.config.adapt import AdaptConfig, ModelOptions
from wilds_icon.config.reading import ReadOptions
from wilds_icon.data.modality import Description, Modality, refuse_table_flags
from wilds_icon.data.readers.folders import (
    find_images,
    find_labelled_images,
    is_path,
)
from wilds_icon.data.readers.user_data import UserData
from wilds_icon.data.samples import Listing, Sample
from wilds_icon.errors import UserError

if TYPE_CHECKING:
    from PIL import Image
    from torch import Tensor, nn

    from wilds_icon.data.inputs import RawInputs
    from wilds_icon.models.splitting import Parts

THUMBNAIL = 112
CENTRE_SHARE = 0.875
logger = logging.getLogger(__name__)


class Images(Modality):
    name, form, default_model = "image", "a folder of images", "facebook/dinov2-small"
    own_flags = (
        "image_size", "crop_share", "centre_share", "center_crop", "class_level", "pixel_range",
    )  # fmt: skip

    def claims(self, data: UserData) -> bool:
        if data.path is None and not data.is_table:
            from wilds_icon.data.readers.memory import is_picture

            return is_picture(data.unpacked.inputs[0])
        if not data.is_table or data.options.image_column:
            return True
        if (first := data.first_rows) is None or data.options.feature_columns:
            return False
        from wilds_icon.data.readers.table_listing import lists_only_images

        return lists_only_images(first, data.options)

    def list_samples(self, data: UserData, *, labelled: bool) -> Listing:
        if (path := data.path) is None or data.is_table:
            from wilds_icon.data.readers.table_listing import image_contents

            found = data.list_rows(image_contents, labelled=labelled)
            return found._replace(contents=[Path(x) if is_path(x) else x for x in found.contents])
        refuse_table_flags(data, labelled=labelled)
        if not path.is_dir():
            if labelled:
                raise UserError(
                    f"{path} is one image. Your labelled data needs a folder for each class."
                )
            return Listing.of([Sample(path.name, path)])
        if not labelled:
            return Listing.of(find_images(path, data.without))
        level, known = data.options.class_level, data.known_classes
        return Listing.of(
            find_labelled_images(path, level=level, without=data.without, known=known)
        )

    def survey(
        self, source: Any, target: Any, reading: ReadOptions, where: str, stored: Description
    ) -> Description:
        from wilds_icon.data.readers.pixel_range import measure, needs_labelled_range

        if reading.pixel_range:
            return {"pixel_range": {"source": reading.pixel_range, "target": reading.pixel_range}}
        if not reading.find_pixel_range:
            return {}
        extents = {"source": measure(source), "target": measure(target)}
        ranges = {name: _range_of(each, name) for name, each in extents.items()}
        found: Description = {name: each for name, each in ranges.items() if each}
        old, new = ranges.values()
        differ = old != new
        if old and differ and not any(needs_labelled_range(x, old, new) for x in extents["target"]):
            found["tells_the_place"] = True
        return {"pixel_range": found}

    def convert(
        self, contents: Any, description: Description, reading: ReadOptions, domain: str, where: str
    ) -> Sequence[Any]:
        """Apply the range that the run found. An older model, which has none, reads by type."""
        from wilds_icon.data.readers.pixel_range import invert_white_is_zero, measure, with_range

        found = reading.pixel_range or description.get("pixel_range", {}).get(domain)
        if not found and "pixel_range" in description:
            found = _range_of(measure(contents), domain)
        pictures = with_range(contents, found)
        return invert_white_is_zero(pictures) if reading.white_is_zero else pictures

    def convert_either(
        self, contents: Any, description: Description, reading: ReadOptions, where: str
    ) -> Sequence[Any]:
        """Where an image's values tell its place, give it that place's range."""
        from wilds_icon.data.readers.pixel_range import measure, needs_labelled_range

        ranges = description.get("pixel_range", {})
        if reading.pixel_range or not ranges.get("tells_the_place"):
            return self.convert(contents, description, reading, "target", where)
        old, new = ranges["source"], ranges.get("target")
        is_old = [needs_labelled_range(extent, old, new) for extent in measure(contents)]
        converted = dict[int, Any]()
        for domain in ("source", "target"):
            rows = [row for row, each in enumerate(is_old) if each == (domain == "source")]
            own = self.convert([contents[row] for row in rows], description, reading, domain, where)
            converted |= dict(zip(rows, own, strict=True))
        return [converted[row] for row in range(len(contents))]

    def check(self, contents: Sequence[Any]) -> None:
        from wilds_icon.data.readers.images import check_images

        if faults := check_images(contents):
            raise UserError(f"These images cannot be read. Replace or remove: {'; '.join(faults)}.")

    def fingerprint(self, content: Any) -> tuple[int, bytes]:
        from wilds_icon.data.readers.images import picture_digest

        return 0, picture_digest(content)

    def defaults_for(
        self, config: AdaptConfig, contents: Sequence[Sequence[Any]], library_model: str
    ) -> dict[str, Any]:
        """Let a frozen backbone see each image's centre too. That gains more than a strong view."""
        is_ours = config.module is None and config.bottleneck_dim and config.command == "adapt"
        if not (config.freeze_backbone and config.pretrained and is_ours):
            return {}
        chosen: dict[str, Any] = {}
        if config.given.isdisjoint({"crop_share", "centre_share"}):
            chosen["centre_share"] = CENTRE_SHARE
        is_asked = config.augment or config.device_views or not config.center_crop
        is_needed = config.recipe != "ensemble" or "self_training" in config.icon.terms
        if not (is_asked or is_needed or "strong_views" in config.given):
            chosen["strong_views"] = 0
        return chosen

    def load_backbone(self, config: ModelOptions) -> tuple["nn.Module", Description]:
        from wilds_icon.models.loading import load_backbone
        from wilds_icon.models.transformers_models import is_joint

        size, own = config.image_size, config.own_preprocessing
        backbone, found = load_backbone(
            config.model, pretrained=config.pretrained, image_size=size, own_preprocessing=own
        )
        if config.recipe == "ensemble" and is_joint(found):
            found, backbone.is_joint = found | {"pooling": "joint"}, True  # type: ignore[assignment]
        if config.centre_share < 1:
            found = found | {"centre_share": config.centre_share}
            backbone.centre_share = config.centre_share  # type: ignore[assignment]
        return backbone, found | {"resize": round(size / config.crop_share)}

    def saved_classes(self, config: ModelOptions) -> list[str] | None:
        from wilds_icon.models.loading import saved_classes

        return saved_classes(config.model)

    def open_model(self, config: ModelOptions, *, new_head: bool) -> "Parts":
        from wilds_icon.models.loading import load_classifier_parts, saved_image_settings

        config = config if new_head else _framed_as(config, saved_image_settings(config.model))
        sizes: Any = {"image_size": config.image_size, "max_tokens": config.max_token_length}
        parts = load_classifier_parts(
            config.model, pretrained=config.pretrained, new_head=new_head, **sizes
        )
        return _with_resize(parts, config)

    def split_module(self, config: ModelOptions) -> "Parts":
        from wilds_icon.models import loading

        if config.model_classes or loading.module_classes(config.module):
            config = _framed_as(config, loading.module_image_settings(config.module))
        parts = loading.module_parts(config.module, image_size=config.image_size)
        return _with_resize(parts, config)

    def reads_words(self, description: Description) -> bool:
        return description.get("pooling") == "joint" and "config" in description

    def embed_words(
        self, words: list[str], backbone: "nn.Module", description: Description, origin: str | None
    ) -> "Tensor | None":
        from wilds_icon.models.transformers_models import embed_names

        origin = description["config"].get("_name_or_path") or origin
        return embed_names(origin, words) if origin else None

    def inputs(
        self, contents: Sequence[Path], description: Description, *, random_crop: bool = False
    ) -> "RawInputs":
        from wilds_icon.data.image_views import PhotoViews, open_square
        from wilds_icon.data.inputs import RawInputs

        decode = partial(open_square, description["resize"])
        views = PhotoViews(description["crop"], random_crop=random_crop)
        return RawInputs(contents, decode, views, one_by_one=True)

    def preview(self, content: Path) -> dict[str, str]:
        from wilds_icon.data.readers.images import open_image

        return thumbnail(open_image(content))

    def onnx_signature(
        self, model: "nn.Module", description: Description
    ) -> tuple["nn.Module", dict[str, "Tensor"], dict[int, str]]:
        import torch

        side = description["crop"]
        return model, {"pixel_values": torch.zeros(2, 3, side, side)}, {0: "batch"}


def _framed_as(config: ModelOptions, framing: Mapping[str, Any]) -> ModelOptions:
    """Show a classifier images as it was trained on them, unless the user said otherwise."""
    return replace(config, **{k: x for k, x in framing.items() if k not in config.given})


def _with_resize(parts: "Parts", config: ModelOptions) -> "Parts":
    resize = round(config.image_size / config.crop_share)
    return parts._replace(description=parts.description | {"resize": resize})


def _range_of(extents: Sequence[Any], domain: str) -> tuple[float, ...] | None:
    """Find and log the range of a data set's images of more than 8 bits."""
    from wilds_icon.data.readers.pixel_range import find_range

    if found := find_range(extents):
        logger.info(
            "Note: the %s data has images of more than 8 bits. Black is taken to be %g and white "
            "%g; --pixel_range sets them.",
            "labelled" if domain == "source" else "new", *found,
        )  # fmt: skip
    return found


def thumbnail(image: "Image.Image") -> dict[str, str]:
    """Shrink an RGB image to a report's preview."""
    file = io.BytesIO()
    image.thumbnail((THUMBNAIL, THUMBNAIL))
    image.save(file, "JPEG")
    return {"jpeg": base64.b64encode(file.getvalue()).decode()}
