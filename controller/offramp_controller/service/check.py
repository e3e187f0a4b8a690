"""`offramp check`."""

from importlib.metadata import entry_points
from pathlib import Path
from typing import Annotated, NamedTuple

import typer

from offramp.access.guard import Guard
from offramp.errors import OfframpError
from offramp.installs import needs_install
from offramp.output import JsonFlag, note, print_json, printable
from offramp_controller import toml_files
from offramp_controller.policies import load_policy, named_bundle
from offramp_controller.policies.bundle import SHIPPED, Bundle, bundle_path
from offramp_controller.service.layers import layered, set_variables


class Verdict(NamedTuple):
    kind: str | None = None
    summary: str | None = None
    warnings: list[str] = []
    error: str | None = None


def _scenario(name: str) -> Verdict | None:
    """None: it is a daemon's configuration."""
    for point in entry_points(group="offramp.sites", name="check"):
        verdict: Verdict | None = point.load()(name)
        return verdict
    path = Path(name)
    if not (path.suffix or path.exists()) or "terminals" in toml_files.read(path):
        raise needs_install(f"checking {name} as a scenario", "full")
    return None


def _config(name: str) -> Verdict:
    """As `serve` would see it here, but without opening a port or the decision log."""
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
    if nameless := [repr(node.name) for node in config.nodes if not node.address]:
        warnings.append(f"terminals are told no address for {', '.join(nameless[:8])}")
    summary = f"policy {config.policy} on {config.listen}, with {len(config.nodes)} listed nodes"
    return Verdict("config", summary, warnings)


def _bundle(name: str) -> Verdict:
    bundle = Bundle.read(bundle_path(name))
    named_bundle(bundle, name)  # it tries the model
    about = bundle.metadata
    return Verdict(
        "bundle", f"{about.kind}, revision {bundle.revision}, trained on {about.scenario}"
    )


def _verdict(name: str) -> Verdict:
    try:
        if name in SHIPPED or name.endswith(".onnx"):
            return _bundle(name)
        return _scenario(name) or _config(name)
    except OfframpError as error:
        return Verdict(error=str(error))


def check(
    files: Annotated[list[str], typer.Argument(metavar="FILE...", help="TOML or .onnx files.")],
    json: JsonFlag = False,
) -> None:
    """Validate scenarios, daemon configurations and bundles. If any is wrong, exit with 1."""
    verdicts = {name: _verdict(name) for name in files}
    if json:
        print_json({"files": {name: verdict._asdict() for name, verdict in verdicts.items()}})
    else:
        for name, (kind, summary, warnings, error) in verdicts.items():
            if error:
                for line in f"offramp: {error}".split("\n"):
                    note(line)
                continue
            print(printable(f"{name} is a valid {kind}: {summary}."), flush=True)
            for warning in warnings:
                note(f"  Warning: {warning}.")
    if any(verdict.error for verdict in verdicts.values()):
        raise typer.Exit(1)
