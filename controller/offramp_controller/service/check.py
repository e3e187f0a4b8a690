"""`offramp check`."""

from collections.abc import Iterator
from importlib.metadata import entry_points
from pathlib import Path
from typing import Annotated, NamedTuple
from urllib.parse import urlsplit

import typer

from offramp.cli.flags import JsonFlag
from offramp.errors import OfframpError
from offramp.installs import needs_install
from offramp.output import note, print_json, printable
from offramp_controller import toml_files
from offramp_controller.policies import load_policy, named_bundle
from offramp_controller.policies.bundle import SHIPPED, Bundle, bundle_path
from offramp_controller.service.config import LOG_KEYS, Config, http_origin
from offramp_controller.service.layers import layered, set_variables
from offramp_controller.service.loading import load_guard, load_nodes


class CheckResult(NamedTuple):
    kind: str | None = None
    summary: str | None = None
    warnings: list[str] = []
    error: str | None = None


def _check_scenario(name: str) -> CheckResult | None:
    """None: it is a daemon's configuration."""
    for point in entry_points(group="offramp.sites", name="check"):
        result: CheckResult | None = point.load()(name)
        return result
    path = Path(name)
    if not (path.suffix or path.exists()) or "terminals" in toml_files.read(path):
        raise needs_install(f"checking {name} as a scenario", "full")
    return None


def _gateway_warnings(config: Config) -> Iterator[str]:
    servers = [node for node in config.nodes if http_origin(node.address)]
    if config.gateway == "off":
        if config.routes:
            yield "routes have no effect without `gateway` or --gateway"
        return
    if not servers:
        yield "the gateway can call no node, since none has an http(s) address"
    elif all(node.services is not None for node in servers):
        offered = {service for node in servers for service in node.services or ()}
        for route in config.routes:
            if route.service and route.service not in offered:
                yield f"the route {route.path}: no listed node offers {route.service!r}"
    for node in servers:
        if "@" in urlsplit(node.address).netloc:
            yield f"node {node.name!r}: a password belongs in its credentials_file, not its address"


def _price_warnings(config: Config) -> Iterator[str]:
    if config.budget is None:
        if priced := [repr(node.name) for node in config.nodes if node.price_per_s]:
            yield f"no budget limits what is spent on {', '.join(priced[:8])}"
    elif config.state_dir is None:
        yield "without state_dir, a restart forgets what has been spent of the budget"


def _check_config(name: str) -> CheckResult:
    """Load it as `serve` would on this host, without opening a port or a log."""
    config = layered(None, Path(name), {})
    warnings = [f"{variable} overrides the file" for variable in set_variables()]
    try:
        certificate = load_guard(config).certificate
        load_nodes(config)
        load_policy(config.policy, provider=config.provider)
    except OfframpError as error:
        raise OfframpError("; ".join([f"{name}: {error}", *warnings])) from None
    for key in LOG_KEYS:
        if (log := getattr(config, key)) and not log.parent.is_dir():
            warnings.append(f"{key}: there is no folder {log.parent}")
    if certificate and certificate.problem:
        warnings.append(certificate.problem)
    if no_address := [repr(node.name) for node in config.nodes if not node.address]:
        warnings.append(f"terminals are told no address for {', '.join(no_address[:8])}")
    warnings += _gateway_warnings(config)
    warnings += _price_warnings(config)
    summary = f"policy {config.policy} on {config.listen}, with {len(config.nodes)} listed nodes"
    if priced := sum(node.price_per_s > 0.0 for node in config.nodes):
        summary += f", {priced} with a price"
    if budget := config.budget:
        summary += f", and a budget of {budget.amount:g} in any {budget.period_s:g} s"
    return CheckResult("config", summary, warnings)


def _check_bundle(name: str) -> CheckResult:
    bundle = Bundle.read(bundle_path(name))
    named_bundle(bundle, name)  # fails if the model does not run
    metadata = bundle.metadata
    return CheckResult(
        "bundle", f"{metadata.kind}, revision {bundle.revision}, trained on {metadata.scenario}"
    )


def _check_file(name: str) -> CheckResult:
    try:
        if name in SHIPPED or name.endswith(".onnx"):
            return _check_bundle(name)
        return _check_scenario(name) or _check_config(name)
    except OfframpError as error:
        return CheckResult(error=str(error))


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
