"""The scenario format: a site, its tasks, and what the controller can know of them."""

from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from offramp.errors import UsageError, suggest
from offramp_controller import toml_files
from offramp_controller.settings import (
    Budget,
    Model,
    Name,
    NonNegative,
    Positive,
    PriorityScore,
    Shares,
    Weights,
)
from offramp_sim.scenario.distributions import Distribution
from offramp_sim.scenario.named_files import with_files_read
from offramp_sim.scenario.steps import Step
from offramp_sim.scenario.tables import (
    Arrivals,
    Control,
    Links,
    NodeEvent,
    NodeGroup,
    Printed,
    Service,
    Tasks,
    TerminalGroup,
    TraceFormat,
)

FORMAT_VERSION = 1
BUILT_IN = {path.stem: path for path in sorted(Path(__file__).parent.glob("built_in/*.toml"))}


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
