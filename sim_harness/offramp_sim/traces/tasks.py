"""Turns a request log's rows into tasks of a scenario: its services, terminals and cycles."""

import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean

import numpy as np

from offramp.errors import OfframpError, suggest
from offramp_controller.arrays import Array
from offramp_sim.scenario.model import Scenario
from offramp_sim.traces.fields import WORK_FIELDS
from offramp_sim.traces.paths import covering
from offramp_sim.traces.request_log import RequestLog

LOCAL_WORD, REJECT_WORD = "local", "reject"  # in the field `node`
OTHER_WORD = "other"  # in `speeds_hz`, for every place that it does not name

_DRAWN = ("size", "work", "deadline", "service", "priority", "terminal")


def folded(name: str) -> str:
    """The same for names that differ only in letter case, spaces, or their form in Unicode."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def find_name(name: str, known: Sequence[str]) -> int | None:
    """The index of `name` in `known`. Without an exact match, folded names are compared."""
    if name in known:
        return known.index(name)
    alike = list(map(folded, known))
    return alike.index(folded(name)) if folded(name) in alike else None


def traced_speeds_hz(scenario: Scenario) -> dict[str, float]:
    """The speed of each place when the log's run times were measured."""
    nodes = {str(node.name): node.speed_hz / node.work_factor for node in scenario.each_node}
    terminals = scenario.terminals
    local_hz = fmean(
        [group.speed_hz.expected / group.work_factor for group in terminals],
        [group.count for group in terminals],
    )
    defaults = {LOCAL_WORD: local_hz, OTHER_WORD: fmean(nodes.values())}
    return defaults | nodes | scenario.trace.speeds_hz


def work_field(log: RequestLog, given: Mapping[str, str]) -> str | None:
    """The field that gives the work, preferring one that the user mapped."""
    present = [field for field in WORK_FIELDS if field in log.fields]
    mapped = {*given, "run_time"} if "end" in given and log.columns.measures_run_time else given
    asked = [field for field in present if field in mapped]
    if len(set(asked) - {"run_time"}) > 1:
        raise OfframpError(f"{log.path}: give the work as {asked[0]} or as {asked[1]}, not both")
    field = next(iter(asked or present), None)
    if field in ("cycles_per_byte", "cycles_per_bit") and "size" not in log.fields:
        raise OfframpError(f"{log.path}: {field} gives the work only with a column for the size")
    return field


def declared_cycles(block: Mapping[str, Array], field: str) -> Array:
    """The work, from any of its fields but the run time."""
    if field == "work":
        return block[field]
    bits = 8 if field == "cycles_per_bit" else 1
    return np.asarray(bits * block[field] * np.maximum(block["size"], 1e-9))


class TaskConverter:
    """`deadlines_s`, by service, replace the log's own."""

    def __init__(
        self,
        log: RequestLog,
        scenario: Scenario,
        given: Mapping[str, str],
        deadlines_s: Mapping[str, float],
    ) -> None:
        self._log, self._scenario = log, scenario
        self._work = work_field(log, given)
        self.notes: list[str] = []
        self.node_names = list(log.names["node"].first_rows) if "node" in log.names else []
        self._deadlines_s = np.array([deadlines_s.get(s.name, 0.0) for s in scenario.services])
        self._indices = {
            field: indices(log.names[field].first_rows)
            for field, indices in (("service", self._services), ("terminal", self._terminals))
            if field in log.names
        }
        self._speeds_hz = self._speeds() if self._work == "run_time" else np.zeros(0)
        self._kept = [field for field in log.fields if field not in WORK_FIELDS]
        if "deadline" in self._kept and self._deadlines_s.all():
            self._kept.remove("deadline")
        elif "deadline" in self._kept and deadlines_s and "service" not in self._kept:
            raise OfframpError(
                f"{log.path} has deadlines and no services, so one service's cannot be replaced; "
                "--map deadline= ignores them all"
            )
        if sum(field in log.fields for field in WORK_FIELDS) > 1 and self._work:
            self.notes.append(f"The work comes from the column {log.columns.name(self._work)!r}.")
        provided = {*self._kept, "work"} if self._work else self._kept
        if drawn := [field for field in _DRAWN if field not in provided]:
            self.notes.append(f"Drawn from the scenario: {', '.join(drawn)}.")

    def _services(self, first_rows: Mapping[str, int]) -> Array:
        known, indices = [service.name for service in self._scenario.services], []
        by_path, covered = {folded(name): index for index, name in enumerate(known)}, 0
        for name, row in first_rows.items():
            if self._log.columns.has_paths and folded(name) not in by_path:
                indices.append(covering(folded(name), by_path))
                covered += 1
            else:
                indices.append(find_name(name, known))
            if indices[-1] is None:
                raise self._log.columns.error(
                    "service",
                    row,
                    f"found {name[:80]!r}, which is no service of the scenario "
                    f"{self._scenario.name} (`offramp init --trace` derives one that fits, and "
                    f"--map service= ignores the column); {suggest(name, known)}",
                )
        if covered:
            self.notes.append(
                f"Paths that the scenario lacks count as the nearest above: {covered:,}."
            )
        return np.array(indices)

    def _terminals(self, first_rows: Mapping[str, int]) -> Array:
        """Terminal indices, assigned in name order so that the order of rows does not matter."""
        names, count = list(first_rows), self._scenario.terminal_count
        if len(names) > count:
            self.notes.append(
                f"Its {len(names):,} terminals share the scenario's {count:,}; "
                "--terminals gives each its own."
            )
        return np.argsort(sorted(range(len(names)), key=names.__getitem__)) % count

    def _speeds(self) -> Array:
        """The speed for each name in the field `node`, or one speed if there is no such field."""
        by_place = traced_speeds_hz(self._scenario)
        places, speeds_hz = list(by_place), list(by_place.values())
        found = [find_name(name, places) for name in self.node_names or [""]]
        other = f"{by_place[OTHER_WORD] / 1e9:.3g} GHz"
        if self.node_names:
            unknown = f", or {other} where that is unknown" if None in found else ""
            self.notes.append(f"Work is run time × the speed of the node that ran it{unknown}.")
        else:
            self.notes.append(f"Work is run time × {other}, since no column names the node.")
        return np.array([by_place[OTHER_WORD] if i is None else speeds_hz[i] for i in found])

    def blocks(self) -> Iterator[dict[str, Array]]:
        for block in self._log.blocks():
            tasks = {field: block[field] for field in self._kept}
            for field, indices in self._indices.items():
                tasks[field] = indices[block[field].astype(np.int64)]
            if self._work == "run_time":
                places = block["node"].astype(np.int64) if self.node_names else 0
                tasks["work"] = np.maximum(block["run_time"] * self._speeds_hz[places], 1.0)
            elif self._work:
                tasks["work"] = declared_cycles(block, self._work)
            if "deadline" in tasks and self._deadlines_s.any():
                given_s = self._deadlines_s[tasks["service"]]
                tasks["deadline"] = np.where(given_s > 0, given_s, tasks["deadline"])
            yield tasks
