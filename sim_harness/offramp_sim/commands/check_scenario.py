"""The part of `offramp check` that needs the simulator."""

from pathlib import Path

from offramp_controller import toml_files
from offramp_controller.service.check import CheckResult
from offramp_controller.service.config import Config
from offramp_sim.run import Run
from offramp_sim.scenario.model import BUILT_IN, Scenario, load_scenario
from offramp_sim.scenario.site import site_nodes


def check_scenario(name: str) -> CheckResult | None:
    """None: the file looks more like a daemon's configuration."""
    if name not in BUILT_IN:
        keys = set(toml_files.read(Path(name)))
        if len(keys & set(Scenario.model_fields)) <= len(keys & set(Config.model_fields)):
            return None
    scenario = Run(load_scenario(name)).scenario  # a run reads the measured links and the tracks
    offered = {name for node in site_nodes(scenario, seed=0) for name in node.services or ()}
    warnings = [
        f"no node offers the service {name!r}"
        for name in scenario.node_services
        if name not in offered
    ]
    return CheckResult("scenario", scenario.summary, warnings)
