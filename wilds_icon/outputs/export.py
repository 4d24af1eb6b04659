"""Writes a run's classifier alone, as safetensors, as ONNX, or as a folder for its library."""

import logging
import warnings
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from wilds_icon.errors import UserError, as_user_error, writing
from wilds_icon.modalities import modality_named
from wilds_icon.models.model import Model
from wilds_icon.outputs.folder_export import export_folder
from wilds_icon.runtime.files import replacing
from wilds_icon.runtime.overrides import at_level


def export_classifier(model: Model, out: Path) -> None:
    """Write one file, whose format follows from its suffix."""
    writers = {".safetensors": Model.save, ".onnx": save_onnx}
    if out.suffix.lower() not in writers:
        raise UserError(f"--out {out} must end in {' or '.join(writers)}, or name a folder.")
    out.parent.mkdir(parents=True, exist_ok=True)
    with replacing(out) as aside:
        writers[out.suffix.lower()](model, aside)


def export_to_folder(model: Model, out: Path) -> str:
    """Write a folder for transformers or timm, and return the line of Python that opens it.

    Nothing reaches `out` until all is written, and other files that it holds stay.
    """
    out.absolute().parent.mkdir(parents=True, exist_ok=True)
    with (
        writing(out),
        as_user_error(f"Cannot write {out}", SafetensorError),
        TemporaryDirectory(prefix=".export", dir=out if out.exists() else out.parent) as aside,
    ):
        line = export_folder(model, Path(aside))
        out.mkdir(exist_ok=True)
        for file in Path(aside).iterdir():
            file.replace(out / file.name)
    return line.replace("FOLDER", out.as_posix())


def threshold_note(model: Model, suffix: str) -> str | None:
    """Say how a model's threshold shows in an export. A folder has no suffix."""
    if (record := model.description.get("threshold")) is None or suffix == ".safetensors":
        return None
    true = "Its output `probabilities` has" if suffix else "`wilds-icon predict` gives"
    return (
        f"Its logits include the threshold for {record['class']}, so the highest is the "
        f"prediction, and their softmax overstates that class. {true} the true probabilities."
    )


class Deciding(nn.Module):
    """Gives the logits whose highest is a model's prediction, and its probabilities beside them."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        head = self.model.head(self.model[0](inputs))
        return head.deciding, self.model.scores(head.outputs)


def save_onnx(model: Model, path: Path) -> None:
    """Write one ONNX file, with the model's description as its metadata."""
    if find_spec("onnxscript") is None:
        raise UserError("ONNX needs onnxscript. Run `pip install onnxscript`, the extra `onnx`.")
    if torch.__version__ < "2.7":  # torch compares these as versions
        raise UserError(f"ONNX needs torch 2.7 or later, and this is {torch.__version__}.")
    modality = modality_named(model.description["input"])
    has_threshold = "threshold" in model.description
    module, examples, axes = modality.onnx_signature(
        Deciding(model).eval() if has_threshold else model, model.description
    )
    first = "value" if model.task == "regression" else "logits"
    with (
        at_level("torch.onnx", logging.ERROR),
        as_user_error("torch cannot write this backbone as ONNX", RuntimeError),
        warnings.catch_warnings(action="ignore"),
    ):
        program = torch.onnx.export(
            module,
            tuple(examples.values()),
            input_names=list(examples),
            output_names=[first, "probabilities"] if has_threshold else [first],
            dynamic_shapes=(axes,) * len(examples),
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # torch leaves stack traces there, with the user's paths
    about = {k: x for k, x in model.metadata().items() if k not in ("summaries", "earlier")}
    program.model.metadata_props.update(about)
    path.write_bytes(program.model_proto.SerializeToString())
