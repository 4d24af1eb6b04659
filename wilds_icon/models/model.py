"""`Model`: a backbone, its heads and what it knows of each place, and the file that holds it."""

import json
import re
from collections import Counter, OrderedDict
from collections.abc import Iterable, Mapping, Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save
from torch import Tensor, nn

from wilds_icon.data.labels import decisions
from wilds_icon.data.modality import Description, Modality
from wilds_icon.errors import RUN_ADVICE, UserError, as_user_error
from wilds_icon.method.alignment import Alignment
from wilds_icon.models.loading import module_parts, rebuild_backbone
from wilds_icon.models.stack import Stack
from wilds_icon.runtime.files import MODEL_FILE, require_known_format

# Format 2 added the models of `train`, which have no bottleneck. Later ones added the keys below.
# A model is written in the oldest format that can hold it.
FORMAT = 4
KEYS_OF_FORMAT_3 = ("task", "columns", "pixel_range", "head_layer")
KEYS_OF_FORMAT_4 = ("centre_share", "gate", "network_share", "origin", "threshold", "earlier")
HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
DAMAGE = (SafetensorError, KeyError, RuntimeError)
# What a description says of the new data alone.
KEYS_OF_THE_NEW_DATA = (
    "alignment",
    "calibration",
    "novelty",
    "gate",
    "learnt_gaps",
    "share_logits",
)
# What it says of one place's layers, and what joins those to the earlier places'.
KEYS_OF_A_PLACE = (*KEYS_OF_THE_NEW_DATA, "network_share", "threshold", "summaries")
KEYS_OF_THE_PLACES = ("earlier", "router")
TINY = 1e-30  # keeps the logarithm of a probability finite


def bottleneck(inputs: int, outputs: int) -> nn.Sequential:
    """The linear layer's bias is there for an alignment to be folded into, and does not learn.

    BatchNorm cancels it, so its gradient is rounding error, which Adam would scale up into steps
    that the running mean lags behind.
    """
    linear = nn.Linear(inputs, outputs)
    linear.bias.requires_grad_(False)
    return nn.Sequential(linear, nn.BatchNorm1d(outputs), nn.ReLU())


@torch.no_grad()
def rescaled(layer: Any, scale: float, offset: float | Tensor) -> nn.Linear:
    """Return a copy of a linear layer whose outputs are `scale` times its own, plus `offset`."""
    layer = deepcopy(layer)
    layer.weight.mul_(scale)
    layer.bias.mul_(scale).add_(offset)
    return layer


class HeadOutputs(NamedTuple):
    """What a model makes of its backbone's features. The last layer reads `embedded`.

    `features` are the backbone's, as they would be in the new data. `deciding` are the `outputs`
    with any threshold applied: the highest is the prediction, but they give no true probabilities.
    """

    outputs: Tensor
    embedded: Tensor
    features: Tensor
    deciding: Tensor


class Model(nn.Sequential):
    """`description` has the backbone, the preprocessing and the `classes`, which name the outputs.

    The layers are set for the new place: any `alignment` is folded into the first after the
    backbone, and any `calibration` into the last. With a `gate`, the model takes both out again for
    rows that are from the old place. A table's model may have a `stack`, which votes with them.
    A `threshold` changes which class is predicted, and no probability.

    A model that was adapted without its labelled data keeps the layers of each `earlier` place, the
    first of which is that of the labelled data. A `router` then shares out each row among them.
    """

    def __init__(
        self,
        backbone: nn.Module,
        neck: nn.Module,
        head: nn.Module,
        description: Description,
        stack: Stack | None = None,
        earlier: nn.ModuleList | None = None,
    ) -> None:
        super().__init__(OrderedDict(backbone=backbone, bottleneck=neck, classifier=head))
        if stack is not None:
            self.add_module("voters", stack)
        if "earlier" in description:
            self.add_module("earlier", earlier)
        self.description = description

    def forward(self, inputs: Tensor) -> Tensor:
        """Return the logits, or a regression's numbers."""
        return self.head(self[0](inputs)).outputs

    def head(self, features: Tensor) -> HeadOutputs:
        """Answer for each row as is right for its place. No row depends on another."""
        if "router" in self.description:
            return self._routed(features)
        return self._own_head(features)

    def _own_head(self, features: Tensor) -> HeadOutputs:
        about, embedded = self.description, self[1](features)
        outputs = self._stacked(features, self[2](embedded), "target")
        deciding = self.with_threshold(outputs, "target")
        if "gate" in about:
            chance = chance_of_new(features, about["gate"])
            as_new = self.as_in_the_new_place(features)
            as_old = self[1](as_new)
            old = self._stacked(features, self[2](as_old) / about.get("calibration", 1), "source")
            outputs = self._mixed(old, outputs, chance)
            if "threshold" in about:
                deciding = self._mixed(self.with_threshold(old, "source"), deciding, chance)
            embedded = as_old + chance * (embedded - as_old)
            if not about["gate"].get("is_partial"):
                features = as_new + chance * (features - as_new)
        if "origin" in about:
            outputs = outputs.double() + outputs.new_tensor([about["origin"]], dtype=torch.float64)
        deciding = deciding if "threshold" in about else outputs
        return HeadOutputs(outputs, embedded, features, deciding)

    def _routed(self, features: Tensor) -> HeadOutputs:
        """Mix the probabilities that each place gives, by the chance that the row is from there."""
        chances = chances_of_places(features, self.description["router"]).split(1, dim=1)
        places = [*self._earlier, self]
        heads = [place._own_head(features) for place in places]

        def mixed(parts: Iterable[Tensor]) -> Any:
            return sum(chance * part for chance, part in zip(chances, parts, strict=True))

        outputs = (mixed(x.outputs.softmax(1) for x in heads) + TINY).log()
        deciding = (mixed(x.deciding.softmax(1) for x in heads) + TINY).log()
        features = self.as_in_the_new_place(mixed(x.as_in_the_old_place(features) for x in places))
        return HeadOutputs(outputs, self[1](features), features, deciding)

    def as_in_the_old_place(self, features: Tensor) -> Tensor:
        """Align features of the new place."""
        alignment = self._alignment(features)
        return alignment(features) if alignment else features

    def as_in_the_new_place(self, features: Tensor) -> Tensor:
        """Move features of the old place to where the alignment brings them back from."""
        alignment = self._alignment(features)
        return (features - alignment.offset) / alignment.scale if alignment else features

    def with_threshold(self, logits: Tensor, domain: str) -> Tensor:
        """Raise the logit of the threshold's class by what the threshold has for this place."""
        if (record := self.description.get("threshold")) is None:
            return logits
        raised = [record[domain] * (name == record["class"]) for name in self.classes]
        return logits + logits.new_tensor(raised)

    def novelty(self, head: HeadOutputs) -> Tensor:
        """Score how unlike the labelled data these rows are."""
        record, both = self.description["novelty"], torch.cat([head.features, head.embedded], 1)
        return both @ both.new_tensor(record["weights"]) + record["bias"]

    def _alignment(self, like: Tensor) -> Alignment | None:
        record = self.description.get("alignment")
        return (
            Alignment(*(like.new_tensor(record[x]) for x in Alignment._fields)) if record else None
        )

    def _stacked(self, features: Tensor, logits: Tensor, domain: str) -> Tensor:
        """Let the stack, if there is one, vote with the network's logits for this place."""
        if self.stack is None:
            return logits
        about, is_new = self.description, domain == "target"
        alignment = self._alignment(features) if is_new else None
        factor = about.get("calibration", 1) if is_new else 1
        aligned = alignment(features) if alignment else features
        share = about["network_share"][domain]
        raw = None if is_new and about.get("learnt_gaps") else features
        return self.stack(raw, aligned, logits / factor, share, factor)

    def _mixed(self, old: Tensor, new: Tensor, chance: Tensor) -> Tensor:
        """Mix two places' probabilities or numbers, and return those in the form of outputs."""
        if self.task == "regression":
            return old + chance * (new - old)

        def mix(first: Tensor, second: Tensor) -> Tensor:
            return ((1 - chance) * self.scores(first) + chance * self.scores(second) + TINY).log()

        return mix(old, new) - mix(-old, -new) if self.task == "multilabel" else mix(old, new)

    @property
    def stack(self) -> Stack | None:
        return getattr(self, "voters", None)

    @property
    def _earlier(self) -> list["Model"]:
        return list(getattr(self, "earlier", ()))

    def places(self) -> list["Model"]:
        """Return a model of its own for each earlier place, in order, and then for the latest."""
        about = {key: x for key, x in self.description.items() if key not in KEYS_OF_THE_PLACES}
        shared = {key: x for key, x in about.items() if key not in KEYS_OF_A_PLACE}
        earlier = [x.changed(shared | x.description, backbone=self[0]) for x in self._earlier]
        return [*earlier, self.changed(about)]

    def after(self, earlier: Sequence["Model"], router: Mapping[str, Any] | None) -> "Model":
        """Return a model that keeps these places. Without a `router`, they answer for no row."""
        kept = ("classes", *KEYS_OF_A_PLACE)
        records = [{key: x for key, x in it.description.items() if key in kept} for it in earlier]
        layers = nn.ModuleList(
            deepcopy(place.changed(record, backbone=nn.Identity()))
            for place, record in zip(earlier, records, strict=True)
        )
        about = self.description | {"earlier": records} | ({"router": router} if router else {})
        return self.changed(about, earlier=layers)

    def changed(self, description: Description, **parts: nn.Module | None) -> "Model":
        """Return a model with this description, which shares the parts that are not given."""
        own = {"backbone": self[0], "neck": self[1], "head": self[2], "stack": self.stack}
        own["earlier"] = getattr(self, "earlier", None)
        model = Model(description=description, **own | parts)  # type: ignore[arg-type]
        return model.train(self.training)

    @property
    def task(self) -> str:
        return self.description.get("task", "classification")

    @property
    def classes(self) -> list[str]:
        return self.description["classes"]

    @property
    def first_layer(self) -> nn.Linear:
        """The linear layer that reads the backbone's features."""
        return next(x for x in (*self[1].modules(), self[2]) if isinstance(x, nn.Linear))

    def scores(self, outputs: Tensor) -> Tensor:
        """Turn outputs into probabilities. A regression's are its numbers already."""
        if self.task == "regression":
            return outputs
        return outputs.sigmoid() if self.task == "multilabel" else outputs.softmax(1)

    def decisions(self, head: HeadOutputs) -> Tensor:
        """Return the predictions, in the form of the task's labels."""
        return decisions(self.scores(head.deciding), self.task)

    def fold(self, alignment: Alignment) -> None:
        """Set this model for the new place, and record how, so that it can be undone."""
        alignment.fold_into(self.first_layer)
        record = {name: x[0, 0].tolist() for name, x in alignment._asdict().items()}
        self.description = self.description | {"alignment": record}

    def sharpened(self, factor: float) -> "Model":
        """Return a model whose logits are this one's times `factor`, and which records that."""
        record = {"calibration": factor * self.description.get("calibration", 1)}
        return self.changed(self.description | record, head=rescaled(self[2], factor, 0)).eval()

    def for_shares(self, logits: Tensor) -> "Model":
        """Return a model for other class shares, whose logits are this one's plus these."""
        description = self.description | {"share_logits": logits.tolist()}
        stack = self.stack and self.stack.shifted(logits)
        return self.changed(description, head=rescaled(self[2], 1, logits), stack=stack)

    def for_domain(self, domain: str) -> "Model":
        """Return the model that takes every row to be from the "source" or the "target".

        It shares this one's backbone. With "auto" it is this one.
        """
        about = self.description
        if domain == "auto":
            return self
        if "earlier" in about:
            return self.places()[-1 if domain == "target" else 0].for_domain(domain)
        if domain == "target":
            return self.changed({key: x for key, x in about.items() if key != "gate"})
        if "share_logits" in about:  # such a model is neither aligned nor calibrated
            model = self.for_shares(-torch.tensor(about["share_logits"]))
            del model.description["share_logits"]
            return model.for_domain("source")
        plain = {key: x for key, x in about.items() if key not in KEYS_OF_THE_NEW_DATA}
        if shares := about.get("network_share"):
            plain["network_share"] = dict.fromkeys(shares, shares["source"])
        if threshold := about.get("threshold"):
            plain["threshold"] = threshold | {"target": threshold["source"]}
        if not any(map(about.get, KEYS_OF_THE_NEW_DATA)):
            return self.changed(about | plain)
        head = rescaled(self[2], 1 / about.get("calibration", 1), 0)
        model = self.changed(plain | {"alignment": None}, neck=deepcopy(self[1]), head=head)
        if record := about.get("alignment"):
            scale, offset = (torch.tensor([[record[name]]]) for name in Alignment._fields)
            Alignment(1 / scale, -offset / scale).fold_into(model.first_layer)
        return model

    def metadata(self) -> dict[str, str]:
        """Write the description for a file that holds only strings: each value as JSON."""
        version = 2 if isinstance(self[1], nn.Identity) else 1
        description = self.description
        if _needs_format_3(description):
            version = 3
        if _needs_format_4(description):
            version = 4
        if description.get("library") == "transformers":
            description = description | {"config": _without_paths(description["config"])}
        return {key: json.dumps(x) for key, x in {"format": version, **description}.items()}

    def save(self, path: Path) -> None:
        weights = {key: x.cpu().contiguous() for key, x in self.state_dict().items()}
        uses = Counter(x.untyped_storage().data_ptr() for x in weights.values())
        tied = [key for key, x in weights.items() if uses[x.untyped_storage().data_ptr()] > 1]
        weights |= {key: weights[key].clone() for key in tied}  # which safetensors would refuse
        path.write_bytes(save(weights, self.metadata()))  # save_file would let only us read it

    @classmethod
    def load(cls, file: Path, modality: Modality, module: nn.Module | None = None) -> Self:
        """Load a model's file, in evaluation mode.

        A model that was adapted from a Python `module` needs one of the same form.
        """
        description = read_description(file)
        with as_user_error(f"{file} is not a model of ours", *DAMAGE):
            weights = load_file(file)
            backbone = _rebuilt_backbone(description, modality, module)
            model = cls._blank(backbone, description, weights)
        fault = "is not a model of ours" if module is None else "does not fit this module"
        with as_user_error(f"{file} {fault}", RuntimeError):
            model.load_state_dict(weights)
        return model.eval()

    @classmethod
    def _blank(
        cls, backbone: nn.Module, about: Description, weights: Mapping[str, Tensor], at: str = ""
    ) -> Self:
        """Build layers of the shapes of the weights whose names begin with `at`."""
        neck: nn.Module = nn.Identity()
        if f"{at}bottleneck.0.weight" in weights:
            neck = bottleneck(*reversed(weights[f"{at}bottleneck.0.weight"].shape))
        head = nn.Linear(weights[f"{at}classifier.weight"].shape[1], len(about["classes"]))
        stack = None
        if "network_share" in about:
            stack = Stack({name: weights[f"{at}voters.{name}"] for name in Stack.NAMES})
        earlier = nn.ModuleList(
            cls._blank(nn.Identity(), record, weights, f"earlier.{number}.")
            for number, record in enumerate(about.get("earlier", ()))
        )
        return cls(backbone, neck, head, about, stack, earlier)


def _without_paths(config: Mapping[str, Any]) -> dict[str, Any]:
    """Copy a transformers config without the folders that it came from. A Hub name stays."""
    return {
        key: _without_paths(x) if isinstance(x, dict) else x
        for key, x in config.items()
        if not (key in ("_name_or_path", "name_or_path") and _is_local(str(x)))
    }


def _is_local(name: str) -> bool:
    return not HUB_NAME.fullmatch(name) or Path(name).exists()


def _needs_format_3(description: Description) -> bool:
    new_values = description.get("library") == "module" or description.get("pooling") == "joint"
    return new_values or any(map(description.get, KEYS_OF_FORMAT_3))


def _needs_format_4(description: Description) -> bool:
    has_origins = any("origin" in column for column in description.get("columns", ()))
    return has_origins or any(key in description for key in KEYS_OF_FORMAT_4)


def _rebuilt_backbone(
    description: Description, modality: Modality, module: nn.Module | None
) -> nn.Module:
    if module is None or description.get("library") != "module":
        own = modality.rebuild_backbone(description)
        return rebuild_backbone(description) if own is None else own
    example = torch.zeros(2, len(description["columns"])) if "columns" in description else None
    return module_parts(module, image_size=description.get("crop"), example=example).backbone


def model_file(path: Path) -> Path:
    return path / MODEL_FILE if path.is_dir() else path


def read_description(path: Path) -> Description:
    """Read the description of a run's model or of an exported file, and none of its weights."""
    file = model_file(path)
    if not file.is_file():
        raise UserError(f"There is no {file}. {RUN_ADVICE}")
    with as_user_error(f"{file} is not a model of ours", *DAMAGE):
        opened: Any = safe_open(file, "pt")
        description = {key: json.loads(x) for key, x in (opened.metadata() or {}).items()}
        require_known_format(file, description.pop("format"), FORMAT)
    return description


def chance_of_new(features: Tensor, gate: Mapping[str, Any]) -> Tensor:
    """Return each row's probability of being from the new place, as (rows, 1)."""
    centred = features - features.new_tensor(gate["centre"])
    signed, unsigned = (features.new_tensor(x)[:, None] for x in gate["weights"])
    return (centred @ signed + centred.abs() @ unsigned + gate["bias"]).sigmoid()


def chances_of_places(features: Tensor, router: Mapping[str, Any]) -> Tensor:
    """Return each row's probability of being from each of a model's places, as (rows, places)."""
    centred = features - features.new_tensor(router["centre"])
    terms = torch.cat([centred, centred.abs()], dim=1)
    return (
        terms @ terms.new_tensor(router["weights"]).T + terms.new_tensor(router["bias"])
    ).softmax(1)
