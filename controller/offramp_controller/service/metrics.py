"""The daemon's Prometheus metrics. No label holds a task's or a terminal's name."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate

from prometheus_client import Metric
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    SummaryMetricFamily,
)
from prometheus_client.registry import Collector

from offramp.installs import VERSION
from offramp.v1 import task_pb2
from offramp.v1.operator_pb2 import NodeStatus, StatusResponse
from offramp.words import MASK_REASONS, PLACEMENTS
from offramp_controller.core.site import SiteState
from offramp_controller.core.tasks.totals import OTHER_SERVICE, OUTCOME_WORDS, Histogram
from offramp_controller.service.daemon import Daemon


def labelled(
    family: CounterMetricFamily | GaugeMetricFamily, values: Mapping[tuple[str, ...], float]
) -> Metric:
    for labels, value in values.items():
        family.add_metric(labels, value)
    return family


def histogram(name: str, documentation: str, values: Histogram) -> Metric:
    bounds = [*map(str, values.bounds), "+Inf"]
    buckets = list(zip(bounds, accumulate(map(int, values.counts)), strict=True))
    return HistogramMetricFamily(name, documentation, buckets, values.total)


def _node_families(nodes: Sequence[NodeStatus]) -> Iterator[Metric]:
    for name, documentation, values in (
        ("load_ratio", "A node's queued work over its full load.", [n.load_ratio for n in nodes]),
        ("tasks", "Tasks booked on a node.", [n.tasks for n in nodes]),
        ("available", "1 if a node takes tasks, else 0.", [float(not n.masked) for n in nodes]),
    ):
        yield labelled(
            GaugeMetricFamily(f"offramp_node_{name}", documentation, labels=["node"]),
            {(n.node.name,): value for n, value in zip(nodes, values, strict=True)},
        )
    yield labelled(
        GaugeMetricFamily(
            "offramp_node_masked",
            "Why a node takes no tasks. Absent while it takes them.",
            labels=["node", "reason"],
        ),
        {(n.node.name, MASK_REASONS[n.masked]): 1 for n in nodes if n.masked},
    )


class DaemonMetrics(Collector):
    def __init__(self, daemon: Daemon) -> None:
        self._daemon = daemon
        self._version = VERSION

    def collect(self) -> Iterable[Metric]:
        with self._daemon.locked() as (frontend, now_s):
            status = frontend.status(now_s)
            families = list(self._site_families(status, frontend.site))
        return [*families, *_node_families(status.nodes)]

    def _site_families(self, status: StatusResponse, site: SiteState) -> Iterator[Metric]:
        totals, services = site.totals, [*site.nodes.services, OTHER_SERVICE]
        yield labelled(
            CounterMetricFamily(
                "offramp_tasks", "Tasks by how they ended.", labels=["outcome", "service"]
            ),
            {
                (word, service): totals.outcomes[service][outcome]
                if service in totals.outcomes
                else 0
                for outcome, word in enumerate(OUTCOME_WORDS)
                for service in services
            },
        )
        yield GaugeMetricFamily(
            "offramp_open_tasks", "Decided tasks with no outcome yet.", totals.open_tasks
        )
        yield labelled(
            CounterMetricFamily(
                "offramp_decisions", "Decisions by where the task was sent.", labels=["placement"]
            ),
            {
                (word,): int(totals.decisions[placement])
                for placement, word in PLACEMENTS.items()
                if placement != task_pb2.PLACEMENT_DEFERRED
            },
        )
        yield GaugeMetricFamily(
            "offramp_load_cv",
            "Standard deviation over mean of the live nodes' load ratios, now.",
            status.load_cv,
        )
        yield SummaryMetricFamily(
            "offramp_load_cv_sampled",
            "The load CV, sampled once a heartbeat interval.",
            totals.load_cv_samples,
            totals.load_cv_sum,
        )
        yield histogram(
            "offramp_task_delay_seconds", "Task delay, as terminals report it.", totals.delays_s
        )
        yield CounterMetricFamily(
            "offramp_energy_joules", "Task energy, as terminals report it.", totals.energy_j
        )
        yield histogram(
            "offramp_decision_latency_seconds",
            "Time in the daemon per decision, without any wait for a window.",
            self._daemon.latency_s,
        )
        yield labelled(
            CounterMetricFamily(
                "offramp_masks", "Nodes kept from a task, by reason.", labels=["reason"]
            ),
            {(word,): int(totals.masks[reason]) for reason, word in MASK_REASONS.items()},
        )
        yield CounterMetricFamily(
            "offramp_fallbacks",
            "Decisions that a rule made because the policy failed or chose against the mask.",
            totals.overruled,
        )
        yield CounterMetricFamily(
            "offramp_decision_log_lost_lines",
            "Decisions missing from the decision log because its disk stalled or failed.",
            self._daemon.decision_log.lost_lines if self._daemon.decision_log else 0,
        )
        yield labelled(
            GaugeMetricFamily(
                "offramp_policy_info", "The policy that serves.", labels=["policy", "revision"]
            ),
            {(status.policy, status.policy_revision): 1},
        )
        yield labelled(
            GaugeMetricFamily("offramp_build_info", "The release that runs.", labels=["version"]),
            {(self._version,): 1},
        )
