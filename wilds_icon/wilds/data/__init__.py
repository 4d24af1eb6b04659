"""WILDS' data sets and their views. Importing this folder repairs the `wilds` package."""

from wilds_icon.wilds.repairs import repair_wilds_package

repair_wilds_package()
