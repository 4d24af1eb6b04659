"""Data sets, their weak and strong views, and the loaders that batch them."""

from wilds_icon.repairs import repair_wilds_package

repair_wilds_package()
