"""Typed settings, the recipes that fill them, and their limits. Nothing here imports torch."""
