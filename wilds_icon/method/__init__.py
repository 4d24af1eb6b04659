"""ICON itself: tensors in, named terms out. Nothing here knows of a loop or a data set."""
