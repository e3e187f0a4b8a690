"""The scenario format: a site, its tasks, and what the controller can know of them."""

from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from offramp.errors import UsageError, suggest
from offramp_controller import toml_files
from offramp_controller.settings import (
    Budget,
    DisciplineName,
    Fraction,
    Model,
    Name,
    NonNegative,
    Positive,
    PriorityScore,
    Shares,
    Weights,
)
from offramp_sim.scenario.coordinates import Origin
from offramp_sim.scenario.distributions import Amount, AmountOrZero, Distribution, Range, WithinUnit
from offramp_sim.scenario.named_files import with_files_read
from offramp_sim.scenario.steps import Step, Steps
from offramp_sim.traces.fields import check_field
from offramp_sim.traces.tables.text import check_encoding

FORMAT_VERSION = 1
BUILT_IN = {path.stem: path for path in sorted(Path(__file__).parent.glob("built_in/*.toml"))}


Count = Annotated[int, Field(ge=1, le=100_000)]
Metres = Annotated[float, Field(ge=-1e8, le=1e8)]
Point = tuple[Metres, Metres]


def _at_most_one(model: Model, *keys: str) -> int:
    given = [key for key in keys if getattr(model, key) is not None]
    if len(given) > 1:
        raise ValueError(f"give only one of {' and '.join(given)}")
    return len(given)


class Arrivals(Model):
    rate_per_s: Positive  # of the whole site, on average
    pattern: Literal["poisson", "bursty", "periodic"] = "poisson"
    burst_factor: Annotated[float, Field(ge=1)] = 3.0  # the rate in a burst over that between
    burst_share: Annotated[float, Field(gt=0, lt=1)] = 0.2  # of the time
    burst_s: Positive | None = None  # a burst's mean length; unset: two mean deadlines


class Tasks(Model):
    size_bytes: Amount
    work_cycles: Amount | None = None
    cycles_per_byte: Amount | None = None
    deadline_s: Amount
    priority: WithinUnit | None = None  # unset: R7
    output_bytes: AmountOrZero | None = None
    output_declared: bool = True  # else the controller learns it from reports
    work_error: Annotated[float, Field(ge=0, le=3)] = 0.0
    work_declared: bool = True  # else the controller estimates it from run times
    slow_share: Fraction = 0.0  # of the tasks, whose content makes them slow; nothing shows which
    slow_factor: Positive = 10.0  # times the work of the others

    @model_validator(mode="after")
    def _has_work(self) -> Self:
        if not _at_most_one(self, "work_cycles", "cycles_per_byte"):
            raise ValueError("give work_cycles or cycles_per_byte")
        return self

    @property
    def mean_work_cycles(self) -> float:
        hidden = 1.0 + self.slow_share * (self.slow_factor - 1.0)
        if self.cycles_per_byte:
            return self.cycles_per_byte.expected * self.size_bytes.expected * hidden
        return self.work_cycles.expected * hidden if self.work_cycles else 0.0


class Service(Model):
    name: Name
    popularity: Positive = 1.0
    level: Fraction = 0.5  # its term in the priority score
    deadline_s: Amount | None = None  # unset: that of [tasks], as with the next three
    size_bytes: Amount | None = None
    work_cycles: Amount | None = None
    output_bytes: AmountOrZero | None = None
    steps: Steps = ()  # its tasks are then pipelines, and nodes offer the steps' services

    @model_validator(mode="after")
    def _steps_have_the_work(self) -> Self:
        if self.steps and (self.work_cycles or self.output_bytes):
            raise ValueError("a pipeline's work_cycles and output_bytes belong in its steps")
        return self


class Processor(Model):
    """What terminals and nodes have in common."""

    count: Count = 1
    work_factor: Positive = 1.0  # the cycles that it spends on one declared cycle
    speed_declared: bool = True  # else the controller estimates it from run times
    kappa: NonNegative | None = None  # energy per cycle is κ × speed² (R10, R13)
    energy_j_per_cycle: NonNegative | None = None
    positions: tuple[Point, ...] = ()  # unset: nodes on a grid, and terminals at random

    @model_validator(mode="after")
    def _one_energy(self) -> Self:
        _at_most_one(self, "kappa", "energy_j_per_cycle")
        return self

    def joules_per_declared_cycle(self, speed_hz: float) -> float:
        per_cycle = self.kappa * speed_hz**2 if self.kappa else self.energy_j_per_cycle or 0.0
        return per_cycle * self.work_factor


class TerminalGroup(Processor):
    speed_hz: Range  # evenly spaced over the group
    cpu: Literal["parallel", "shares", "none"] = "parallel"
    transmit_power_w: NonNegative = 0.0
    battery_j: Positive | None = None
    battery_factor: Positive | None = None  # times what running all its tasks would use
    declared_work_factor: Positive = 1.0  # the work that it declares, over the true work
    broken_links: tuple[Name, ...] = ()  # the nodes that it fails to reach, without knowing it
    last_resort: bool = False  # it runs a task only if no node admits it
    speed_m_per_s: Range | None = None  # it moves from one random point of the area to the next
    pause_s: NonNegative = 0.0  # at each of them
    tracks: Path | None = None  # or it follows one of these, from its position if it has one
    track_tick_s: Positive = 1.0  # what the tracks' seconds last

    @model_validator(mode="after")
    def _one_of_each(self) -> Self:
        _at_most_one(self, "battery_j", "battery_factor")
        _at_most_one(self, "speed_m_per_s", "tracks")
        return self


class NodeGroup(Processor):
    name: Name | None = None  # unset: node-0, node-1, ...; numbered if count is above 1
    speed_hz: Positive
    cores: Annotated[int, Field(ge=1, le=4096)] = 1
    services: tuple[Name, ...] | None = None  # unset: all
    discipline: DisciplineName = "fifo"
    cancels_running: bool = True
    queue_limit_s: Positive | None = None  # of work, for all its cores
    queue_limit_tasks: Count | None = None
    full_load_s: Positive | None = None  # at load ratio 1; unset: the limit, or 1.5 deadlines
    joins_at_s: NonNegative = 0.0
    agent: bool = True  # else a plain server: it sends no heartbeats, and cancels nothing
    declared_speed_hz: Positive | None = None  # unset: its true speed
    warm_up_s: NonNegative = 0.0  # added to its first task after each start
    background_load: Annotated[float, Field(ge=0, lt=1)] = 0.0  # that bypasses the controller
    latency_s: NonNegative = 0.0  # the round trip
    latency_declared: bool = True  # else the controller learns it from reports
    price_per_s: NonNegative = 0.0  # of work on one core
    range_m: Positive | None = None  # unset: it is reached through any node that is in range

    @model_validator(mode="after")
    def _has_its_positions(self) -> Self:
        if self.positions and not self.range_m:
            raise ValueError("a node with a position needs range_m")
        if self.positions and len(self.positions) < self.count:
            raise ValueError(f"count is {self.count}, and positions has {len(self.positions)}")
        return self

    @model_validator(mode="after")
    def _declares_or_not(self) -> Self:
        if self.declared_speed_hz and not self.speed_declared:
            raise ValueError("declared_speed_hz does not go with speed_declared = false")
        return self

    @property
    def is_exact(self) -> bool:
        hidden = self.declared_speed_hz or self.warm_up_s or self.background_load
        hidden = hidden or not self.latency_declared
        return self.agent and self.speed_declared and not hidden


class Links(Model):
    model: Literal["fixed", "rosco", "bilevel", "measured", "distance"] = "fixed"
    uplink_bits_per_s: Amount = Distribution(low=100e6, high=100e6)  # fixed
    bandwidth_hz: Positive = 1e9  # rosco: shared by all terminals; else each terminal's
    snr_db: Distribution = Distribution(low=10, high=25)  # rosco
    gain: Range = Distribution(low=0.5, high=2, step=0.1)  # bilevel
    noise: Positive = 1e-3  # bilevel
    files: tuple[Path, ...] = ()  # measured: in Mahimahi's format
    mean_bits_per_s: Positive | None = None  # measured: each file is scaled to this
    tick_s: Positive = 1e-3  # measured: what the files' numbers count
    area_m: tuple[Positive, Positive] | None = None  # distance; unset: what the nodes span
    snr_at_range_db: Annotated[float, Field(ge=-30, le=100)] = 0.0  # distance
    path_loss: Annotated[float, Field(ge=0, le=8)] = 3.0  # distance: the exponent
    origin_deg: Origin | None = None  # distance: the latitude and longitude of 0, 0

    @model_validator(mode="after")
    def _has_files(self) -> Self:
        if (self.model == "measured") != bool(self.files):
            raise ValueError('give model = "measured" and files together')
        if self.mean_bits_per_s and not self.files:
            raise ValueError("mean_bits_per_s scales measured links, so it needs their files")
        return self


class TraceFormat(Model):
    """How this site's request logs are read."""

    map: dict[Annotated[str, AfterValidator(check_field)], str] = {}  # COLUMN[:UNIT] by field
    speeds_hz: dict[str, Positive] = {}  # at which run times were measured; unset: as they are now
    decimal_mark: Literal["point", "comma"] | None = None  # unset: as the file shows
    encoding: Annotated[str, AfterValidator(check_encoding)] | None = None  # unset: detected
    skip_bad_rows: bool = False
    ties: Literal["content", "file", "spread"] = "content"  # what becomes of rows of one time


class Control(Model):
    admission: bool = True  # else every task asks for best effort
    hold: bool = True  # tasks wait in the controller for a plain server's slot
    window_s: NonNegative = 0.0
    temperature_bytes: Positive | None = None
    report_interval_s: Positive | None = None  # unset: each slot
    report_lag_s: NonNegative = 0.0
    decision_lag_s: NonNegative = 0.0
    lag_off_deadline: bool = True  # terminals take the decision lag off the deadline they send
    split_deadlines: bool = False  # steps are separate tasks, with the deadline split by mean work


class NodeEvent(Model):
    at_s: NonNegative
    node: Name
    action: Literal["fail", "recover", "slow", "stall", "hang", "refuse"]
    factor: Positive = 0.5  # slow: the new speed over the node's own; 1 restores it
    for_s: Positive | None = None  # stall: how long it lasts

    @model_validator(mode="after")
    def _stall_has_length(self) -> Self:
        if (self.action == "stall") != (self.for_s is not None):
            raise ValueError('give action = "stall" and for_s together')
        return self


class Printed(Model):
    paper: Literal["rosco", "bilevel"] = "rosco"
    alpha: Fraction = 0.8  # B3
    beta: Fraction = 0.8  # B8


class Scenario(Model):
    version: Literal[1] = 1
    name: Name = "scenario"
    duration_s: Positive
    slot_s: Positive
    eligibility: Annotated[float, Field(gt=0, le=1)] | None = None  # draws the nodes' services
    arrivals: Arrivals
    tasks: Tasks
    services: tuple[Service, ...] = Field(default=(Service(name="default"),), min_length=1)
    terminals: tuple[TerminalGroup, ...] = Field(min_length=1)
    nodes: tuple[NodeGroup, ...] = Field(min_length=1)
    links: Links = Links()
    weights: Weights = Weights()
    slack_bonus: NonNegative = 0.0  # times priority × slack / deadline comes off a task's cost
    priority: PriorityScore = PriorityScore()
    shares: Shares = Shares()
    budget: Budget | None = None
    control: Control = Control()
    events: tuple[NodeEvent, ...] = ()
    printed: Printed = Printed()
    trace: TraceFormat = TraceFormat()

    @property
    def each_node(self) -> list[NodeGroup]:
        """The nodes one by one, each with its name."""
        nodes: list[NodeGroup] = []
        for group in self.nodes:
            for i in range(group.count):
                name = group.name or f"node-{len(nodes)}"
                if group.name and group.count > 1:
                    name = f"{name}-{i}"
                own = {"name": name, "count": 1, "positions": group.positions[i : i + 1]}
                nodes.append(group.model_copy(update=own))
        return nodes

    @property
    def steps(self) -> list[Step]:
        """Of all its pipelines."""
        return [step for service in self.services for step in service.steps]

    @property
    def node_services(self) -> list[str]:
        """What nodes can offer."""
        whole = [service.name for service in self.services if not service.steps]
        return list(dict.fromkeys(whole + [step.runs for step in self.steps if not step.pinned]))

    @property
    def all_services(self) -> list[str]:
        """Those of `services` in their order, and then those of steps."""
        names = [service.name for service in self.services] + [step.runs for step in self.steps]
        return list(dict.fromkeys(names))

    @property
    def terminal_count(self) -> int:
        return sum(group.count for group in self.terminals)

    @property
    def capacity_hz(self) -> float:
        """Declared cycles a second, of all the nodes that have no price, if there are any."""
        nodes = [node for node in self.nodes if not node.price_per_s] or self.nodes
        return sum(n.speed_hz * n.cores / n.work_factor for n in nodes for _ in range(n.count))

    def _mean(self, of: Callable[[Tasks], float]) -> float:
        """Over the services, each with its own size and work in place of those of [tasks]."""
        means = []
        for service in self.services:
            own: dict[str, Any] = {"size_bytes": service.size_bytes or self.tasks.size_bytes}
            work = service.work_cycles
            if service.steps:
                cycles = sum(step.work_cycles.expected for step in service.steps if not step.pinned)
                work = Distribution(low=cycles, high=cycles)
            if work:
                own |= {"work_cycles": work, "cycles_per_byte": None}
            means.append(of(self.tasks.model_copy(update=own)))
        weights = [service.popularity for service in self.services]
        return fmean(means, weights) if len(set(means)) > 1 else means[0]

    @property
    def mean_size_bytes(self) -> float:
        return self._mean(lambda tasks: tasks.size_bytes.expected)

    @property
    def mean_work_cycles(self) -> float:
        return self._mean(lambda tasks: tasks.mean_work_cycles)

    @property
    def offered_load(self) -> float:
        return self.arrivals.rate_per_s * self.mean_work_cycles / self.capacity_hz

    @property
    def summary(self) -> str:
        counts = {
            "node": len(self.each_node),
            "service": len(self.services),
            "terminal": self.terminal_count,
        }
        parts = ", ".join(f"{count:,} {noun}{'s' * (count > 1)}" for noun, count in counts.items())
        rate = self.arrivals.rate_per_s
        return f"{parts}; {rate:g} tasks/s, {self.offered_load:.0%} of the nodes' capacity"

    @property
    def report_interval_s(self) -> float:
        return self.control.report_interval_s or self.slot_s

    @property
    def is_exact(self) -> bool:
        """Whether the controller can know every node's queue exactly."""
        lagged = self.control.report_lag_s or self.control.decision_lag_s
        declared = self.tasks.work_declared and all(node.is_exact for node in self.nodes)
        misled = any(each.declared_work_factor != 1 or each.broken_links for each in self.terminals)
        hidden = self.tasks.work_error or self.tasks.slow_share
        outputs = self.tasks.output_bytes or any(each.output_bytes for each in self.services)
        changing = self.events or self.steps or self.links.model == "distance"
        return declared and not (lagged or misled or hidden or outputs or changing)

    @model_validator(mode="after")
    def _is_laid_out(self) -> Self:
        placed = [node for node in self.nodes if node.range_m]
        if self.links.model != "distance":
            if placed or any(t.positions or t.speed_m_per_s or t.tracks for t in self.terminals):
                raise ValueError('positions, ranges and movement need links.model = "distance"')
        elif not placed:
            raise ValueError('links.model = "distance" needs a node with range_m')
        elif not self.links.area_m and not all(node.positions for node in placed):
            raise ValueError("give links.area_m, or positions for every node with range_m")
        return self

    @model_validator(mode="after")
    def _can_run_its_steps(self) -> Self:
        pipelines = [service.name for service in self.services if service.steps]
        for step in self.steps:
            if step.runs in pipelines:
                raise ValueError(f"the step {step.name!r} names a pipeline as its service")
            if step.pinned and any(group.cpu == "none" for group in self.terminals):
                raise ValueError(f'the step {step.name!r} is pinned, and some cpu is "none"')
        return self

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        services = [service.name for service in self.services]
        nodes = [str(node.name) for node in self.each_node]
        for kind, names in (("services", services), ("nodes", nodes)):
            if len(set(names)) < len(names):
                twice = next(name for name in names if names.count(name) > 1)
                raise ValueError(f"{kind}: the name {twice!r} is used twice")
        offered = self.node_services
        for i, node in enumerate(self.nodes):
            for name in node.services or ():
                if name not in offered:
                    hint = suggest(name, offered)
                    raise ValueError(f"nodes[{i}].services: unknown service {name!r}; {hint}")
        named = [(f"events[{i}].node", event.node) for i, event in enumerate(self.events)]
        for i, group in enumerate(self.terminals):
            named += [(f"terminals[{i}].broken_links", name) for name in group.broken_links]
        for key, name in named:
            if name not in nodes:
                raise ValueError(f"{key}: unknown node {name!r}; {suggest(name, nodes)}")
        if self.control.report_lag_s >= self.report_interval_s:
            raise ValueError("control.report_lag_s: must be shorter than the report interval")
        return self


def load_scenario(name_or_path: str | Path) -> Scenario:
    path = BUILT_IN.get(str(name_or_path), Path(name_or_path))
    if not path.exists() and not path.suffix and path.name == str(name_or_path):
        hint = suggest(path.name, BUILT_IN)
        raise UsageError(f"no built-in scenario or file is named {path.name!r}; {hint}")
    data = with_files_read(toml_files.read_versioned(path, FORMAT_VERSION), path)
    scenario = toml_files.validate(Scenario, data, str(path))
    files = tuple((path.parent / file).absolute() for file in scenario.links.files)
    name = scenario.name if "name" in scenario.model_fields_set else path.stem[:128]
    links = scenario.links.model_copy(update={"files": files})
    return scenario.model_copy(update={"name": name, "links": links})
