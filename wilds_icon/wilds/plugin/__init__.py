"""Runs ICON within WILDS' own training loop, in a checkout of WILDS or of a fork."""
