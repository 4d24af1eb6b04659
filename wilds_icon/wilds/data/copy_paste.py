"""Copy-paste for iwildcam (Gao et al., 2023): the animal, in front of another camera's view."""

from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from wilds_icon.errors import UserError, as_user_error
from wilds_icon.options import require_range

EMPTY = 0  # iwildcam's class for a frame with no animal


class CopyPaste:
    """Pastes the animals of a labelled `subset` on its own empty frames.

    The mask of NAME.jpg is `masks`/NAME.png, and is not black where the animal is. An image with
    no mask stays as it is.
    """

    def __init__(self, subset: Any, masks: str, probability: float = 0.5) -> None:
        require_range("augment_kwargs probability", probability, 0, 1)
        dataset, rows = subset.dataset, np.asarray(subset.indices)
        self.open, self.probability = dataset.get_input, probability
        self.cameras = dataset.metadata_array[:, dataset.metadata_fields.index("location")].numpy()
        is_empty = dataset.y_array[rows].numpy() == EMPTY
        self.backgrounds = rows[is_empty]
        files = {path.stem: path for path in Path(str(masks)).glob("*.png")}
        names = {int(row): Path(dataset._input_array[row]).stem for row in rows[~is_empty]}
        self.masks = {row: files[name] for row, name in names.items() if name in files}
        if not self.masks:
            raise UserError(
                f"{masks} has no mask of an animal in `train`. The mask of NAME.jpg is NAME.png."
            )
        if not len(self.backgrounds):
            raise UserError("copy_paste needs empty frames in `train`, and there is none.")

    def __call__(self, row: int, image: Image.Image) -> Image.Image:
        if row not in self.masks or np.random.random() >= self.probability:
            return image
        elsewhere = self.backgrounds[self.cameras[self.backgrounds] != self.cameras[row]]
        if not len(elsewhere):
            return image
        background = self.open(np.random.choice(elsewhere)).convert("RGB").resize(image.size)
        with as_user_error(f"Cannot read the mask {self.masks[row]}", OSError):
            mask = Image.open(self.masks[row]).convert("RGB")
        animal = Image.fromarray(np.asarray(mask).any(2)).resize(image.size)
        return Image.composite(image, background, animal)
