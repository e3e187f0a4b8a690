"""Puts into a scenario what the files that it names hold: positions, and the steps of pipelines."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from offramp_controller import toml_files
from offramp_controller.settings import Model
from offramp_sim.scenario.coordinates import Origin, read_positions
from offramp_sim.scenario.steps import GraphFile, read_steps


class _Origin(Model):
    origin_deg: Origin | None = None


def _tables(data: dict[str, Any], key: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Whatever has another form is left for the scenario's own checks."""
    for index, table in enumerate(data[key] if isinstance(data.get(key), list) else ()):
        if isinstance(table, dict):
            yield f"{key}[{index}]", table


def with_files_read(data: dict[str, Any], path: Path) -> dict[str, Any]:
    """`data` is that of the scenario at `path`, and is changed in place."""
    links = data["links"] if isinstance(data.get("links"), dict) else {}
    given = {"origin_deg": links.get("origin_deg")}
    origin = toml_files.validate(_Origin, given, f"{path}: links").origin_deg
    for _, group in (*_tables(data, "nodes"), *_tables(data, "terminals")):
        if isinstance(file := group.get("positions"), str):
            group["positions"], origin = read_positions(path.parent / file, origin)
            group.setdefault("count", len(group["positions"]))
            links["origin_deg"] = origin
        if isinstance(file := group.get("tracks"), str):
            group["tracks"] = (path.parent / file).absolute()
    for key, service in _tables(data, "services"):
        steps = service.get("steps")
        if isinstance(steps, str | dict):
            table = {"file": steps} if isinstance(steps, str) else steps
            source = toml_files.validate(GraphFile, table, f"{path}: {key}.steps")
            service["steps"] = read_steps(source, path.parent)
    return data
