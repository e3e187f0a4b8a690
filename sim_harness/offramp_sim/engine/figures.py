"""The figures of a run, added up chunk by chunk in constant memory."""

import hashlib
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from offramp.errors import OfframpError
from offramp.words import OUTCOMES
from offramp_controller.arrays import Array
from offramp_controller.core.decision.context import LOCAL, REJECT
from offramp_controller.core.enums import Outcome
from offramp_sim.scenario.model import Scenario
from offramp_sim.scenario.site import site_terminals

_PRIORITY_BINS = 4096
_DELAY_BINS_PER_OCTAVE = 2048  # the 99th percentile is right to 0.04%


@dataclass(frozen=True)
class PrintedFigures:
    """By the paper's own formulas, at the moment of each decision."""

    paper: str
    drop_rate: float
    mean_delay_s: float
    energy_j_per_task: float
    terminal_energy_j_per_task: float
    node_energy_j_per_task: float
    cost: float


@dataclass(frozen=True)
class Figures:
    """What happened to the tasks. A dropped task's delay counts as its deadline."""

    tasks: int
    drop_rate: float
    mean_delay_s: float
    p99_delay_s: float
    high_priority_delay_s: float
    energy_j_per_task: float
    terminal_energy_j_per_task: float
    node_energy_j_per_task: float
    load_cv: float
    cost: float
    local_share: float
    tasks_per_window: float | None  # None: the scheduler placed nothing
    share_fairness: float | None  # Jain's index of a window's shares, averaged
    outcomes: dict[str, int]
    refusals: int  # attempts that a node turned away
    fallbacks: int
    violations: int
    decisions_sha256: str
    printed: PrintedFigures
    price_per_task: float = 0.0
    priced_share: float = 0.0  # of the tasks, which cost anything


def delays_s(tasks: Array) -> Array:
    on_time = tasks["outcome"] == Outcome.ON_TIME
    return np.where(on_time, tasks["end_s"] - tasks["arrival_s"], tasks["deadline_s"])


def _ratio(energy_j: Array, local_j: Array) -> Array:
    ratio: Array = np.divide(energy_j, local_j, out=np.zeros(len(local_j)), where=local_j > 0)
    return ratio


class Tally:
    """Adds up arrays of TASK_RECORD."""

    def __init__(self, scenario: Scenario) -> None:
        nodes, terminals = scenario.each_node, site_terminals(scenario)
        self._scenario = scenario
        self._node_j = np.array([node.joules_per_declared_cycle(node.speed_hz) for node in nodes])
        self._terminal_j = np.array(
            [group.joules_per_declared_cycle(hz) for group, hz in terminals]
        )
        self._transmit_w = np.array([group.transmit_power_w for group, _ in terminals])
        self._sums: dict[str, float] = defaultdict(float)
        self._hash = hashlib.sha256()
        self._delay_bins = np.zeros(128 * _DELAY_BINS_PER_OCTAVE, np.int64)
        self._by_priority = np.zeros((2, _PRIORITY_BINS + 1))  # counts, and sums of delay
        self._open_window = (np.zeros(0, np.int64), np.zeros(0))

    def costs(self, tasks: Array) -> Array:
        """Each ended task's realised cost."""
        weights, delay_ratio = self._scenario.weights, delays_s(tasks) / tasks["deadline_s"]
        local_j = self._terminal_j[tasks["terminal"]] * tasks["real_cycles"]
        costs: Array = (
            weights.delay * delay_ratio
            + weights.energy * _ratio(tasks["device_j"] + tasks["server_j"], local_j)
            + weights.drop * (tasks["outcome"] != Outcome.ON_TIME)
            + weights.load * tasks["penalty"]
            + (weights.price or 0.0) * tasks["price"]
            - self._scenario.slack_bonus * tasks["priority"] * (1.0 - delay_ratio)
        )
        return costs

    def add(self, tasks: Array) -> None:
        delays = delays_s(tasks)
        columns = {
            "tasks": np.array(len(tasks)),
            "delay": delays,
            "device": tasks["device_j"],
            "server": tasks["server_j"],
            "cost": self.costs(tasks),
            "price": tasks["price"],
            "priced": tasks["price"] > 0.0,
            "local": tasks["ran_on"] == LOCAL,
            "refusals": tasks["refusals"],
            "fallbacks": tasks["overruled"],
            "violations": tasks["violation"],
            **{word: tasks["outcome"] == outcome for outcome, word in OUTCOMES.items()},
            **self.printed(tasks),
        }
        for name, column in columns.items():
            self._sums[name] += float(column.sum())
        self._hash.update(np.column_stack([tasks["node"], tasks["share"]]).astype("<f8").tobytes())
        self._hash.update(tasks["route"][tasks["route"] > 0].astype("<f8").tobytes())
        octaves = np.clip(np.log2(np.maximum(delays, 1e-30)) + 64, 0, 127)
        np.add.at(self._delay_bins, (octaves * _DELAY_BINS_PER_OCTAVE).astype(np.int64), 1)
        bins = (tasks["priority"] * _PRIORITY_BINS).astype(np.int64)
        self._by_priority[0] += np.bincount(bins, minlength=_PRIORITY_BINS + 1)
        self._by_priority[1] += np.bincount(bins, delays, minlength=_PRIORITY_BINS + 1)
        scheduled = tasks["window"] > 0
        self._add_windows(tasks["window"][scheduled], tasks["share"][scheduled], keep_last=True)

    def printed(self, tasks: Array) -> dict[str, Array]:
        """Each task's figures by the formulas of the scenario's paper."""
        printed, weights = self._scenario.printed, self._scenario.weights
        local, edge = tasks["node"] == LOCAL, tasks["node"] >= 0
        local_j = self._terminal_j[tasks["terminal"]] * tasks["work_cycles"]
        server_j = edge * self._node_j[np.maximum(tasks["node"], 0)] * tasks["work_cycles"]
        if printed.paper == "bilevel":
            share = np.where(local, tasks["used_share"], tasks["share"])
            device_j, server_j = local * local_j * share, server_j * share  # B1, B6
            delay_s = tasks["run_s"] * share + tasks["upload_s"]  # B2; B5 and B7
        else:
            device_j = local * local_j + self._transmit_w[tasks["terminal"]] * tasks["upload_s"]
            delay_s = tasks["upload_s"] + tasks["printed_wait_s"] + tasks["run_s"]  # R15
        rejected = tasks["node"] == REJECT
        delay_s = np.where(rejected, tasks["deadline_s"], delay_s)
        dropped = rejected | (delay_s > tasks["deadline_s"])  # R17
        if printed.paper == "bilevel":
            mix = np.where(local, printed.alpha, printed.beta)
            cost = (1 - mix) * (device_j + server_j) + mix * delay_s  # B3, B8
        else:
            cost = (
                weights.delay * delay_s / tasks["deadline_s"]
                + weights.energy * _ratio(device_j + server_j, local_j)
                + weights.drop * dropped
                + weights.load * tasks["penalty"]
            )
        return {
            "printed dropped": dropped,
            "printed delay": delay_s,
            "printed device": device_j,
            "printed server": server_j,
            "printed cost": cost,
        }

    def _add_windows(self, windows: Array, shares: Array, keep_last: bool) -> None:
        """The last window may go on in the next chunk, so it is kept back until then."""
        windows = np.concatenate([self._open_window[0], windows])
        shares = np.concatenate([self._open_window[1], shares])
        kept = (windows == windows.max(initial=0)) & keep_last
        self._open_window = (windows[kept], shares[kept])
        _, group, counts = np.unique(windows[~kept], return_inverse=True, return_counts=True)
        totals, squares = (np.bincount(group, shares[~kept] ** power) for power in (1, 2))
        self._sums["windows"] += len(counts)
        self._sums["scheduled"] += float(counts.sum())
        self._sums["fairness"] += float((totals**2 / (counts * squares)).sum())

    def _p99_delay_s(self) -> float:
        found = np.searchsorted(np.cumsum(self._delay_bins), 0.99 * self._sums["tasks"])
        return float(2.0 ** ((found + 0.5) / _DELAY_BINS_PER_OCTAVE - 64))

    def _high_priority_delay_s(self) -> float:
        counts, sums = self._by_priority[:, ::-1]
        quarter = self._sums["tasks"] / 4
        taken = np.clip(quarter - (np.cumsum(counts) - counts), 0, counts)
        return float((sums * taken / np.maximum(counts, 1)).sum() / quarter)

    def figures(self, load_cv: float) -> Figures:
        self._add_windows(np.zeros(0, np.int64), np.zeros(0), keep_last=False)
        sums = self._sums
        if not sums["tasks"]:
            raise OfframpError("no task arrived in this run; raise the rate or the duration")
        mean = {name: total / sums["tasks"] for name, total in sums.items()}
        windows = sums["windows"]
        return Figures(
            tasks=int(sums["tasks"]),
            drop_rate=(sums["tasks"] - sums["on_time"]) / sums["tasks"],
            mean_delay_s=mean["delay"],
            p99_delay_s=self._p99_delay_s(),
            high_priority_delay_s=self._high_priority_delay_s(),
            energy_j_per_task=mean["device"] + mean["server"],
            terminal_energy_j_per_task=mean["device"],
            node_energy_j_per_task=mean["server"],
            load_cv=load_cv,
            cost=mean["cost"],
            local_share=mean["local"],
            tasks_per_window=sums["scheduled"] / windows if windows else None,
            share_fairness=sums["fairness"] / windows if windows else None,
            outcomes={word: int(sums[word]) for word in OUTCOMES.values()},
            refusals=int(sums["refusals"]),
            fallbacks=int(sums["fallbacks"]),
            violations=int(sums["violations"]),
            decisions_sha256=self._hash.hexdigest(),
            printed=PrintedFigures(
                paper=self._scenario.printed.paper,
                drop_rate=mean["printed dropped"],
                mean_delay_s=mean["printed delay"],
                energy_j_per_task=mean["printed device"] + mean["printed server"],
                terminal_energy_j_per_task=mean["printed device"],
                node_energy_j_per_task=mean["printed server"],
                cost=mean["printed cost"],
            ),
            price_per_task=mean["price"],
            priced_share=mean["priced"],
        )
