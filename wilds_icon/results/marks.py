"""The marks that the WILDS leaderboard puts beside an entry. A submission must declare its own."""

from pathlib import Path

from wilds_icon.settings.layers import dataset_recipes
from wilds_icon.settings.train import TrainConfig

TEST_DOMAIN = "unlabelled data from the test domain"


def marks(config: TrainConfig) -> dict[str, str]:
    """Say for each mark whether it applies to a run, and why."""
    standard = dataset_recipes()[config.dataset].layers[0].values  # WILDS' own settings
    model = "no"
    if config.model != standard["model"]:
        model = f"yes: {config.model}, where WILDS has {standard['model']}"
    uses_test = config.needs_target and config.unlabeled_split == "test_unlabeled"
    return {
        "outside data": _outside_data(config, standard.get("model_kwargs", {})),
        "a non-standard model": model,
        TEST_DOMAIN: "yes: test_unlabeled" if uses_test else "no",
    }


def _outside_data(config: TrainConfig, standard_kwargs: dict[str, object]) -> str:
    """WILDS' own pretrained start does not count. Only the user knows what a file learnt from."""
    found = []
    is_pretrained = config.model_kwargs.get("pretrained")
    if is_pretrained and (config.has_hub_model or not standard_kwargs.get("pretrained")):
        found.append(f"the pretrained weights of {config.model}")
    if config.augmentation == "copy_paste":
        found.append("the masks of copy_paste")
    if found:
        return f"yes: {' and '.join(found)}"
    teacher = config.teacher_model_path if config.needs_teacher else None
    if files := [Path(path).name for path in (config.pretrained_model_path, teacher) if path]:
        return f"only if {' or '.join(dict.fromkeys(files))} learnt from any"
    return "no"
