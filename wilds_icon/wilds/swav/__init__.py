"""Self-supervised pre-training on S and T, with SwAV."""
