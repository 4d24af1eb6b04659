"""From files or a WILDS data set to a `Shift`, and from a `Shift` to batches."""
