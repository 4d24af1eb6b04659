"""Typed settings in small groups, and the recipes that fill them. Nothing here imports torch."""
