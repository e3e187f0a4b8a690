"""Builds the true world of a run, and keeps it supplied with tasks and room."""

import math
import zlib
from collections.abc import Callable

import numpy as np

from offramp.errors import OfframpError
from offramp_controller.arrays import Array
from offramp_controller.core.belief import copy_rows
from offramp_controller.core.kernels.records import HELD, NODE, SLICES
from offramp_controller.core.nodes import write_spec
from offramp_sim.engine.figures import Figures, Tally
from offramp_sim.kernels import events, records
from offramp_sim.kernels.records import Truth
from offramp_sim.run import Run
from offramp_sim.scenario.site import generator, site_nodes
from offramp_sim.workload import tasks as workload

_LINK_MODELS = {
    "fixed": records.FIXED_LINKS,
    "rosco": records.ROSCO_LINKS,
    "bilevel": records.BILEVEL_LINKS,
    "measured": records.MEASURED_LINKS,
}
_CPUS = {"parallel": records.PARALLEL_CPU, "shares": records.SHARED_CPU, "none": records.NO_CPU}
_ACTIONS = {"fail": records.FAIL, "recover": records.RECOVER, "slow": records.SLOW}
_MOST_SLOTS = 1e9


def terminal_name(index: int) -> str:
    return f"terminal-{index}"


def _world_record(run: Run, nodes: int) -> Array:
    scenario = run.scenario
    control, links = scenario.control, scenario.links
    if run.duration_s / min(scenario.slot_s, scenario.report_interval_s) > _MOST_SLOTS:
        raise OfframpError(
            f"a run of {run.duration_s:g} s has over a billion slots; "
            "lengthen slot_s, or check that the times are in seconds"
        )
    gain_low, gain_high = links.gain.bounds
    step = links.gain.step or 0.0
    uncertain = scenario.tasks.work_error or control.report_lag_s or control.decision_lag_s
    traced = run.trace and "uplink" in run.trace.fields
    values = {
        "seed": run.seed,
        "nodes": nodes,
        "slot_s": scenario.slot_s,
        "duration_s": run.duration_s,
        "report_interval_s": scenario.report_interval_s,
        "report_lag_s": control.report_lag_s,
        "decision_lag_s": control.decision_lag_s,
        "deadline_cut_s": control.decision_lag_s * control.lag_off_deadline,
        "exact": not (uncertain or scenario.events),
        "gathered_s": -1.0,
        "link_model": _LINK_MODELS["measured" if traced else links.model],
        "bandwidth_hz": links.bandwidth_hz
        / (scenario.terminal_count if links.model == "rosco" else 1),
        "noise": links.noise,
        "gain_low": gain_low,
        "gain_span": step * links.gain.steps or gain_high - gain_low,
        "gain_step": step,
    }
    world = np.zeros(1, records.WORLD)
    for name, value in values.items():
        world[name] = value
    return world


def _place_terminals(run: Run, queues: Array, hosts: Array) -> None:
    scenario, first = run.scenario, 0
    cycles_each = run.expected_tasks / scenario.terminal_count * scenario.tasks.mean_work_cycles
    queues["discipline"], queues["cores"], queues["cancels"] = SLICES, 1, 1
    for group in scenario.terminals:
        queue, host = queues[first : first + group.count], hosts[first : first + group.count]
        first += group.count
        low, high = group.speed_hz.bounds
        speeds = np.linspace(low, high, group.count) if group.count > 1 else [(low + high) / 2]
        queue["speed_hz"] = np.divide(speeds, group.work_factor)
        queue["energy_j_per_cycle"] = [group.joules_per_declared_cycle(hz) for hz in speeds]
        host["cpu"], host["transmit_power_w"] = _CPUS[group.cpu], group.transmit_power_w
        sized_j = (group.battery_factor or 0.0) * cycles_each * queue["energy_j_per_cycle"]
        full_j = group.battery_j or np.where(sized_j > 0, sized_j, math.inf)
        host["battery_j"] = host["full_battery_j"] = full_j


def _changes(run: Run, names: list[str]) -> Array:
    scenario = run.scenario
    rows = [
        (node.joins_at_s, 1.0, index, records.RECOVER)
        for index, node in enumerate(scenario.each_node)
    ] + [(e.at_s, e.factor, names.index(e.node), _ACTIONS[e.action]) for e in scenario.events]
    return np.array(sorted(rows, key=lambda row: row[0]), records.CHANGE)


class World:
    """The truth of one run. Tasks whose story has been told move on to the tally."""

    def __init__(self, run: Run, on_retire: Callable[[Array], None] | None = None) -> None:
        scenario = run.scenario
        self.specs = [node.spec() for node in site_nodes(scenario, run.seed)]
        self.services = [service.name for service in scenario.services]
        names, terminals = [spec.name for spec in self.specs], scenario.terminal_count
        count = len(names)
        queues = np.zeros(count + terminals, NODE)
        hosts = np.zeros(count + terminals, records.HOST)
        offers = np.zeros((count, len(self.services)), np.bool_)
        channels = np.zeros((terminals, count))
        for node, spec in enumerate(self.specs):
            write_spec(queues[node], spec, spec.speed_hz)
            offers[node, [self.services.index(offer.service) for offer in spec.services]] = True
            # Channels follow a node's name, so that reordering the nodes changes nothing.
            hosts["key"][node] = zlib.crc32(spec.name.encode())
            random, links = generator(run.seed, "channel", spec.name), scenario.links
            if links.model == "rosco":
                channels[:, node] = 10 ** (links.snr_db.draw(random, terminals) / 10)
            else:
                channels[:, node] = links.uplink_bits_per_s.draw(random, terminals)
        hosts["own_speed_hz"], hosts["down_since_s"] = queues["speed_hz"], -math.inf
        _place_terminals(run, queues[count:], hosts[count:])
        self.truth = Truth(
            world=_world_record(run, count),
            queues=queues,
            held=np.zeros((len(queues), 32), HELD),
            hosts=hosts,
            offers=offers,
            channels=channels,
            tasks=np.zeros(0, records.SIM_TASK),
            changes=_changes(run, names),
        )
        self.tally = Tally(scenario, queues["energy_j_per_cycle"].copy())
        self._on_retire = on_retire
        self.chunks = workload.chunks(scenario, run.seed, run.trace)
        if run.uplinks and not (run.trace and "uplink" in run.trace.fields):
            self.chunks = run.uplinks.fill(self.chunks, terminals, run.seed)

    def _retire(self, tasks: Array) -> None:
        if len(tasks):
            self.tally.add(tasks)
            if self._on_retire:
                self._on_retire(tasks)

    def feed(self) -> None:
        """Slide the tasks in memory on by one chunk."""
        world, tasks = self.truth.world[0], self.truth.tasks
        chunk = next(self.chunks, None)
        if chunk is None:
            world["last_chunk"] = 1
            return
        retired = int(world["oldest"])
        self._retire(tasks[:retired])
        # As bytes, since numpy copies structured rows field by field.
        joined = np.concatenate([tasks[retired:].view(np.uint8), chunk.view(np.uint8)])
        self.truth = self.truth._replace(tasks=joined.view(records.SIM_TASK))
        world["rows"], world["oldest"] = len(self.truth.tasks), 0
        world["first_handle"] += retired
        world["arrived"] -= retired

    def make_room(self) -> None:
        while events.cramped(self.truth):
            old = self.truth.held
            held = np.zeros((len(old), 2 * old.shape[1]), HELD)
            copy_rows(old, held, self.truth.queues["count"])
            self.truth = self.truth._replace(held=held)

    @property
    def load_cv(self) -> float:
        world = self.truth.world[0]
        return float(world["cv_sum"] / max(world["samples"], 1))

    def finish(self) -> Figures:
        """Run out the tasks still held, and add everything up. Call it once."""
        events.run_out(self.truth)
        self._retire(self.truth.tasks)
        return self.tally.figures(self.load_cv)
