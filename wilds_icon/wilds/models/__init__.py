"""The models that WILDS names, and the layouts of their checkpoints."""
