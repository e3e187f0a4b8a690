"""What the harness's terminals have seen so far, as Prometheus metrics."""

import threading
from collections import Counter
from collections.abc import Iterable, Sequence

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from offramp.words import OUTCOMES
from offramp_controller.core.tasks.totals import DELAY_BOUNDS_S, Histogram
from offramp_controller.service.daemon import LATENCY_BOUNDS_S
from offramp_controller.service.metrics import histogram, labelled
from offramp_sim.engine.reports import Round


class HarnessMetrics(Collector):
    """Times are as on the wire, so that they compare with the daemon's."""

    def __init__(self, services: Sequence[str]) -> None:
        self._services = services
        self._lock = threading.Lock()
        self._outcomes: Counter[tuple[str, str]] = Counter()
        self._delays_s = Histogram(DELAY_BOUNDS_S)
        self._calls_s = Histogram(LATENCY_BOUNDS_S)
        self._energy_j = self._load_cv = 0.0

    def add_round(self, gathered: Round, speed: float, load_cv: float) -> None:
        with self._lock:
            self._load_cv = load_cv
            for report in gathered.reports.reports:
                self._energy_j += report.energy_j
                if not report.is_step:
                    self._outcomes[OUTCOMES[report.outcome], report.service] += 1
                    self._delays_s.observe(report.delay_s / speed)

    def add_call(self, duration_s: float, tasks: int) -> None:
        with self._lock:
            self._calls_s.observe(duration_s, tasks)

    def collect(self) -> Iterable[Metric]:
        with self._lock:
            return self._families()

    def _families(self) -> list[Metric]:
        outcomes, delays_s, calls_s = self._outcomes, self._delays_s, self._calls_s
        tasks = CounterMetricFamily(
            "offramp_harness_tasks", "Tasks by how they ended.", labels=["outcome", "service"]
        )
        return [
            labelled(
                tasks, {(o, s): outcomes[o, s] for o in OUTCOMES.values() for s in self._services}
            ),
            histogram("offramp_harness_task_delay_seconds", "Task delay.", delays_s),
            histogram(
                "offramp_harness_decide_seconds", "The call that decided each task.", calls_s
            ),
            CounterMetricFamily("offramp_harness_energy_joules", "Task energy.", self._energy_j),
            GaugeMetricFamily(
                "offramp_harness_load_cv", "The true load CV, averaged so far.", self._load_cv
            ),
        ]
