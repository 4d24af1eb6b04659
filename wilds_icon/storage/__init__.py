"""A run's folder, and how its files are written so that a crash loses nothing."""
