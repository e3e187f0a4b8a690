"""Policies on identical workloads, with 95% confidence intervals."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from statistics import fmean, stdev
from typing import Any, NamedTuple

from offramp.output import TextTable
from offramp_sim.engine.figures import Figures

COMPARED = (
    "drop_rate",
    "mean_delay_s",
    "p99_delay_s",
    "high_priority_delay_s",
    "energy_j_per_task",
    "load_cv",
    "cost",
    "local_share",
)


class Interval(NamedTuple):
    mean: float
    half_width: float | None  # None from a single seed

    def as_dict(self) -> dict[str, float | None]:
        if self.half_width is None:
            return {"mean": self.mean, "low": None, "high": None}
        low, high = self.mean - self.half_width, self.mean + self.half_width
        return {"mean": self.mean, "low": low, "high": high}

    def excludes(self, value: float) -> bool:
        return self.half_width is not None and abs(self.mean - value) > self.half_width

    def percent_of(self, whole: float) -> "Interval":
        scale = 100 / (abs(whole) or 1.0)
        return Interval(scale * self.mean, scale * (self.half_width or 0.0))

    def text(self, form: str = ".3f") -> str:
        spread = "" if self.half_width is None else f" ± {self.half_width:{form.lstrip('+')}}"
        return f"{self.mean:{form}}{spread}"


def interval(values: Sequence[float]) -> Interval:
    """Student's t interval for the mean."""
    if len(values) < 2:
        return Interval(values[0], None)
    from scipy.special import stdtrit

    critical = float(stdtrit(len(values) - 1, 0.975))
    return Interval(fmean(values), critical * stdev(values) / math.sqrt(len(values)))


def mean_of(values: Sequence[Any]) -> Any:
    """Of numbers, or of dicts key by key. None is left out, and of strings the first is kept."""
    present = [value for value in values if value is not None]
    if not present:
        return None
    if isinstance(present[0], dict):
        return {key: mean_of([value[key] for value in present]) for key in present[0]}
    return present[0] if isinstance(present[0], str) else fmean(present)


class Comparison:
    """`results` holds each policy's figures, seed by seed. Differences are paired by seed."""

    def __init__(self, results: Mapping[str, Sequence[Figures]], baseline: str) -> None:
        self.results = results
        self.baseline = baseline

    def interval(self, policy: str, key: str) -> Interval:
        return interval([getattr(figures, key) for figures in self.results[policy]])

    def difference(self, policy: str, key: str, baseline: str | None = None) -> Interval:
        pairs = zip(self.results[policy], self.results[baseline or self.baseline], strict=True)
        return interval([getattr(own, key) - getattr(base, key) for own, base in pairs])

    def ties(self) -> list[str]:
        """In words: the pairs whose interval for a difference in cost or drop rate includes 0."""
        policies, seeds = list(self.results), len(self.results[self.baseline])
        sentences = []
        for key in ("cost", "drop_rate") if seeds > 1 else ():
            for index, first in enumerate(policies):
                later = policies[index + 1 :]
                if tied := [p for p in later if not self.difference(p, key, first).excludes(0)]:
                    sentences.append(
                        f"By {key.replace('_', ' ')}, {' and '.join(tied)} cannot be told apart "
                        f"from {first} with {seeds} seeds."
                    )
        return sentences

    def averaged(self, policy: str) -> dict[str, Any]:
        runs = self.results[policy]
        averages: dict[str, Any] = mean_of([asdict(figures) for figures in runs])
        if len(runs) > 1:
            hashes = "".join(figures.decisions_sha256 for figures in runs)
            averages["decisions_sha256"] = hashlib.sha256(hashes.encode()).hexdigest()
        return averages

    def as_dict(self) -> dict[str, Any]:
        return {
            "policies": {policy: self.averaged(policy) for policy in self.results},
            "intervals": {
                policy: {key: self.interval(policy, key).as_dict() for key in COMPARED}
                for policy in self.results
            },
            "baseline": self.baseline,
            "differences": {
                policy: {key: self.difference(policy, key).as_dict() for key in COMPARED}
                for policy in self.results
                if policy != self.baseline
            },
        }

    def table(self) -> TextTable:
        header = ["policy", "drop rate", "load CV", "delay (s)", "p99 (s)", "energy (J)", "cost"]
        forms = {
            "drop_rate": ".3f",
            "load_cv": ".2f",
            "mean_delay_s": ".3g",
            "p99_delay_s": ".3g",
            "energy_j_per_task": ".3g",
            "cost": ".3f",
        }
        rows = []
        for policy in self.results:
            row = [policy]
            for key, form in forms.items():
                found = self.interval(policy, key)
                row.append(found.text() if form == ".3f" else f"{found.mean:{form}}")
            is_baseline = policy == self.baseline
            rows.append([*row, "" if is_baseline else self.difference(policy, "cost").text("+.3f")])
        return [*header, f"cost vs {self.baseline}"], rows
