"""SIGHUP, which must not end a node."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def on_hangup(action: Callable[[], object] = lambda: None) -> Iterator[None]:
    """For the main thread. A handler that the program has set is still called."""
    if not hasattr(signal, "SIGHUP"):
        yield
        return

    def handle(*arguments: object) -> None:
        action()
        if callable(before):
            before(*arguments)

    before: object = signal.getsignal(signal.SIGHUP)
    restored = signal.signal(signal.SIGHUP, handle)
    try:
        yield
    finally:
        signal.signal(signal.SIGHUP, restored)
