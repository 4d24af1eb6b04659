"""Builds the model that a run starts from: a backbone with new heads, or the user's classifier."""

import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from wilds_icon.adapting.class_names import name_embeddings
from wilds_icon.config.adapt import TABLE_MODEL, AdaptConfig, ModelOptions
from wilds_icon.config.reading import ReadOptions
from wilds_icon.data.dataset import Dataset
from wilds_icon.data.modality import Description
from wilds_icon.data.readers.cells import is_plain_number
from wilds_icon.data.samples import UNKNOWN, Listing, class_numbers
from wilds_icon.errors import UserError, listed
from wilds_icon.modalities import modality_named
from wilds_icon.models.hub import feature_width
from wilds_icon.models.loading import module_classes, module_parts
from wilds_icon.models.model import KEYS_OF_THE_NEW_DATA, Model, bottleneck
from wilds_icon.models.preprocessing import cutting_on_the_right
from wilds_icon.models.splitting import Parts
from wilds_icon.runs.earlier_runs import is_built_in
from wilds_icon.runtime.seeds import seed_stage

# What an earlier run's description says of that run's data, and of its head.
KEYS_OF_THE_DATA = ("classes", "task", "reading", "pixel_range", "threshold")
KEYS_OF_THE_HEAD = ("network_share", "origin")

logger = logging.getLogger(__name__)


class StartingModel(NamedTuple):
    """With `has_trained_head`, the model is the user's own classifier, and is the baseline.

    `name_embeddings` has a row for each class, if the backbone can read their names.
    """

    model: Model
    has_trained_head: bool = False
    name_embeddings: Tensor | None = None


def starting_model(
    config: AdaptConfig, labelled: Dataset, earlier: Model | None = None
) -> StartingModel:
    """Build `--model` for this data, or refuse it. `earlier` is its model, if it names a run."""
    if config.augment is not None:
        from wilds_icon.data.image_views import build_augmentation

        build_augmentation(config.augment, config.augment_kwargs)  # to refuse a bad one now
    seed_stage(config.seed)
    if earlier is None:
        loaded, names = _load(config, labelled)
    else:
        loaded, names = _from_earlier_run(config, labelled, earlier)
    description = loaded.description | _describe(config, labelled)
    if "tokenizer" in description and not config.own_preprocessing:
        description["tokenizer"] = cutting_on_the_right(description["tokenizer"])
    width = feature_width(config.model, loaded[0], _example(labelled, description))
    ranked = (config.freeze_backbone and config.bottleneck_dim) or width
    if "cluster" in config.icon.terms and config.icon.topk >= ranked:
        raise UserError(
            f"The top {config.icon.topk} of {ranked} features would match every pair. Use fewer."
        )
    rows = _head_rows(config, labelled, loaded[2], names)
    if rows is None:
        model = with_new_heads(loaded[0], width, config.bottleneck_dim, description, config.seed)
    else:
        logger.info("The head of %s is kept, and that model is the baseline.", config.model)
        stack = loaded.stack.for_classes(rows) if loaded.stack and UNKNOWN not in rows else None
        if stack is None:
            description.pop("network_share", None)
        head = _rearranged(loaded[2], rows)
        model = loaded.changed({"alignment": None} | description, head=head, stack=stack)
    embeddings = name_embeddings(config, labelled.modality, model, has_trained_head=bool(rows))
    return StartingModel(model, bool(rows), embeddings)


def foreign_classifier(config: AdaptConfig, new: Listing) -> Model:
    """Load `--model` whole: a library's classifier or a module, which takes samples like these."""
    modality, name = modality_named(config.input), config.model
    found = modality.survey(new.contents, new.contents, config, new.where, {})
    if coded := [x["name"] for x in found.get("columns", ()) if "categories" in x]:
        raise UserError(
            f"In {new.where}, {listed(coded)} is no column of numbers, and nothing says how the "
            f"model {name} numbers its categories. Give the rows as it takes them."
        )
    if config.module is not None:
        parts = modality.split_module(config)
        if parts is None:
            first = modality.convert(new.only([0]).contents, found, config, "target", new.where)
            example = modality.inputs(first, {}).plain(0)
            parts = module_parts(config.module, image_size=None, example=example)
        names = module_classes(config.module)
    else:
        names = modality.saved_classes(config)
        is_known = names is not None or (name != TABLE_MODEL and is_built_in(name))
        parts = modality.open_model(config, new_head=False) if is_known else None
        if parts is None:
            modality.new_backbone(config, found)  # which says why, if it cannot be loaded at all
    if parts is None or parts.head is None or parts.head.out_features < 2:
        raise UserError(
            f"{name} is no classifier whose last layer is linear, with an output for each class. "
            f"Give such a model, or adapt this one with labelled data as --source."
        )
    count = parts.head.out_features
    classes = list(config.model_classes or names or map(str, range(count)))
    _require_a_name_each(config, classes, count)
    about = {"classes": classes, "input": modality.name, "alignment": None, **found}
    if parts.description.get("config", {}).get("problem_type") == "multi_label_classification":
        about["task"] = "multilabel"
    about["reading"] = config.recorded_flags()
    return _joined(parts._replace(description=parts.description | about)).eval()


def with_new_heads(
    backbone: nn.Module, width: int, bottleneck_dim: int, description: Description, seed: int
) -> Model:
    """Put the bottleneck and the classifier that the seed gives on a backbone of this width."""
    seed_stage(seed)
    head = nn.Linear(bottleneck_dim or width, len(description["classes"]))
    neck = bottleneck(width, bottleneck_dim) if bottleneck_dim else nn.Identity()
    outdated = (*KEYS_OF_THE_NEW_DATA, *KEYS_OF_THE_HEAD)
    kept = {key: x for key, x in description.items() if key not in outdated}
    return Model(backbone, neck, head, kept | {"alignment": None})


def _describe(options: ReadOptions, data: Dataset) -> Description:
    """Describe the data for the saved model, so that `predict` reads more of it the same way."""
    description = {"classes": data.classes, "input": data.modality.name, **data.description}
    if data.task != "classification":
        description["task"] = data.task
    return description | {"reading": options.recorded_flags()}


def _example(data: Dataset, description: Description) -> Tensor:
    """Return the longest sample as a batch."""
    return data.modality.inputs(data.contents, description).plain(-1)


def _load(config: AdaptConfig, data: Dataset) -> tuple[Model, Sequence[str] | None]:
    """Load `--model`, with any head that it has, and the names of that head's outputs."""
    modality = data.modality
    if config.module is not None:
        parts = modality.split_module(config) or module_parts(
            config.module, image_size=None, example=_example(data, {})
        )
        return _joined(parts), config.model_classes or module_classes(config.module)
    if config.keep_head and config.pretrained and (saved := _saved_classifier(config, data)):
        return saved
    # With no bottleneck, the model can be the library's own classifier, and so export as one.
    if not config.bottleneck_dim and (parts := modality.open_model(config, new_head=True)):
        return _joined(parts), None
    backbone, description = modality.new_backbone(config, data.description)
    return Model(backbone, nn.Identity(), nn.Identity(), description), None


def _saved_classifier(config: AdaptConfig, data: Dataset) -> tuple[Model, Sequence[str]] | None:
    """Load a library's classifier whole, if `--model` is one that knows these classes."""
    saved = data.modality.saved_classes(config)
    if saved is None and config.model_classes:
        raise UserError(
            f"--model_classes names a classifier's outputs, and {config.model} is none."
        )
    if saved is None or _matches(config, data, names := config.model_classes or saved) is None:
        return None
    try:
        return _joined(data.modality.open_model(config, new_head=False)), names
    except UserError as error:
        logger.info("Note: only the backbone is used, with a new head. %s", error)
        return None


def _from_earlier_run(
    config: ModelOptions, data: Dataset, model: Model
) -> tuple[Model, Sequence[str]]:
    if (takes := modality_named(model.description["input"])).name != data.modality.name:
        raise UserError(f"--model {config.model} takes {takes.form}, not {data.modality.form}.")
    if "router" in model.description:
        logger.info(
            "Note: %s serves several places. With --source, only its layers for the latest are "
            "kept, and they are the baseline. Without --source, every place is kept.", config.model,
        )  # fmt: skip
    model = model.places()[-1]
    if "share_logits" in model.description:  # those were the shares of that run's new data
        model = model.for_domain("source")
    names = config.model_classes or model.classes
    if model.task != data.task:
        model.classifier = nn.Identity()
    model.description = {k: x for k, x in model.description.items() if k not in KEYS_OF_THE_DATA}
    return model, names


def _joined(parts: Parts) -> Model:
    return Model(parts.backbone, nn.Identity(), parts.head or nn.Identity(), parts.description)


def _head_rows(
    config: AdaptConfig, data: Dataset, head: nn.Module, names: Sequence[str] | None
) -> list[int] | None:
    """Find the head's output for each class, or return None if the head is not kept."""
    if not (config.keep_head and isinstance(head, nn.Linear)):
        return None
    if names is None:
        names = [str(number) for number in range(head.out_features)]
        numbered = set(data.classes) <= set(names)
        if not numbered and len(names) == len(data.classes) > 1:
            are_numbers = all(map(is_plain_number, data.classes))
            names = sorted(data.classes, key=_as_number if are_numbers else str)
            logger.info(
                "Note: the module's outputs are taken to be: %s. If their order is another, give "
                "it as model_classes.",
                listed(names),
            )
    _require_a_name_each(config, names, head.out_features)
    return _matches(config, data, names)


def _require_a_name_each(config: ModelOptions, names: Sequence[str], count: int) -> None:
    if len(names) != count:
        raise UserError(
            f"--model_classes has {len(names)} names, and {config.model} has {count} outputs. "
            f"Name each output, in order."
        )


def _as_number(name: str) -> float:
    return float(name.replace(",", "."))


def _matches(config: AdaptConfig, data: Dataset, names: Sequence[str]) -> list[int] | None:
    """Match classes by name. A head is kept if it knows all of them, or most and few others."""
    if data.task == "regression":
        return [0] if len(names) == 1 else None
    rows = class_numbers([(x,) for x in data.classes], names, config.exact_labels)
    known = sum(row != UNKNOWN for row in rows)
    all_numbers = all(name.isdigit() for name in names)  # which may only be placeholders
    if (known == len(rows) and not all_numbers) or 2 * known > max(len(rows), len(names)):
        return rows
    logger.info(
        "Note: %s gets a new head, as its classes (%s) are not those of the labelled data. To keep "
        "its head, name its outputs in order with --model_classes.",
        config.model, listed(names[:5]) + ", ..." * (len(names) > 5),
    )  # fmt: skip
    return None


@torch.no_grad()
def _rearranged(head: Any, rows: list[int]) -> nn.Linear:
    """Put a head's outputs in the data's order. A class that it lacks starts at their mean."""
    weight = torch.cat([head.weight, head.weight.mean(0, keepdim=True)])
    bias = torch.zeros(len(head.weight)) if head.bias is None else head.bias
    bias = torch.cat([bias, bias.mean(0, keepdim=True) - 1])
    new = nn.Linear(head.in_features, len(rows))
    new.load_state_dict({"weight": weight[rows], "bias": bias[rows]})
    return new
