"""Changes a logger for a while. The program that calls us keeps its own settings."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def at_level(name: str, level: int) -> Iterator[logging.Logger]:
    """Give a logger this level within the block."""
    logger = logging.getLogger(name)
    before = logger.level
    logger.setLevel(level)
    try:
        yield logger
    finally:
        logger.setLevel(before)


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Hide transformers' progress bars, and its report of each head that is left out."""
    from unittest.mock import patch

    from transformers.utils import logging as theirs

    # Its public switch for the bars would also reset those of huggingface_hub.
    no_bars = patch.object(theirs, "_tqdm_active", False, create=True)
    with at_level("transformers", max(theirs.get_verbosity(), logging.ERROR)), no_bars:
        yield
