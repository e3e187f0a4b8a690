"""The tables of a scenario, each with the checks that it needs alone."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from offramp_controller.settings import (
    DisciplineName,
    Fraction,
    Model,
    Name,
    NonNegative,
    Positive,
)
from offramp_sim.scenario.coordinates import Origin
from offramp_sim.scenario.distributions import Amount, AmountOrZero, Distribution, Range, WithinUnit
from offramp_sim.scenario.steps import Steps
from offramp_sim.traces.fields import check_field
from offramp_sim.traces.tables.text import check_encoding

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
