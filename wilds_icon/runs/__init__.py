"""A run's folder: its files, its lock, its checkpoints, and the upgrade of older ones."""
