"""Keeps the garbage collector's pauses short, in a process that must answer on time."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def prompt() -> Iterator[None]:
    """Enter it once all is loaded: else each full collection walks every object of numba's."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
