"""Types for numpy arrays, which are used around the core but never in it."""

from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]


def record(floats: str, ints: str = "") -> np.dtype[np.void]:
    """A structured type with the named 64-bit fields."""
    return np.dtype(
        [(name, np.float64) for name in floats.split()]
        + [(name, np.int64) for name in ints.split()],
        align=True,
    )
