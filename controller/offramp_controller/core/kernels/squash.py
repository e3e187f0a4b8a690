"""Bounds a feature, so that no request can take a network far from where it was trained."""

from offramp_controller.core.kernels import kernel


@kernel.inner
def squash(value: float) -> float:
    """Close to the value near 0, and never beyond ±4."""
    value = min(max(value, -1e9), 1e9)
    return value / (1.0 + 0.25 * abs(value))
