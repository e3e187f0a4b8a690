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

    def score(
        self, service: str, size_bytes: float, deadline_s: float, mean_bytes: float, mean_s: float
    ) -> float:
        """The means are of the sizes and deadlines of all tasks."""
        by_service, by_size, by_urgency = self._weights
        level, size = self._levels.get(service, 0.5), _scaled(size_bytes, self._sizes, mean_bytes)
        urgency = 1.0 - _scaled(deadline_s, self._deadlines, mean_s)
        return min(by_service * level + by_size * size + by_urgency * urgency, 1.0)

    def score_all(
        self,
        services: list[str],
        sizes: list[float],
        deadlines: list[float],
        means: tuple[float, float],
    ) -> list[float]:
        return [
            self.score(service, sizes[index], deadlines[index], means[0], means[1])
            for index, service in enumerate(services)
        ]
