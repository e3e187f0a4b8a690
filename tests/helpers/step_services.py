"""Handlers that take parameters or several inputs. Workers import them from here."""

import hashlib
import time


def describe(payload, **parameters):
    return repr((payload, sorted(parameters.items()))).encode()


def nap(payload, seconds):
    time.sleep(seconds)
    return payload


def inflate(payload, size):
    return hashlib.shake_128(payload).digest(size)


def combine(*inputs, label=""):
    """Depends on each input, and on their order."""
    return hashlib.sha256(repr((label, inputs)).encode()).digest()
