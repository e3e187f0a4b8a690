"""`offramp node`."""

import dataclasses
import logging
from typing import Annotated, Any

import typer

from offramp.cli.flags import (
    AccessPath,
    Insecure,
    TlsCa,
    TlsCert,
    TlsKey,
    TokenFile,
    takes_variables,
)
from offramp.errors import UsageError
from offramp.imports import import_object
from offramp.node.agent import Agent
from offramp.node.app import Node
from offramp.node.hangups import on_hangup
from offramp.node.settings import Discipline


def _address(text: str) -> Any:
    return typer.Option(metavar="HOST:PORT", help=text)


@takes_variables(
    queue_limit="queue_limit_tasks",
    speed="speed_hz",
    latency="latency_s",
    price="price_per_s",
    drain="drain_s",
)
def node(
    app: Annotated[
        str, typer.Argument(metavar="MODULE:OBJECT", help="An offramp.Node with its services.")
    ],
    name: Annotated[str | None, typer.Option(help="Unique in the site. [HOSTNAME-PORT]")] = None,
    target: Annotated[
        list[str] | None, _address("The daemon; repeat it for standbys. [127.0.0.1:50051]")
    ] = None,
    listen: Annotated[str | None, _address("For tasks. [127.0.0.1, a free port]")] = None,
    advertise: Annotated[str | None, _address("What terminals are told. [as --listen]")] = None,
    discipline: Annotated[
        Discipline | None, typer.Option(help="The order of service. [deadline]")
    ] = None,
    cores: Annotated[int | None, typer.Option(help="The cores to use. [1]")] = None,
    workers: Annotated[
        int | None, typer.Option(help="Under `shares`, the tasks run at once. [4 a core]")
    ] = None,
    concurrency: Annotated[
        int | None, typer.Option(help="The `async` tasks that overlap on each core. [none]")
    ] = None,
    queue_limit: Annotated[
        int | None, typer.Option(metavar="TASKS", help="Refuse any beyond so many. [256]")
    ] = None,
    speed: Annotated[
        float | None, typer.Option(metavar="HZ", help="Of one core. [learned]")
    ] = None,
    latency: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="The round trip to it. [learned]")
    ] = None,
    price: Annotated[
        float | None, typer.Option(metavar="PRICE/S", help="Of a second's run on a core. [0]")
    ] = None,
    drain: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="The longest wait at SIGTERM. [30]")
    ] = None,
    tls_ca: TlsCa = None,
    token_file: TokenFile = None,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
    access_file: AccessPath = None,
    insecure: Insecure = False,
) -> None:
    """Run a node's services. Flags override variables, then the object. SIGTERM drains it.

    SIGHUP makes it read its certificates and token again.
    """
    found = import_object(app)
    if not isinstance(found, Node):
        raise UsageError(f"{app} is a {type(found).__name__}, not an offramp.Node")
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("offramp").setLevel(logging.INFO)
    flags: dict[str, Any] = {
        "name": name,
        "target": target or None,
        "listen": listen,
        "advertise": advertise,
        "discipline": discipline,
        "cores": cores,
        "workers": workers,
        "concurrency": concurrency,
        "queue_limit_tasks": queue_limit,
        "speed_hz": speed,
        "latency_s": latency,
        "price_per_s": price,
        "drain_s": drain,
        "tls_ca": tls_ca,
        "token_file": token_file,
        "tls_cert": tls_cert,
        "tls_key": tls_key,
        "access_file": access_file,
        "insecure": insecure or None,
    }
    given = {key: value for key, value in flags.items() if value is not None}
    with on_hangup():
        Agent(dataclasses.replace(found, **given), imported_from=app).run_until_signalled()
