"""Waits that Ctrl-C can end on every system."""

from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import TypeVar

T = TypeVar("T")

_WAKE_EVERY_S = 0.25


def next_item(queue: SimpleQueue[T]) -> T:
    """As `queue.get()`, for the main thread.

    Python runs a signal's handler only when that thread wakes, and on Windows no signal wakes it
    from a wait on a lock.
    """
    while True:
        with suppress(Empty):
            return queue.get(timeout=_WAKE_EVERY_S)
