"""Derives a scenario from a request log, and keeps a list of what it had to guess."""

import math
import shlex
from collections.abc import Mapping
from typing import Any

import numpy as np

from offramp import units
from offramp.errors import OfframpError
from offramp_controller.arrays import Array
from offramp_controller.core import limits
from offramp_sim.scaffold.commented_toml import with_unit
from offramp_sim.scaffold.fitting import bursts, distribution, log_normal, rounded
from offramp_sim.scaffold.log_profile import LogProfile, means_by
from offramp_sim.scenario.distributions import Distribution
from offramp_sim.traces.fields import names_column
from offramp_sim.traces.request_log import RequestLog
from offramp_sim.traces.tasks import LOCAL_WORD, OTHER_WORD, declared_cycles, work_field
from offramp_sim.traces.trace import is_coarse

# Names that leave no doubt about the field. Its own name is tried first.
LIKELY_COLUMNS = {
    field: names.split()
    for field, names in {
        "time": "timestamp @timestamp datetime arrival_time arrival generation_time received"
        " received_at submit_time start_time start started_at start_timestamp created_at ts date",
        "start": "start_time started_at start_timestamp",
        "end": "end_time end_timestamp ended_at finish_time finished_at completed_at",
        "size": "size_bytes input_size task_size request_size payload_size request_bytes",
        "work": "cycles cpu_cycles",
        "run_time": "cpu_time execution_time exec_time processing_time service_time duration",
        "deadline": "ddl timeout slo",
        "service": "endpoint function model operation application app",
        "terminal": "client device camera sensor src_name user",
        "node": "server backend upstream worker",
    }.items()
}
# These may mean something else, such as the reply's size, or the host that a request names.
_DOUBTFUL_COLUMNS = {
    "size": "bytes payload input",
    "run_time": "elapsed latency response_time",
    "terminal": "source",
    "node": "host",
}

_NODE_HZ, _TERMINAL_HZ, _UPLINK_BITS_PER_S = 3e9, 1e9, 100e6
_SIZE_BYTES, _WORK_CYCLES = 100e3, 100e6
_NODES, _TERMINALS = 3, 10
_BUSY_SHARE = 0.8
_MAX_SLOTS = 1e6


class DerivedScenario:
    """`site` is the scenario's data. `guesses` explain each guess, and `guessed` has their keys."""

    def __init__(
        self,
        log: RequestLog,
        profile: LogProfile,
        given: Mapping[str, str],
        deadlines_s: Mapping[str, float],
    ) -> None:
        if log.duration_s <= 0:
            raise OfframpError(f"{log.path} needs rows at different times, to give a rate")
        self.guesses: list[str] = []
        self.guessed: set[str] = set()
        self._log, self._profile, self._given = log, profile, given
        self._work_field = work_field(log, given)
        self.site = self._site(deadlines_s)

    def _guess(self, text: str, *keys: str) -> None:
        self.guesses.append(text)
        self.guessed.update(keys)

    def _columns(self) -> dict[str, str]:
        """The scenario's `trace.map`: the column of each field in this log."""
        found, columns = self._log.columns, dict(self._given)
        for field in found.sources:
            if field not in columns and (spec := found.spec(field)):
                columns[field] = spec
                self._guess(f"The {field} is in the column {found.name(field)!r}.")
        for field, names in _DOUBTFUL_COLUMNS.items():
            doubtful = (c for c in found.unread for n in names.split() if names_column(field, n, c))
            if field not in (*self._log.fields, *columns) and (name := next(doubtful, None)):
                flag = shlex.quote(f"{field}={name}")
                self._guess(f"{name!r} is not the {field}. If it is, give --map {flag}.")
        return columns

    def _ties(self, deadline_s: float) -> dict[str, str]:
        """Ties at whole seconds or minutes come from the clock, and seldom from the tasks."""
        if not is_coarse(step_s := self._log.tied_step_s, deadline_s):
            return {}
        steps = f"The times go in steps of {with_unit(step_s, units.TIME)}, which is too coarse for"
        if step_s not in (1, 60):
            self._guess(f"{steps} the deadlines, unless tasks do coincide. --spread spreads them.")
            return {}
        self._guess(f"{steps} the deadlines, so tasks are spread over each step.", "trace.ties")
        return {"ties": "spread"}

    def _sizes(self) -> Array:
        if "size" in self._profile.sample:
            return self._profile.sample["size"]
        self._guess(f"Tasks are {with_unit(_SIZE_BYTES, units.SIZE)}.", "tasks.size_bytes")
        return np.full(len(self._profile.sample["time"]), _SIZE_BYTES)

    def _work_and_speeds(self) -> tuple[Array, Array]:
        """The work of the sample's tasks, and the speed of each place."""
        profile, field, usual = self._profile, self._work_field, with_unit(_NODE_HZ, units.SPEED)
        sample = profile.sample
        if field == "run_time":
            self._guess(
                f"The middle node runs at {usual}, and run times give the rest. "
                "Any other figure would change only the unit of work."
            )
            speeds_hz = np.array([rounded(_NODE_HZ * s) for s in profile.relative_speeds()])
            return np.maximum(sample[field] * speeds_hz[sample["node"]], 1.0), speeds_hz
        if field:
            work = declared_cycles(sample, field)
        else:
            work = np.full(len(sample["time"]), _WORK_CYCLES)
            self._guess(f"Tasks take {with_unit(_WORK_CYCLES, units.WORK)}.", "tasks.work_cycles")
        if "run_time" in sample:
            return work, np.array([rounded(hz) for hz in profile.measured_speeds_hz(work)])
        needed_hz = 3 * np.median(work / sample["deadline"]) if "deadline" in sample else 0.0
        speeds_hz = np.full(len(profile.places), rounded(max(_NODE_HZ, needed_hz), 2))
        text = f"Nodes run at {with_unit(speeds_hz[0], units.SPEED)}; the log has no run times."
        self._guess(text, "nodes.speed_hz")
        return work, speeds_hz

    def _services(self, times_s: Array, deadlines_s: Mapping[str, float]) -> list[dict[str, Any]]:
        """`times_s` are what the sample's tasks would take on an idle node."""
        profile, services, guessed = self._profile, [], []
        for index, name in enumerate(profile.services):
            own = profile.sample["service"] == index
            deadline_s: Any = deadlines_s.get(name)
            if deadline_s is None and "deadline" in profile.sample:
                deadline_s = distribution(profile.sample["deadline"][own], 1e-9)
            elif deadline_s is None:
                deadline_s = rounded(2 * np.quantile(times_s[own], 0.95), 2)
                guessed.append(f"{name} {with_unit(deadline_s, units.TIME)}")
                self.guessed.add(f"services[{index}].deadline_s")
            share = rounded(profile.counts[index].sum() / len(self._log))
            services.append({"name": name, "popularity": share, "deadline_s": deadline_s})
        if profile.has_rare_paths:
            self._guess(
                "Only the busiest paths are services. Any other counts as the nearest above it, "
                "which may be /."
            )
        if guessed:
            self._guess(
                f"Deadlines are twice what 95% of tasks need on an idle node: "
                f"{', '.join(guessed[:8])}{', ...' * (len(guessed) > 8)}. "
                "--deadline SERVICE=TIME sets one."
            )
        return services

    def _nodes(self, work: Array, speeds_hz: Array) -> list[dict[str, Any]]:
        profile = self._profile
        mean_work = means_by(profile.sample["node"], work, len(profile.places))
        cycles = profile.counts.sum(axis=0) * mean_work

        def node(speed_hz: float, cycles: float) -> dict[str, Any]:
            cores = math.ceil(cycles / speed_hz / self._log.duration_s / _BUSY_SHARE)
            return {"speed_hz": speed_hz, "cores": min(max(cores, 1), limits.CORES)}

        self._guess(
            f"Each node has the fewest cores that keep it under {_BUSY_SHARE:.0%} busy.",
            "nodes.cores",
        )
        defaults = {"discipline": "fifo", "cancels_running": False}
        self._guess(
            "Nodes serve in order of arrival, finish what they start, and have no queue limit.",
            *(f"nodes.{key}" for key in defaults),
        )
        if not profile.nodes:
            self._guess(f"There are {_NODES} like nodes; the log names none.", "nodes.count")
            alike = node(speeds_hz.max(), cycles.sum() / _NODES)
            return [{"name": "node", "count": _NODES} | alike | defaults]
        self._guess("Each node offers only the services that it ran.", "nodes.services")
        return [
            {"name": name} | node(speeds_hz[place], cycles[place]) | {"services": ran} | defaults
            for place, (name, ran) in zip(
                profile.nodes, profile.services_by_node.items(), strict=True
            )
        ]

    def _terminals(self, speeds_hz: Array) -> dict[str, Any]:
        profile, names = self._profile, self._log.names.get("terminal")
        if not names:
            self._guess(f"There are {_TERMINALS} terminals; the log names none.", "terminals.count")
        group = {"count": min(len(names.first_rows), 100_000) if names else _TERMINALS}
        if profile.local is not None and "run_time" in profile.sample:
            return group | {"speed_hz": speeds_hz[profile.local], "cpu": "shares"}
        if profile.local is None and profile.nodes:
            self._guess("Terminals cannot run tasks, since none did.", "terminals.cpu")
            return group | {"speed_hz": _TERMINAL_HZ, "cpu": "none"}
        text = f"Terminals can run tasks, at {with_unit(_TERMINAL_HZ, units.SPEED)}."
        self._guess(text, "terminals.speed_hz", "terminals.cpu")
        return group | {"speed_hz": _TERMINAL_HZ, "cpu": "shares"}

    def _uplink_bits_per_s(self) -> float:
        if (rates := self._profile.sample.get("uplink")) is not None and rates.any():
            return rounded(rates.mean())
        usual = with_unit(_UPLINK_BITS_PER_S, units.BIT_RATE)
        self._guess(f"Uplinks carry {usual}.", "links.uplink_bits_per_s")
        return _UPLINK_BITS_PER_S

    def _site(self, deadlines_s: Mapping[str, float]) -> dict[str, Any]:
        log, profile = self._log, self._profile
        trace_keys: dict[str, Any] = {"map": self._columns()} | log.form.model_dump(
            exclude_defaults=True
        )
        sizes, (work, speeds_hz) = self._sizes(), self._work_and_speeds()
        uplink, median_hz = self._uplink_bits_per_s(), np.median(speeds_hz[profile.nodes or [0]])
        services = self._services(8 * sizes / uplink + work / median_hz, deadlines_s)
        if deadlines_s and "deadline" in log.fields:
            if len(deadlines_s) < len(services):
                raise OfframpError(
                    f"{log.path} has deadlines; give --deadline for every service, or for none"
                )
            trace_keys["map"]["deadline"] = ""
        if self._work_field == "run_time":
            trace_keys["speeds_hz"] = {profile.places[i]: speeds_hz[i] for i in profile.nodes}
            trace_keys["speeds_hz"][OTHER_WORD] = rounded(median_hz)
            if profile.local is not None:
                trace_keys["speeds_hz"][LOCAL_WORD] = speeds_hz[profile.local]
        each_s = [
            (service["popularity"], Distribution.model_validate(service["deadline_s"]).expected)
            for service in services
        ]
        tasks = {}
        for key, values in (("size_bytes", sizes), ("work_cycles", work)):
            least = 1e-9 if key == "work_cycles" and self._work_field != "run_time" else 1.0
            tasks[key] = log_normal(values, least)
            for index, service in enumerate(services):
                own = distribution(values[profile.sample["service"] == index], least)
                service |= {key: own} if own != tasks[key] else {}
        mean_s = sum(share * deadline_s for share, deadline_s in each_s)
        trace_keys |= self._ties(min(deadline_s for _, deadline_s in each_s))
        site = {
            "duration_s": rounded(min(log.duration_s, 600.0)),
            "slot_s": rounded(max(0.1, log.duration_s / _MAX_SLOTS), 1),
            "arrivals": {"rate_per_s": rounded((len(log) - 1) / log.duration_s)}
            | bursts(profile.arrivals, profile.window_s),
            "tasks": tasks | {"deadline_s": rounded(mean_s)},
            "services": services,
            "links": {"uplink_bits_per_s": uplink},
            "terminals": [self._terminals(speeds_hz)],
            "nodes": self._nodes(work, speeds_hz),
        }
        trace_keys = {key: value for key, value in trace_keys.items() if value}
        return site | ({"trace": trace_keys} if trace_keys else {})
