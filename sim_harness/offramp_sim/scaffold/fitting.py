"""Describes a log's values and arrivals in a scenario's terms."""

import math
from statistics import NormalDist
from typing import Any

import numpy as np

from offramp_controller.arrays import Array

# The shares of the sorted values at which one group ends and the next begins. The tail's are small.
_EDGES = np.array([0.02, 0.05, *np.arange(1, 10) / 10, 0.95, 0.98, 0.99, 0.997, 0.999])
_CHECKED_SHARES = (0.02, 0.1, 0.5, 0.9, 0.99)
_FEW_VALUES = 8
_WINDOWS_NEEDED = 20  # to judge how much their counts vary


def rounded(value: float, digits: int = 3) -> float:
    return float(f"{value:.{digits}g}")


def log_normal(values: Array, least: float) -> float | dict[str, float]:
    """With their mean, or a number if they hardly vary. A value up to `least` stands for zero."""
    above = values[values > least]
    values = np.maximum(values, least)
    sigma = round(float(np.log(above).std()), 2) if len(above) else 0.0
    if sigma:
        return {"mean": rounded(values.mean()), "sigma": sigma}
    return rounded(values[0] if len(above) == len(values) else values.mean(), 6)


def distribution(values: Array, least: float) -> Any:
    """A number or a log-normal if one fits; else weighted values, which keep zeros and tails."""
    simple, values = log_normal(values, least), np.sort(np.maximum(values, least))
    mean, sigma = simple.values() if isinstance(simple, dict) else (simple, 0.0)
    scores = np.array(list(map(NormalDist().inv_cdf, _CHECKED_SHARES)))
    fitted = mean * np.exp(sigma * scores - sigma**2 / 2)
    if np.allclose(np.quantile(values, _CHECKED_SHARES), fitted, rtol=0.1, atol=0):
        return simple
    ends = np.flatnonzero(np.diff(values)) + 1
    if len(ends) >= _FEW_VALUES:
        ends = np.append(np.rint(_EDGES * len(values)).astype(int), np.sum(values == least))
    shares: dict[float, float] = {}
    for group in filter(len, np.split(values, np.unique(ends))):
        value = rounded(group.mean())
        shares[value] = shares.get(value, 0.0) + len(group) / len(values)
    return {"values": list(shares), "weights": list(map(rounded, shares.values()))}


def bursts(counts: Array, window_s: float) -> dict[str, Any]:
    """The keys of bursty arrivals, if `counts`, of consecutive windows, vary more than Poisson's.

    In a window of w seconds, a rate that switches between two levels adds to the count's variance
    over its mean 2·λ·v·τ·(1 − (1 − exp(−w/τ))·τ/w). Here λ is the mean rate, v is the rate's
    variance over λ², and τ is how long the rate is remembered. This fits v and τ.
    """
    rate, by_width = counts.mean() / window_s, {}
    while len(counts) >= _WINDOWS_NEEDED:
        by_width[window_s] = counts
        counts, window_s = counts[: len(counts) // 2 * 2].reshape(-1, 2).sum(axis=1), 2 * window_s
    widths_s = np.array(list(by_width))
    excess = np.array([each.var() / max(each.mean(), 1e-9) - 1 for each in by_width.values()])
    noise = np.array([math.sqrt(2 / len(each)) for each in by_width.values()])
    if not np.any(excess > 0.2 + 4 * noise):
        return {}
    memories_s = np.geomspace(widths_s[0] / 4, widths_s[-1], 60)[:, None, None]
    variances = np.geomspace(1e-3, 1e2, 100)[None, :, None]
    ratios = widths_s / memories_s
    modelled = 2 * rate * variances * memories_s * (1 + np.expm1(-ratios) / ratios)
    errors = (np.log1p(modelled) - np.log(np.maximum(1 + excess, 1e-3))) / (0.05 + noise)
    i, j = np.unravel_index((errors**2).sum(axis=2).argmin(), errors.shape[:2])
    memory_s, variance = float(memories_s.flat[i]), float(variances.flat[j])
    # The rarer the bursts, the more skewed is the rate. Poisson's own moments are taken off first.
    each = by_width[widths_s[np.abs(np.log(2 * widths_s / memory_s)).argmin()]]
    mean, second = each.mean(), each.var()
    third = np.mean((each - mean) ** 3) - 3 * second + 2 * mean
    skew = third / max(second - mean, 1e-9) ** 1.5
    share = float(np.clip((1 - skew / math.sqrt(4 + skew**2)) / 2, 0.01, 0.9))
    share = min(share, 0.99 / (1 + variance))  # or the rate between bursts would be negative
    spread = math.sqrt(variance / (share * (1 - share)))  # between the two rates, over λ
    return {
        "pattern": "bursty",
        "burst_factor": rounded(1 + spread / (1 - share * spread)),
        "burst_share": rounded(share, 2),
        "burst_s": rounded(memory_s / (1 - share), 2),
    }
