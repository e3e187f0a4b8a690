"""`offramp serve`."""

import functools
import logging
import signal
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from typing import Annotated, Literal

import typer

from offramp.cli.flags import AccessPath, Insecure, TlsCert, TlsKey
from offramp.installs import description, installed, needs_install
from offramp.waiting import next_item
from offramp_controller import BUILD_STATUS
from offramp_controller.policies.bundle import Provider
from offramp_controller.service.gc_tuning import short_pauses
from offramp_controller.service.layers import layered
from offramp_controller.service.server import Server
from offramp_controller.settings import PlacementName

log = logging.getLogger("offramp")


def serve(
    policy: Annotated[
        str | None,
        typer.Option(help="A rule, a shipped bundle, a bundle's path or MODULE:OBJECT. [d3qn]"),
    ] = None,
    listen: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="For gRPC. [127.0.0.1:50051]")
    ] = None,
    metrics: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Or `off`. [127.0.0.1:9464]")
    ] = None,
    gateway: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Proxy HTTP requests from here. [off]")
    ] = None,
    servers: Annotated[
        list[str] | None,
        typer.Option(
            "--server", metavar="[NAME=]URL", help="Add a model server as a node. Repeat for each."
        ),
    ] = None,
    config: Annotated[
        Path | None,
        typer.Option(envvar="OFFRAMP_CONFIG", help="A TOML file of settings and nodes."),
    ] = None,
    scenario: Annotated[
        str | None,
        typer.Option(
            envvar="OFFRAMP_SCENARIO",
            help="Take the nodes, weights, priorities, window and admission of this scenario.",
        ),
    ] = None,
    placement: Annotated[
        PlacementName | None,
        typer.Option(help="`softmax` leaves every edge choice to the scheduler. [policy]"),
    ] = None,
    window: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="The scheduling window. [0.002]")
    ] = None,
    clock: Annotated[
        Literal["wall", "replay"] | None,
        typer.Option(help="`replay` takes the time from requests, for replay --lockstep. [wall]"),
    ] = None,
    provider: Annotated[Provider | None, typer.Option(help="Where bundles run. [cpu]")] = None,
    decision_log: Annotated[
        Path | None, typer.Option(help="Append a line of JSON to this file for each decision.")
    ] = None,
    outcome_log: Annotated[
        Path | None, typer.Option(help="Append a line of JSON to this file as each task ends.")
    ] = None,
    state_dir: Annotated[
        Path | None,
        typer.Option(help="Keep learned run times, drains and spending in this folder."),
    ] = None,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
    tls_ca: Annotated[
        Path | None, typer.Option(help="Trust this authority (PEM) too, for https servers.")
    ] = None,
    access_file: AccessPath = None,
    insecure: Insecure = False,
) -> None:
    """Run the daemon. SIGHUP reloads its configuration; SIGTERM finishes the calls in flight.

    Flags override OFFRAMP_KEY variables, which override the keys of the file.
    """
    signals: SimpleQueue[int] = SimpleQueue()

    def note(number: int, _: object) -> None:
        signals.put(number)

    if hasattr(signal, "SIGHUP"):  # from now on, since by default it ends the process
        signal.signal(signal.SIGHUP, note)
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    log.setLevel(logging.INFO)
    flags = {
        "policy": policy,
        "listen": listen,
        "metrics": metrics,
        "gateway": gateway,
        "placement": placement,
        "window_s": window,
        "clock": clock,
        "provider": provider,
        "decision_log": decision_log,
        "outcome_log": outcome_log,
        "state_dir": state_dir,
        "tls_cert": tls_cert,
        "tls_key": tls_key,
        "tls_ca": tls_ca,
        "access_file": access_file,
        "insecure": insecure or None,
    }
    if scenario and installed() != "full":
        raise needs_install("--scenario (or OFFRAMP_SCENARIO)", "full")
    read_config = functools.partial(layered, scenario, config, flags, servers or ())
    settings = read_config()
    log.log(logging.INFO if BUILD_STATUS == "compiled" else logging.WARNING, description())
    with Server(settings, read_config=read_config) as server, short_pauses():
        signal.signal(signal.SIGINT, note)
        signal.signal(signal.SIGTERM, note)
        scheme = "https" if settings.tls_cert else "http"
        if server.metrics_address:
            log.info("live page on %s://%s/ui", scheme, server.metrics_address)
        if server.gateway_address:
            log.info("gateway on %s://%s", scheme, server.gateway_address)
        if server.metrics_address:
            log.info("metrics on %s://%s/metrics", scheme, server.metrics_address)
        log.info("serving policy %r on %s", settings.policy, server.address)
        while next_item(signals) not in (signal.SIGINT, signal.SIGTERM):
            with suppress(Exception):  # it has been logged, and the daemon serves on
                server.reloader.reload()
        log.info("stopping")
