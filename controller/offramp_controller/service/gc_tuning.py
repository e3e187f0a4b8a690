"""Keeps the garbage collector's pauses short, in a process that must answer on time."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

# What a batch holds should die young, and a full collection walks every remembered task.
_THRESHOLDS = 5000, 1, 10


@contextmanager
def short_pauses() -> Iterator[None]:
    """Enter it once all is loaded: else each full collection walks every object loaded."""
    usual = gc.get_threshold()
    gc.freeze()
    gc.set_threshold(*_THRESHOLDS)
    try:
        yield
    finally:
        gc.set_threshold(*usual)
        gc.unfreeze()
