"""Images, from folders. A sample's content is its path."""

import base64
import hashlib
import io
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from wilds_icon.data.files.folders import IMAGE_SUFFIXES, find_images, find_labelled_images
from wilds_icon.data.files.samples import Sample
from wilds_icon.data.modalities.base import Description, Modality
from wilds_icon.errors import UserError
from wilds_icon.settings.adapt import AdaptConfig

if TYPE_CHECKING:
    from PIL import Image
    from torch import Tensor, nn

    from wilds_icon.data.inputs import RawInputs

THUMBNAIL = 112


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

    def check(self, contents: Sequence[Path]) -> None:
        from wilds_icon.data.files.images import check_images

        if faults := check_images(list(dict.fromkeys(contents))):
            raise UserError(f"These images cannot be read. Replace or remove: {'; '.join(faults)}.")

    def fingerprint(self, content: Path) -> tuple[int, bytes]:
        with content.open("rb") as file:
            return 0, hashlib.file_digest(file, "sha256").digest()

    def load_backbone(self, config: AdaptConfig) -> tuple["nn.Module", Description]:
        from wilds_icon.models.hub import load_backbone

        size = config.image_size
        backbone, found = load_backbone(config.model, pretrained=config.pretrained, image_size=size)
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


def thumbnail(image: "Image.Image") -> dict[str, str]:
    """Shrink an RGB image to a report's preview."""
    file = io.BytesIO()
    image.thumbnail((THUMBNAIL, THUMBNAIL))
    image.save(file, "JPEG")
    return {"jpeg": base64.b64encode(file.getvalue()).decode()}
