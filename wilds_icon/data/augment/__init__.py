"""The plain, weak and strong views of each kind of input."""
