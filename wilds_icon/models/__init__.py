"""Backbones, the network that joins one to the heads, and the loading of weights."""
