"""A `train` run in either loop: its stages, its folder and its summary."""
