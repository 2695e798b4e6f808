"""Hands the library's events to the `nccl_stub` logger.

This module is imported only with the first event, since `logging` is slow to load.
"""

import functools
import logging

logger = logging.getLogger("nccl_stub")


def log(level: int, text: str) -> None:
    if logger.hasHandlers():
        logger.log(level, "%s", text)
    elif level >= logging.WARNING:
        _print_once(level, text)


@functools.lru_cache(maxsize=256)
def _print_once(level: int, text: str) -> None:
    """With no handler, `logging` writes the bare text to standard error, so the text has to say whose it is."""
    logger.log(level, "nccl-stub: %s", text)
