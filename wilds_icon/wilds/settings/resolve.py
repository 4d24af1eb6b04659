"""Reads `train`'s recipes, and resolves them and the user's flags into a config.

A flag beats a recipe, and a recipe beats WILDS' default. Each data set has a recipe, and
`algorithms.toml` has a preset for each algorithm.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

from wilds_icon.config.recipes import Layer, Recipe, command_recipe, merge, modern_layers
from wilds_icon.errors import UserError, require_choice
from wilds_icon.wilds.settings import limits
from wilds_icon.wilds.settings.train import ALIASES, TrainConfig, uses_objective

# WILDS' arguments for each schedule.
SCHEDULER_DEFAULTS: Mapping[str | None, dict[str, Any]] = {
    "StepLR": {"step_size": 1},
    "linear_schedule_with_warmup": {"num_warmup_steps": 0},
    "cosine_schedule_with_warmup": {"num_warmup_steps": 0},
}
# A fork's data set may name its metrics otherwise, so here the checkout beats a recipe.
CHECKOUT_DECIDES = ("val_metric", "val_metric_decreasing")
FOLDER = Path(__file__).parent


@dataclass(frozen=True)
class Leaderboard:
    """A data set's official replicates and metrics. The first metric ranks the entries.

    `published` has the paper's mean and standard deviation on `test`, for each algorithm.
    """

    seeds: Sequence[int] = (0, 1, 2)
    folds: Sequence[str] = ()
    metrics: Sequence[str] = ()
    published: Mapping[str, Sequence[float]] = field(default_factory=dict)
    percent: bool = True

    @property
    def replicates(self) -> list[str]:
        """The seeds or folds as file names spell them, such as "seed:0"."""
        return [f"fold:{x}" for x in self.folds] or [f"seed:{x}" for x in self.seeds]


@dataclass(frozen=True)
class TrainRecipe(Recipe):
    """A recipe of `train`. Its layers may also depend on whether a run starts from SwAV.

    `folders` are those that the data set has in `--root_dir`.
    """

    leaderboard: Leaderboard = Leaderboard()
    folders: Sequence[str] = ()

    def __post_init__(self) -> None:
        if isinstance(self.leaderboard, dict):  # as the file has it
            object.__setattr__(self, "leaderboard", Leaderboard(**self.leaderboard))

    def missing_folders(self, root: Path) -> list[str]:
        """List the data set's folders that are not in `root`, or are not whole."""
        return [name for name in self.folders if not any((root / name).glob("RELEASE_v*.txt"))]

    def applying(self, flags: Mapping[str, Any]) -> list[Layer]:
        weights = flags.get("pretrained_model_path")
        # WILDS' Noisy Student commands name the teacher twice, to start the student from it.
        from_swav = weights is not None and weights != flags.get("teacher_model_path")
        return super().applying({**flags, "swav": from_swav})


@cache
def shared_recipe(name: str) -> TrainRecipe:
    """Read `algorithms`, `other_datasets` or `search`, which serve several data sets."""
    return TrainRecipe.read(FOLDER / f"{name}.toml")


@cache
def dataset_recipes() -> Mapping[str, TrainRecipe]:
    """Read the recipe of each data set that has one, by name."""
    paths = sorted((FOLDER / "datasets").glob("*.toml"))
    return {path.stem: TrainRecipe.read(path) for path in paths}


def resolve(flags: Mapping[str, Any], checkout: Mapping[str, Any] | None = None) -> TrainConfig:
    """Resolve the flags that the user gave, keyed by name.

    In the WILDS loop `checkout` is what the checkout makes of the same flags. Its own algorithms
    take their defaults from there alone.
    """
    if checkout is not None and not uses_objective(flags["algorithm"], "wilds"):
        limits.check_checkout_algorithm(flags)
        config = TrainConfig.from_flags(merge([checkout, flags]))
        limits.check_model(config)
        return config

    flags = with_recipes_model(flags)
    if checkout is None and names_other_model(flags):
        flags = with_hub_model(flags)
    layers = recipe_layers(flags, checkout)
    for layer in layers:
        if layer.error and not flags.get("eval_only"):
            raise UserError(layer.error)
    defaults = [layer.values for layer in layers]
    limits.check_objective_run(flags, merge(defaults))
    if checkout is None:
        limits.check_splits(flags, dataset_recipes()[flags["dataset"]].choices)
    else:
        defaults = [checkout, *defaults, {name: checkout[name] for name in CHECKOUT_DECIDES}]
    values = merge([*defaults, canonical(flags)])
    implied = SCHEDULER_DEFAULTS.get(values.get("scheduler"), {})
    config = TrainConfig.from_flags(merge([{"scheduler_kwargs": implied}, values]))
    limits.check_config(config)
    limits.check_model(config)
    return config


def with_recipes_model(flags: Mapping[str, Any]) -> Mapping[str, Any]:
    """Fill in the backbone of `--recipe modern`, which a checkout must know before it parses."""
    if flags.get("recipe") != "modern":
        return flags
    return {"model": merge(layer.values for layer in recipe_layers(flags))["model"], **flags}


def names_other_model(flags: Mapping[str, Any]) -> bool:
    """Say whether `--model` is given, and is none of WILDS' names."""
    return flags.get("model") not in (None, *limits.BUILTIN_MODELS, *limits.CHECKOUT_MODELS)


def with_hub_model(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Mark `--model` as timm's or Hugging Face's, and as pretrained unless the user says not."""
    kwargs = {"pretrained": True} | flags.get("model_kwargs", {})
    if len(kwargs) > 1:
        raise UserError(
            f"{flags['model']} is not one of WILDS' models, so its --model_kwargs can only be "
            f"pretrained=True or pretrained=False."
        )
    return {**flags, "hub_model": True, "own_preprocessing": True, "model_kwargs": kwargs}


def recipe_layers(
    flags: Mapping[str, Any], checkout: Mapping[str, Any] | None = None
) -> list[Layer]:
    """List the layers that apply to a run of our objective, in order, with `icon_*` names."""
    if flags.get("recipe") == "robust":
        return _robust_layers(flags, checkout)
    if flags.get("recipe") == "modern":
        return _modern_layers(flags)
    if checkout is not None and flags["dataset"] not in dataset_recipes():
        return _layers_of_another_dataset(flags, checkout)
    advice = "A WILDS checkout has more, with --wilds_dir."
    require_choice("dataset", flags["dataset"], dataset_recipes(), advice)
    require_choice("algorithm", flags["algorithm"], limits.ALGORITHMS, advice)
    recipe = dataset_recipes()[flags["dataset"]]
    if "recipe" in flags and "recipe" in recipe.choices:
        advice = f"{flags['dataset']} has no other."
        require_choice("recipe", flags["recipe"], recipe.choices["recipe"], advice)
    layers = shared_recipe("algorithms").applying(flags) + recipe.applying(flags)
    return [replace(layer, values=canonical(layer.values)) for layer in layers]


def _robust_layers(flags: Mapping[str, Any], checkout: Mapping[str, Any] | None) -> list[Layer]:
    """Lay `--recipe robust` over the paper's layers, whose notices then do not apply."""
    recipe = dataset_recipes().get(flags["dataset"])
    own = [x for x in (recipe.applying(flags) if recipe else ()) if "recipe" in x.when]
    as_paper = {**merge(layer.values for layer in own), **flags, "recipe": "paper"}
    paper = recipe_layers(as_paper, checkout)
    if merge(layer.values for layer in paper).get("loss_function") != "cross_entropy":
        raise UserError(
            f"--recipe robust needs one class for each sample, which {flags['dataset']} does not "
            f"have. Use --recipe paper."
        )
    quiet = [replace(layer, notice=None) for layer in paper]
    return [*quiet, *own, *command_recipe("robust").applying({"command": "train"})]


def _modern_layers(flags: Mapping[str, Any]) -> list[Layer]:
    """Lay `--recipe modern` over the paper's layers, whose notices then do not apply."""
    advice = "--recipe modern has settings for these alone."
    require_choice("dataset", flags["dataset"], command_recipe("modern").choices["dataset"], advice)
    paper = recipe_layers({**flags, "recipe": "paper", "pretrained_model_path": None})
    kind = "text" if merge(layer.values for layer in paper)["transform"] == "bert" else "image"
    modern = modern_layers({**flags, "command": "train", "input": kind})
    return [replace(layer, notice=None) for layer in paper] + modern


def _layers_of_another_dataset(
    flags: Mapping[str, Any], checkout: Mapping[str, Any]
) -> list[Layer]:
    """Build the layers for a data set with no recipe, from the checkout's own defaults."""
    limits.check_task(checkout)
    own = {name: value for name, value in checkout.items() if value is not None}
    own.pop("frac", None)
    own.setdefault("unlabeled_batch_size", own["batch_size"])
    own["additional_train_transform"] = own.get("additional_train_transform") or "randaugment"
    defaults = Layer(canonical(own), "wilds")
    return [
        *shared_recipe("algorithms").applying(flags),
        defaults,
        *shared_recipe("other_datasets").applying({**own, **flags}),
    ]


def notices(flags: Mapping[str, Any], config: TrainConfig | None = None) -> list[str]:
    """List what the recipe has to tell its user."""
    layers = recipe_layers(flags, config.to_flags() if config else None)
    found = [layer.notice for layer in layers if layer.notice]
    if config and config.icon and config.icon.single_view and config.algorithm == "FixMatch":
        found.append(f"{config.dataset} has one view, so FixMatch is Pseudo-Label with no ramp.")
    return found


def canonical(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Respell WILDS' names for the method's settings as `icon_*`."""
    for alias, name in ALIASES.items():
        if alias in flags and flags.get(name, flags[alias]) != flags[alias]:
            raise UserError(f"--{alias} and --{name} are the same setting. Give only one.")
    respelt = {ALIASES.get(name, name): value for name, value in flags.items()}
    if respelt.get("noisystudent_add_dropout") is False:
        respelt["icon_dropout"] = 0.0
    return respelt
