"""Everything that knows WILDS: `train`, the plugin, SwAV, sweeps and submissions."""
