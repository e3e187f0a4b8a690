"""The priority of a task whose request gives none (R7)."""

from offramp_controller.settings import PriorityScore


def _scaled(value: float, given: tuple[float, float] | None, mean: float) -> float:
    low, high = (0.0, 2.0 * mean) if given is None else given
    return min(max((value - low) / (high - low), 0.0), 1.0) if high > low else 0.5


class PriorityScorer:
    def __init__(self, score: PriorityScore) -> None:
        self._weights = score.service, score.size, score.urgency
        self._levels = score.levels
        self._sizes = score.size_range_bytes
        self._deadlines = score.deadline_range_s
        # Of all tasks. They scale a term whose range is not set.
        self.mean_size_bytes = self.mean_deadline_s = 0.0

    def score(self, service: str, size_bytes: float, deadline_s: float) -> float:
        by_service, by_size, by_urgency = self._weights
        level = self._levels.get(service, 0.5)
        size = _scaled(size_bytes, self._sizes, self.mean_size_bytes or size_bytes)
        urgency = 1.0 - _scaled(deadline_s, self._deadlines, self.mean_deadline_s or deadline_s)
        return min(by_service * level + by_size * size + by_urgency * urgency, 1.0)
