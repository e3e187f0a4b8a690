"""The steps of a pipeline, as a scenario gives them or as a task graph in JSON does."""

import json
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, Field, field_validator

from offramp.errors import OfframpError
from offramp.step_order import in_order
from offramp_controller import toml_files
from offramp_controller.settings import Model, Name, NonNegative, Positive
from offramp_sim.scenario.distributions import Amount, AmountOrZero, Distribution
from offramp_sim.traces.tables.text import open_text


class Step(Model):
    name: Name
    service: Name | None = None  # unset: its name
    after: tuple[Name, ...] = ()  # whose outputs it takes; none, or "payload": the task's input
    work_cycles: Amount
    output_bytes: AmountOrZero = Distribution(low=0, high=0)
    pinned: bool = False  # to the terminal

    @field_validator("after", mode="before")
    @classmethod
    def _one_name(cls, value: Any) -> Any:
        return (value,) if isinstance(value, str) else value

    @property
    def runs(self) -> str:
        return self.service or self.name


def _ordered(steps: tuple[Step, ...]) -> tuple[Step, ...]:
    """Each after those that it needs."""
    if not steps:
        return steps
    return tuple(steps[index] for index in in_order([(step.name, step.after) for step in steps]))


Steps = Annotated[tuple[Step, ...], AfterValidator(_ordered)]


class GraphFile(Model):
    """Steps from a file in DAGBench's format, whose costs and sizes have no units."""

    file: Path
    cycles_per_cost: Positive = 1e6
    bytes_per_size: Positive = 1.0
    pin_ends: bool = True  # the first and last steps stay on the terminal


class _GraphTask(BaseModel):
    name: Name
    cost: Positive


class _Dependency(BaseModel):
    source: Name
    target: Name
    size: NonNegative


class _TaskGraph(BaseModel):
    tasks: list[_GraphTask] = Field(min_length=1)
    dependencies: list[_Dependency]


class _Document(BaseModel):
    task_graph: _TaskGraph


def read_steps(source: GraphFile, folder: Path) -> list[dict[str, Any]]:
    """A step has one output, as large as the largest of its edges."""
    path = folder / source.file
    try:
        with open_text(path) as lines:
            data = json.loads("".join(lines))
    except (ValueError, RecursionError) as error:
        raise OfframpError(f"{path}: not valid JSON: {error}") from None
    graph = toml_files.validate(_Document, data, str(path)).task_graph
    after: dict[str, list[str]] = {task.name: [] for task in graph.tasks}
    sizes: dict[str, float] = {}
    for edge in graph.dependencies:
        if edge.target not in after:
            raise OfframpError(f"{path}: a dependency leads to {edge.target!r}, which is no task")
        after[edge.target].append(edge.source)
        sizes[edge.source] = max(sizes.get(edge.source, 0.0), edge.size)
    return [
        {
            "name": task.name,
            "after": after[task.name],
            "work_cycles": task.cost * source.cycles_per_cost,
            "output_bytes": sizes.get(task.name, 0.0) * source.bytes_per_size,
            "pinned": source.pin_ends and not (after[task.name] and task.name in sizes),
        }
        for task in graph.tasks
    ]
