"""Data sets, their labels, and the batches that are drawn from them."""
