"""Images. A sample's content is its path or a PIL image, with its range if it has many bits."""

import base64
import io
import logging
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from wilds_icon.data.files.folders import IMAGE_SUFFIXES, find_images, find_labelled_images
from wilds_icon.data.files.samples import Sample
from wilds_icon.data.modalities.base import Description, Modality
from wilds_icon.errors import UserError
from wilds_icon.settings.adapt import AdaptConfig
from wilds_icon.settings.reading import Reading

if TYPE_CHECKING:
    from PIL import Image
    from torch import Tensor, nn

    from wilds_icon.data.inputs import RawInputs

THUMBNAIL = 112
logger = logging.getLogger(__name__)


class Images(Modality):
    name, form, default_model = "image", "a folder of images", "facebook/dinov2-small"

    def recognises(self, path: Path) -> bool:
        is_bare = not path.suffix and not path.is_file()
        return path.is_dir() or is_bare or path.suffix.lower() in IMAGE_SUFFIXES

    def read(
        self, path: Path, text_column: str, label_column: str | None, *, labelled: bool
    ) -> list[Sample]:
        if path.is_dir():
            return find_labelled_images(path) if labelled else find_images(path)
        if labelled:
            raise UserError(f"{path} is one image. S needs a folder with a folder for each class.")
        return [Sample(path.name, path)]

    def survey(
        self, source: Any, target: Any, reading: Reading, where: str, stored: Description
    ) -> Description:
        from wilds_icon.data.files.pixel_range import fit_the_first

        if not (reading.find_pixel_range or reading.pixel_range):
            return {}
        domains = {"source": source, "target": target}
        ranges = {name: _range_of(pictures, reading, name) for name, pictures in domains.items()}
        found: Description = {name: each for name, each in ranges.items() if each}
        old, new = ranges.values()
        if old and old != new and not any(fit_the_first(target, old, new)):
            found["tells_the_place"] = True
        return {"pixel_range": found}

    def convert(
        self, contents: Any, description: Description, reading: Reading, domain: str, where: str
    ) -> Sequence[Any]:
        """Apply the range that the run found. An older model, which has none, reads by type."""
        from wilds_icon.data.files.pixel_range import right_way_round, stretched

        found = reading.pixel_range or description.get("pixel_range", {}).get(domain)
        if not found and "pixel_range" in description:
            found = _range_of(contents, reading, domain)
        pictures = stretched(contents, found)
        return right_way_round(pictures) if reading.white_is_zero else pictures

    def convert_either(
        self, contents: Any, description: Description, reading: Reading, where: str
    ) -> Sequence[Any]:
        """Where an image's values tell its place, give it that place's range."""
        from wilds_icon.data.files.pixel_range import fit_the_first

        ranges = description.get("pixel_range", {})
        if reading.pixel_range or not ranges.get("tells_the_place"):
            return self.convert(contents, description, reading, "target", where)
        is_old = fit_the_first(contents, ranges["source"], ranges.get("target"))
        converted = dict[int, Any]()
        for domain in ("source", "target"):
            rows = [row for row, each in enumerate(is_old) if each == (domain == "source")]
            own = self.convert([contents[row] for row in rows], description, reading, domain, where)
            converted |= dict(zip(rows, own, strict=True))
        return [converted[row] for row in range(len(contents))]

    def check(self, contents: Sequence[Any]) -> None:
        from wilds_icon.data.files.images import check_images

        if faults := check_images(contents):
            raise UserError(f"These images cannot be read. Replace or remove: {'; '.join(faults)}.")

    def fingerprint(self, content: Any) -> tuple[int, bytes]:
        from wilds_icon.data.files.images import picture_digest

        return 0, picture_digest(content)

    def load_backbone(self, config: AdaptConfig) -> tuple["nn.Module", Description]:
        from wilds_icon.models.hub import load_backbone
        from wilds_icon.models.joint import is_joint

        size, own = config.image_size, config.own_preprocessing
        backbone, found = load_backbone(
            config.model, pretrained=config.pretrained, image_size=size, own_preprocessing=own
        )
        if config.recipe == "ensemble" and is_joint(found):
            found, backbone.is_joint = found | {"pooling": "joint"}, True  # type: ignore[assignment]
        return backbone, found | {"resize": round(size / config.crop_share)}

    def inputs(
        self, contents: Sequence[Path], description: Description, *, random_crop: bool = False
    ) -> "RawInputs":
        from wilds_icon.data.augment.photos import PhotoViews, open_square
        from wilds_icon.data.inputs import RawInputs

        decode = partial(open_square, description["resize"])
        views = PhotoViews(description["crop"], random_crop=random_crop)
        return RawInputs(contents, decode, views, one_by_one=True)

    def preview(self, content: Path) -> dict[str, str]:
        from wilds_icon.data.files.images import open_image

        return thumbnail(open_image(content))

    def onnx_signature(
        self, model: "nn.Module", description: Description
    ) -> tuple["nn.Module", dict[str, "Tensor"], dict[int, str]]:
        import torch

        side = description["crop"]
        return model, {"pixel_values": torch.zeros(2, 3, side, side)}, {0: "batch"}


def _range_of(pictures: Sequence[Any], reading: Reading, domain: str) -> tuple[float, ...] | None:
    """Find and say the range of a domain's images of more than 8 bits, unless the user gave it."""
    from wilds_icon.data.files.pixel_range import find_range

    if reading.pixel_range:
        return reading.pixel_range
    if found := find_range(pictures):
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
