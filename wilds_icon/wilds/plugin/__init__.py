"""The adapter for WILDS' own loop: the only code that touches a checkout."""
