"""The settings and the recipes of `train`. Nothing here imports torch."""
