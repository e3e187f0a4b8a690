"""The daemon's Prometheus metrics. No label holds a task's or a terminal's name."""

import math
from collections.abc import Iterable, Iterator, Mapping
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
from offramp.words import MASK_REASONS, PLACEMENTS
from offramp_controller.core.decision.mask import REFUSALS
from offramp_controller.core.enums import MaskReason
from offramp_controller.core.nodes.load import NodeLoad, load_cv
from offramp_controller.core.tasks.totals import OTHER_SERVICE, OUTCOME_WORDS, Histogram, Totals
from offramp_controller.policies import NamedPolicy
from offramp_controller.service.daemon import Daemon
from offramp_controller.service.frontend import Frontend
from offramp_controller.service.recorder import NO_COUNTS

_NODE_MASKS = (*REFUSALS, MaskReason.PRICE)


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


def _copy_of_histogram(values: Histogram) -> Histogram:
    copy = Histogram(values.bounds)
    copy.counts, copy.total = values.counts[:], values.total
    return copy


def _copy_of_totals(totals: Totals) -> Totals:
    copy = Totals()
    copy.outcomes = {service: counts[:] for service, counts in totals.outcomes.items()}
    copy.decisions, copy.masks = totals.decisions[:], totals.masks[:]
    copy.refusals, copy.delays_s = totals.refusals[:], _copy_of_histogram(totals.delays_s)
    copy.energy_j, copy.overruled = totals.energy_j, totals.overruled
    copy.load_cv_sum, copy.load_cv_samples = totals.load_cv_sum, totals.load_cv_samples
    copy.open_tasks = totals.open_tasks
    return copy


def _node_families(nodes: list[NodeLoad]) -> Iterator[Metric]:
    yield GaugeMetricFamily(
        "offramp_load_cv",
        "Standard deviation over mean of the live nodes' load ratios, now.",
        load_cv(nodes),
    )
    for name, documentation, values in (
        ("load_ratio", "A node's queued work over its full load.", [n.load_ratio for n in nodes]),
        ("tasks", "Tasks booked on a node.", [float(n.tasks) for n in nodes]),
        ("available", "1 if a node takes tasks, else 0.", [float(not n.masked) for n in nodes]),
    ):
        yield labelled(
            GaugeMetricFamily(f"offramp_node_{name}", documentation, labels=["node"]),
            {(n.spec.name,): value for n, value in zip(nodes, values, strict=True)},
        )
    yield labelled(
        GaugeMetricFamily(
            "offramp_node_masked",
            "Why a node takes no tasks. Absent while it takes them.",
            labels=["node", "reason"],
        ),
        {(n.spec.name, MASK_REASONS[n.masked]): 1 for n in nodes if n.masked},
    )


def _node_count_families(counts: Mapping[str, tuple[int, float, int]]) -> Iterator[Metric]:
    """A summary, since a histogram's buckets would be a dozen more series for each node."""
    run_times = SummaryMetricFamily(
        "offramp_node_run_seconds", "The time on a core of a node's finished runs.", labels=["node"]
    )
    misses = CounterMetricFamily(
        "offramp_node_misses", "Tasks that missed their deadline on a node.", labels=["node"]
    )
    for name, (runs, run_s, missed) in counts.items():
        run_times.add_metric([name], runs, run_s)
        misses.add_metric([name], missed)
    yield from (run_times, misses)


def _spending_families(spent: float, left: float) -> Iterator[Metric]:
    yield CounterMetricFamily("offramp_spent", "What nodes with a price have cost.", spent)
    yield labelled(
        GaugeMetricFamily(
            "offramp_budget_left", "Of this period's budget. Absent with none.", labels=[]
        ),
        {(): max(left, 0.0)} if left < math.inf else {},
    )


class DaemonMetrics(Collector):
    def __init__(self, daemon: Daemon) -> None:
        self._daemon = daemon
        self._epoch, self._most_spent = "", 0.0

    def _spent(self, frontend: Frontend) -> float:
        """The most so far: a charge that is corrected downwards would look like a restart."""
        if frontend.epoch != self._epoch:
            self._epoch, self._most_spent = frontend.epoch, 0.0
        self._most_spent = max(self._most_spent, frontend.site.spending.total)
        return self._most_spent

    def collect(self) -> Iterable[Metric]:
        """Copies under the daemon's lock, and builds the families outside it."""
        with self._daemon.locked() as (frontend, now_s):
            nodes, policy = frontend.controller.snapshot(now_s), frontend.policy
            totals = _copy_of_totals(frontend.site.totals)
            services = [*frontend.site.nodes.services, OTHER_SERVICE]
            latency_s = _copy_of_histogram(self._daemon.latency_s)
            held = frontend.controller.held_tasks
            spent, budget_left = self._spent(frontend), frontend.site.spending.left(now_s)
            counted, counts = self._daemon.node_counts(), {}
            for name in frontend.site.nodes.by_name:
                own = counted.get(name, NO_COUNTS)
                counts[name] = own.runs, own.run_s, own.misses
        return [
            GaugeMetricFamily("offramp_held_tasks", "Tasks that wait for a server's slot.", held),
            *self._site_families(totals, services),
            *self._daemon_families(latency_s, policy),
            *_node_families(nodes),
            *_node_count_families(counts),
            *_spending_families(spent, budget_left),
        ]

    def _site_families(self, totals: Totals, services: list[str]) -> Iterator[Metric]:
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
        yield labelled(
            CounterMetricFamily(
                "offramp_masks", "Nodes kept from a task, by reason.", labels=["reason"]
            ),
            {(MASK_REASONS[reason],): int(totals.masks[reason]) for reason in _NODE_MASKS},
        )
        yield labelled(
            CounterMetricFamily(
                "offramp_refusals", "Tasks given no place, by reason.", labels=["reason"]
            ),
            {(MASK_REASONS[reason],): int(totals.refusals[reason]) for reason in REFUSALS},
        )
        yield CounterMetricFamily(
            "offramp_fallbacks",
            "Decisions that a rule made because the policy failed or chose against the mask.",
            totals.overruled,
        )

    def _daemon_families(self, latency_s: Histogram, policy: NamedPolicy) -> Iterator[Metric]:
        yield histogram(
            "offramp_decision_latency_seconds",
            "Time in the daemon per decision, without any wait for a window.",
            latency_s,
        )
        yield labelled(
            CounterMetricFamily(
                "offramp_shed_calls",
                "Terminals' calls that the daemon was too busy to answer, by reason.",
                labels=["reason"],
            ),
            {(reason,): calls for reason, calls in self._daemon.queue.shed.items()},
        )
        yield CounterMetricFamily(
            "offramp_decision_log_lost_lines",
            "Lines missing from the decision or outcome log because its disk stalled or failed.",
            self._daemon.lost_lines,
        )
        yield labelled(
            CounterMetricFamily(
                "offramp_reloads", "Reloads of the configuration, by result.", labels=["result"]
            ),
            {(result,): reloads for result, reloads in self._daemon.reloads.items()},
        )
        yield CounterMetricFamily(
            "offramp_state_write_failures",
            "Times that the state file could not be written.",
            self._daemon.state_write_failures,
        )
        yield labelled(
            GaugeMetricFamily(
                "offramp_policy_info", "The policy that serves.", labels=["policy", "revision"]
            ),
            {(policy.name, policy.revision): 1},
        )
        yield labelled(
            GaugeMetricFamily("offramp_build_info", "The release that runs.", labels=["version"]),
            {(VERSION,): 1},
        )
