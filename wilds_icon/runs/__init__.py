"""The stages of each kind of run in order: the model of S alone, adapting, and judging."""
