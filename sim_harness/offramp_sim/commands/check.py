"""`offramp check`."""

from pathlib import Path
from typing import Annotated, NamedTuple

import typer

from offramp.access.guard import Guard
from offramp.errors import OfframpError
from offramp.flags import JsonFlag
from offramp.output import note, print_json, printable
from offramp_controller import toml_files
from offramp_controller.policies import load_policy, named_bundle
from offramp_controller.policies.bundle import SHIPPED, Bundle, bundle_path
from offramp_controller.service.config import Config
from offramp_controller.service.layers import layered, set_variables
from offramp_sim.run import Run
from offramp_sim.scenario.model import BUILT_IN, Scenario, load_scenario
from offramp_sim.scenario.site import site_nodes


class _CheckResult(NamedTuple):
    kind: str | None = None
    summary: str | None = None
    warnings: list[str] = []
    error: str | None = None


def _check_scenario(name: str) -> _CheckResult:
    scenario = Run(load_scenario(name)).scenario  # a run reads the files of measured links
    offered = {service for node in site_nodes(scenario, seed=0) for service in node.services}
    warnings = [
        f"no node offers the service {service.name!r}"
        for service in scenario.services
        if service.name not in offered
    ]
    return _CheckResult("scenario", scenario.summary, warnings)


def _check_config(name: str) -> _CheckResult:
    """Load it as `serve` would on this host, without opening a port or the decision log."""
    config = layered(None, Path(name), {})
    warnings = [f"{variable} overrides the file" for variable in set_variables()]
    try:
        guard = Guard(config.tls_cert, config.tls_key, config.access_file, config.insecure)
        for address in {config.listen, config.metrics} - {"off"}:
            guard.check_address(address)
        load_policy(config.policy, provider=config.provider)
    except OfframpError as error:
        raise OfframpError("; ".join([f"{name}: {error}", *warnings])) from None
    if config.decision_log and not config.decision_log.parent.is_dir():
        warnings.append(f"decision_log: there is no folder {config.decision_log.parent}")
    if no_address := [repr(node.name) for node in config.nodes if not node.address]:
        warnings.append(f"terminals are told no address for {', '.join(no_address[:8])}")
    summary = f"policy {config.policy} on {config.listen}, with {len(config.nodes)} listed nodes"
    return _CheckResult("config", summary, warnings)


def _check_bundle(name: str) -> _CheckResult:
    bundle = Bundle.read(bundle_path(name))
    named_bundle(bundle, name)  # fails if the model does not run
    metadata = bundle.metadata
    return _CheckResult(
        "bundle", f"{metadata.kind}, revision {bundle.revision}, trained on {metadata.scenario}"
    )


def _check_file(name: str) -> _CheckResult:
    try:
        if name in SHIPPED or name.endswith(".onnx"):
            return _check_bundle(name)
        if name in BUILT_IN:
            return _check_scenario(name)
        keys = set(toml_files.read(Path(name)))
        is_scenario = len(keys & set(Scenario.model_fields)) > len(keys & set(Config.model_fields))
        return _check_scenario(name) if is_scenario else _check_config(name)
    except OfframpError as error:
        return _CheckResult(error=str(error))


def check(
    files: Annotated[list[str], typer.Argument(metavar="FILE...", help="TOML or .onnx files.")],
    json: JsonFlag = False,
) -> None:
    """Validate scenarios, daemon configurations and bundles. If any is wrong, exit with 1."""
    results = {name: _check_file(name) for name in files}
    if json:
        print_json({"files": {name: result._asdict() for name, result in results.items()}})
    else:
        for name, (kind, summary, warnings, error) in results.items():
            if error:
                for line in f"offramp: {error}".split("\n"):
                    note(line)
                continue
            print(printable(f"{name} is a valid {kind}: {summary}."), flush=True)
            for warning in warnings:
                note(f"  Warning: {warning}.")
    if any(result.error for result in results.values()):
        raise typer.Exit(1)
