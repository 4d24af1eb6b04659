"""`Modality`: all that `adapt`, `predict`, `export` and `report` ask of a kind of input."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from wilds_icon.config.adapt import AdaptConfig, ModelOptions
from wilds_icon.config.reading import ReadOptions
from wilds_icon.data.readers.user_data import UserData
from wilds_icon.data.samples import Listing, Sample
from wilds_icon.errors import UserError

if TYPE_CHECKING:
    import numpy as np
    from torch import Tensor, nn

    from wilds_icon.data.inputs import RawInputs
    from wilds_icon.data.labels import LabelEncoder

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
    own_flags: tuple[str, ...] = ()  # those that no other modality reads
    reads_any_table = False  # True if its reader says what a table lacks, so none need be claimed
    takes_series = False  # True if an array's samples of two axes are series, and not images
    has_cheap_features = False  # True if they are not worth keeping on disk
    shows_examples = True  # whether a report puts samples of both data sets side by side

    # Reading. Either the first four methods, or the two after them.

    def recognises(self, path: Path) -> bool:
        """Say whether the user's path is of this kind. It need not exist."""
        return False

    def read(
        self, path: Path, text_column: str, label_column: str | None, *, labelled: bool
    ) -> list[Sample]:
        """List the samples at a path that it recognises. Unless `labelled`, they need no class."""
        raise NotImplementedError

    def recognises_object(self, data: Any) -> bool:
        """Say whether data in memory, or the X of a pair (X, y), is of this kind."""
        return False

    def read_object(self, data: Any) -> list[Sample]:
        """List the samples of an object that it recognises. By default each item is one."""
        return [Sample(number, item) for number, item in enumerate(data)]

    def claims(self, data: UserData) -> bool:
        """Say whether a path or an object is of this kind."""
        return self.recognises(data.path) if data.path else self.recognises_object(data.pair[0])

    def list_samples(self, data: UserData, *, labelled: bool) -> Listing:
        """List the samples of a path or an object."""
        if data.path is None:
            inputs, labels = data.pair
            return data.with_labels(Listing.of(self.read_object(inputs)), labels, labelled=labelled)
        refuse_table_flags(data, labelled=labelled)
        columns = data.options.text_column, data.options.label_column
        return Listing.of(self.read(data.path, *columns, labelled=labelled))

    # From the contents that were read to those that a model takes.

    def without_leaks(self, contents: Any, labels: "np.ndarray", encoder: "LabelEncoder") -> Any:
        """Take out of the labelled data's contents any part that only repeats the labels."""
        return contents

    def survey(
        self, source: Any, target: Any, reading: ReadOptions, where: str, stored: Description
    ) -> Description:
        """Find out what `convert` needs from both data sets' contents, such as a table's columns.

        `stored` describes the model that the run starts from, if that is an earlier run's.
        """
        return {}

    def convert(
        self, contents: Any, description: Description, reading: ReadOptions, domain: str, where: str
    ) -> Sequence[Any]:
        """Prepare the contents that were read, of the domain "source" or "target", for a model."""
        return contents

    def convert_either(
        self, contents: Any, description: Description, reading: ReadOptions, where: str
    ) -> Sequence[Any]:
        """Do what `convert` does, for contents that may each be from either domain."""
        return self.convert(contents, description, reading, "target", where)

    def check(self, contents: Sequence[Any]) -> None:  # noqa: B027
        """Raise a `UserError` that names the contents which cannot be decoded."""

    @abstractmethod
    def fingerprint(self, content: Any) -> tuple[int, bytes]:
        """Return a sample's length, or 0, and a hash of it. Samples are put in this order."""

    # The model.

    def defaults_for(
        self, config: AdaptConfig, contents: Sequence[Sequence[Any]], library_model: str
    ) -> dict[str, Any]:
        """Choose the defaults that depend on both data sets' contents, or on the model's origin."""
        return {}

    @abstractmethod
    def load_backbone(self, config: ModelOptions) -> tuple["nn.Module", Description]:
        """Load `config.model`, which turns a batch into features (batch, width)."""

    def new_backbone(
        self, config: ModelOptions, found: Description
    ) -> tuple["nn.Module", Description]:
        """Load the backbone for data of which `survey` found this."""
        return self.load_backbone(config)

    def rebuild_backbone(self, description: Description) -> "nn.Module | None":
        """Build the described backbone with any weights. With None, timm or transformers does."""
        return None

    def saved_classes(self, config: ModelOptions) -> list[str] | None:
        """Name the outputs of `config.model`, if it is a library's classifier."""
        return None

    def open_model(self, config: ModelOptions, *, new_head: bool) -> Any:
        """Load `config.model` as a library's classifier in `Parts`, or return None if none is."""
        return None

    def split_module(self, config: ModelOptions) -> Any:
        """Split the user's `config.module` into `Parts`. With None, it is split by running it."""
        return None

    def reads_words(self, description: Description) -> bool:
        """Say whether the described backbone can embed the names of classes."""
        return False

    def embed_words(
        self, words: list[str], backbone: "nn.Module", description: Description, origin: str | None
    ) -> "Tensor | None":
        """Embed each class's words, or return None if the model lacks the part that does.

        `origin` names the library's model that the backbone came from, if that is known.
        """
        return None

    @abstractmethod
    def inputs(
        self, contents: Sequence[Any], description: Description, *, random_crop: bool = False
    ) -> "RawInputs":
        """Say how the contents are decoded and augmented for the described backbone."""

    # Reports and exports.

    def preview(self, content: Any) -> dict[str, str]:
        """Show a sample in a report, as {"text": words} or {"jpeg": base64}."""
        return {"text": ""}

    def show(self, content: Any, description: Description) -> dict[str, str]:
        """Do what `preview` does, for a modality that needs the description for it."""
        return self.preview(content)

    def compare(
        self, labelled: Sequence[Any], new: Sequence[Any], description: Description
    ) -> dict[str, Any]:
        """Return what a report shows of the differences between the two data sets' contents."""
        return {}

    def onnx_signature(
        self, model: "nn.Module", description: Description
    ) -> tuple["nn.Module", dict[str, "Tensor"], dict[int, str]]:
        """Return the module to export, an example of each input by name, and their free axes."""
        raise UserError(f"A model of {self.form} cannot be written as ONNX. Use .safetensors.")


def refuse_table_flags(data: UserData, *, labelled: bool) -> None:
    """Refuse the flags that name a table's columns or rows, for labelled data that is none."""
    if labelled and (data.options.group_column or data.options.source_labels):
        raise UserError(
            f"--group_column and --source_labels need a table, and {data.name} is none."
        )
