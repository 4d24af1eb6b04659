"""Models that put images and texts in one space, such as SigLIP and CLIP."""

from collections.abc import Sequence

import torch
from torch import Tensor

from wilds_icon.data.modality import Description
from wilds_icon.models import hub
from wilds_icon.runtime.overrides import quiet_transformers

KINDS = ("clip", "siglip")
PROMPTS = ("{}", "a photo of a {}.", "this is an image of {}.")


def is_joint(description: Description) -> bool:
    """Say whether a backbone's description is that of such a model."""
    is_whole = description.get("library") == "transformers" and "head_layer" not in description
    return is_whole and description["config"].get("model_type") in KINDS


@torch.no_grad()
def embed_names(name: str, words: Sequence[str]) -> Tensor:
    """Embed each class's words, in the space of the output of the model's image tower."""
    from transformers import AutoModel, AutoTokenizer

    with hub.fetching(name), quiet_transformers():
        model = hub.load_transformers(AutoModel, name, pretrained=True)[0].eval()
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    longest = model.config.text_config.max_position_embeddings
    embeddings = []
    for word in words:
        texts = [prompt.format(word) for prompt in PROMPTS]
        # SigLIP reads the last place of a text, and so needs the padding that it was trained with.
        tokens = tokenizer(texts, padding="max_length", max_length=longest, truncation=True)
        found = model.text_model(torch.tensor(tokens["input_ids"])).pooler_output
        found = model.text_projection(found) if hasattr(model, "text_projection") else found
        embeddings.append(torch.nn.functional.normalize(found, dim=1).mean(0))
    names = torch.stack(embeddings)
    # CLIP projects the tower's output. Its transpose brings the names to where that output lies.
    return names @ model.visual_projection.weight if hasattr(model, "visual_projection") else names
