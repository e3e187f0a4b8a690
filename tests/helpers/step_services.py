"""Handlers that take parameters or several inputs. Workers import them from here."""

import hashlib
import time
from pathlib import Path

import offramp


def describe(payload, **parameters):
    return repr((payload, sorted(parameters.items()))).encode()


def nap(payload, seconds):
    time.sleep(seconds)
    return payload


def inflate(payload, size):
    return hashlib.shake_128(payload).digest(size)


def combine(*inputs, label="", size=32):
    """Depends on each input, and on their order."""
    return inflate(repr((label, inputs)).encode(), size)


def wait_at(payload, gate):
    """Says that it has started, and returns once the file `gate` exists."""
    Path(f"{gate}.started").touch()
    while not Path(gate).exists():
        time.sleep(0.005)
    return payload


def identify(payload):
    task = offramp.current_task()
    return f"{task.request_id} {task.traceparent}".encode()
