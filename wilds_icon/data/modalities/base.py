"""What `adapt`, `predict`, `export` and `report` need to know about a kind of input."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from wilds_icon.data.files.samples import Sample
from wilds_icon.errors import UserError
from wilds_icon.settings.adapt import AdaptConfig
from wilds_icon.settings.reading import Reading

if TYPE_CHECKING:
    from torch import Tensor, nn

    from wilds_icon.data.inputs import RawInputs

Description = dict[str, Any]


class Modality(ABC):
    """A kind of input, such as images. Import torch within the methods, so that flags stay quick.

    A sample's *content* is whatever `read` puts there, such as a path. A *description* is JSON
    that is saved with the model, from which its backbone and its views are built again.
    """

    name: str  # as models record it
    form: str  # for messages, as in "a folder of images"
    default_model: str
    single_view = False  # True where there is no augmentation, and so only the plain view
    loads_slowly = True  # False where loader workers would cost more than they save
    pass_size: int | None = None  # samples in a batch without gradients, where many are quicker

    def recognises(self, path: Path) -> bool:
        """Say whether the user's path is of this kind. It need not exist."""
        return False

    def read(
        self, path: Path, text_column: str, label_column: str | None, *, labelled: bool
    ) -> list[Sample]:
        """List the samples at a path that it recognises. Unless `labelled`, they need no class."""
        raise NotImplementedError

    def survey(
        self, source: Any, target: Any, reading: Reading, where: str, stored: Description
    ) -> Description:
        """Find out what `convert` needs from both domains' contents, such as a table's columns.

        `stored` describes the model that the run starts from, if that is an earlier run's.
        """
        return {}

    def convert(
        self, contents: Any, description: Description, reading: Reading, domain: str, where: str
    ) -> Sequence[Any]:
        """Prepare the contents that were read, of the domain "source" or "target", for a model."""
        return contents

    def convert_either(
        self, contents: Any, description: Description, reading: Reading, where: str
    ) -> Sequence[Any]:
        """Do what `convert` does, for contents that may each be from either domain."""
        return self.convert(contents, description, reading, "target", where)

    def check(self, contents: Sequence[Any]) -> None:  # noqa: B027
        """Raise a `UserError` that names the contents which cannot be decoded."""

    @abstractmethod
    def fingerprint(self, content: Any) -> tuple[int, bytes]:
        """Return a sample's length, or 0, and a hash of it. Samples are put in this order."""

    @abstractmethod
    def load_backbone(self, config: AdaptConfig) -> tuple["nn.Module", Description]:
        """Load `config.model`, which turns a batch into features (batch, width)."""

    def new_backbone(
        self, config: AdaptConfig, found: Description
    ) -> tuple["nn.Module", Description]:
        """Load the backbone for data of which `survey` found this."""
        return self.load_backbone(config)

    def rebuild_backbone(self, description: Description) -> "nn.Module":
        """Build the described backbone with any weights. This builds timm's and transformers'."""
        from wilds_icon.models.hub import rebuild_backbone

        return rebuild_backbone(description)

    @abstractmethod
    def inputs(
        self, contents: Sequence[Any], description: Description, *, random_crop: bool = False
    ) -> "RawInputs":
        """Say how the contents are decoded and augmented for the described backbone."""

    def preview(self, content: Any) -> dict[str, str]:
        """Show a sample in a report, as {"text": words} or {"jpeg": base64}."""
        return {"text": ""}

    def onnx_signature(
        self, model: "nn.Module", description: Description
    ) -> tuple["nn.Module", dict[str, "Tensor"], dict[int, str]]:
        """Return the module to export, an example of each input by name, and their free axes."""
        raise UserError(f"A model of {self.form} cannot be written as ONNX. Use .safetensors.")
