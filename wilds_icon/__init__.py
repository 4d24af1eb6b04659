"""ICON: invariant consistency learning for unsupervised domain adaptation."""

__version__ = "0.1.0"
