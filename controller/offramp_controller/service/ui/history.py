"""The daemon's counters over the last minutes, by the wall clock, whether or not anyone looks."""

from collections import Counter, deque
from typing import NamedTuple, Self

from offramp.words import MASK_REASONS
from offramp_controller.core.enums import Outcome
from offramp_controller.core.tasks.totals import UNREPORTED
from offramp_controller.service.daemon import Daemon

SAMPLE_S = 1.0
RECENT_S = 60.0  # that the page's figures cover
CHARTED_S = 300.0
_SMOOTHED_S = 10.0  # that one point of a chart covers


class Counts(NamedTuple):
    """Since the controller started, or between two times. `span_s` is the time, or the length."""

    span_s: float
    outcomes: Counter[str]
    refusals: Counter[str]
    service_tasks: Counter[str]  # that were reported
    service_drops: Counter[str]
    node_misses: Counter[str]
    faults: Counter[str]  # of the daemon itself
    load_cv_sum: float
    load_cv_samples: int

    @classmethod
    def read(cls, daemon: Daemon, wall_s: float) -> Self:
        """Call it under the daemon's lock."""
        totals = daemon.frontend.site.totals
        tasks = {name: sum(c) - c[Outcome.UNSPECIFIED] for name, c in totals.outcomes.items()}
        return cls(
            wall_s,
            Counter(totals.by_outcome()),
            Counter({word: int(totals.refusals[reason]) for reason, word in MASK_REASONS.items()}),
            Counter(tasks),
            Counter(
                {name: tasks[name] - c[Outcome.ON_TIME] for name, c in totals.outcomes.items()}
            ),
            Counter({name: c.misses for name, c in daemon.node_counts().items() if c.misses}),
            Counter(
                fallbacks=totals.overruled,
                shed_calls=sum(daemon.queue.shed.values()),
                lost_lines=daemon.lost_lines,
                failed_reloads=daemon.reloads["failed"],
                failed_writes=daemon.state_write_failures,
            ),
            totals.load_cv_sum,
            totals.load_cv_samples,
        )

    def since(self, earlier: "Counts") -> "Counts":
        return Counts._make(now - then for now, then in zip(self, earlier, strict=True))  # type: ignore[operator]

    @property
    def reported(self) -> int:
        return self.outcomes.total() - self.outcomes[UNREPORTED]

    @property
    def drops(self) -> int:
        return self.reported - self.outcomes["on_time"]

    @property
    def drop_rate(self) -> float | None:
        return self.drops / self.reported if self.reported else None

    @property
    def load_cv(self) -> float | None:
        return self.load_cv_sum / self.load_cv_samples if self.load_cv_samples else None


class Point(NamedTuple):
    wall_s: float
    drop_rate: float | None
    load_cv: float | None


class History:
    """It starts from counters that are all 0."""

    def __init__(self, wall_s: float) -> None:
        self.points: deque[Point] = deque(maxlen=round(CHARTED_S / SAMPLE_S))
        start = Counts._make([wall_s, *[Counter() for _ in range(6)], 0.0, 0])
        self._samples = deque([start], maxlen=round(RECENT_S / SAMPLE_S))

    def add(self, counts: Counts) -> None:
        first = -min(round(_SMOOTHED_S / SAMPLE_S), len(self._samples))
        span = counts.since(self._samples[first])
        drop_rate, load_cv = (x and round(x, 4) for x in (span.drop_rate, span.load_cv))
        self.points.append(Point(counts.span_s, drop_rate, load_cv))
        self._samples.append(counts)

    def recent(self, counts: Counts) -> Counts:
        return counts.since(self._samples[0])
