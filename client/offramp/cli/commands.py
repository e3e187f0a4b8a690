"""The commands that talk to a live daemon."""

import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import grpc
import typer
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message

from offramp import words
from offramp.access.credentials import Credentials
from offramp.channel import connect
from offramp.cli.flags import JsonFlag, Target, TlsCa, TokenFile
from offramp.cli.watch import distance_and_price, node_state, spending_text, watch_status
from offramp.errors import UsageError
from offramp.output import print_json, print_table, printable
from offramp.v1 import operator_pb2, task_pb2, terminal_pb2
from offramp.v1.operator_pb2_grpc import OperatorServiceStub
from offramp.v1.terminal_pb2_grpc import TerminalServiceStub
from offramp.wire import DEFAULT_TARGET

_TIMEOUT_S = 10.0
_WATCH_TIMEOUT_S = 3.0  # how long --watch shows the last status of a daemon that hangs
_RELOAD_TIMEOUT_S = 60.0  # a large bundle, or CUDA, is slow to load


def _json_value(field: Any, value: Any) -> Any:
    if field.type == FieldDescriptor.TYPE_MESSAGE:
        return as_dict(value)
    if field.type == FieldDescriptor.TYPE_ENUM:
        return words.of_enum(field.enum_type).get(value)
    return value


def as_dict(message: Message) -> dict[str, Any]:
    """Every field, with numbers as numbers, enums as words, and None for what is unset."""
    fields: dict[str, Any] = {}
    for field in message.DESCRIPTOR.fields:
        value = getattr(message, field.name)
        if isinstance(value, Mapping):
            fields[field.name] = dict(sorted(value.items()))
        elif field.is_repeated:
            fields[field.name] = [_json_value(field, item) for item in value]
        elif field.has_presence and not message.HasField(field.name):
            fields[field.name] = None
        else:
            fields[field.name] = _json_value(field, value)
    return fields


def _print_learned(learned: operator_pb2.LearnedService) -> None:
    work = f"{learned.fixed_cycles:.3g}"
    if learned.sized_cycles:
        work += f" + {learned.sized_cycles:.3g} * (size / {learned.typical_size_bytes:,.0f} bytes)"
        work += f"^{learned.exponent:g}" if learned.exponent != 1 else ""
    print()
    runs = f"{learned.runs:,} runs" + (" that declared their work" if learned.work_declared else "")
    print(printable(f"Learned of {learned.service}, from {runs}: {work} cycles"))
    if learned.speeds:
        print_table(
            ["place", "kind", "GHz", f"ms for {learned.typical_size_bytes:,.0f} bytes", "runs"],
            (
                [
                    speed.name,
                    "terminal" if speed.placement == task_pb2.PLACEMENT_LOCAL else "node",
                    f"{speed.speed_hz / 1e9:.3g}",
                    f"{speed.typical_run_s * 1e3:,.1f}",
                    f"{speed.runs:,}",
                ]
                for speed in learned.speeds
            ),
        )
    if learned.spread:
        print(f"Run times vary by {learned.spread:.0%} of their estimate (one standard deviation)")
    for speed in learned.speeds:
        if speed.HasField("overruled_hz"):
            declared, found = f"{speed.overruled_hz / 1e9:.3g}", f"{speed.speed_hz / 1e9:.3g}"
            print(printable(f"Overruled: {speed.name} declares {declared} GHz and runs at {found}"))
    expected = "that they declare" if learned.work_declared else "of other terminals' tasks"
    for terminal, factor in sorted(learned.work_factors.items()):
        print(
            printable(f"Overruled: {terminal}'s tasks take {factor:.3g} times the work {expected}")
        )


def _print_status(reply: operator_pb2.StatusResponse) -> None:
    drop_rate = f"{reply.drop_rate:.3f}" if reply.HasField("drop_rate") else "none yet"
    counts = ", ".join(f"{n:,} {word}" for word, n in as_dict(reply.outcomes).items())
    print(printable(f"Policy {reply.policy}, revision {reply.policy_revision}"))
    print(f"Drop rate {drop_rate}, unreported share {reply.unreported_share:.3f}", end=", ")
    print(f"load CV {reply.load_cv:.2f}")
    print(f"{reply.decisions:,} decisions, {reply.fallbacks:,} fallbacks; {counts}")
    if spending := spending_text(reply):
        print(spending)
    if not reply.nodes:
        print("No nodes: start one, or list some with `offramp serve --config` or `--scenario`.")
        return
    extra = distance_and_price(reply.nodes)
    print_table(
        ["node", "state", "load", "tasks", *extra, "services"],
        (
            [
                status.node.name,
                node_state(status),
                f"{status.load_ratio:.2f}",
                str(status.tasks),
                *(cell(status) for cell in extra.values()),
                " ".join(offer.service for offer in status.node.services),
            ]
            for status in reply.nodes
        ),
    )
    for learned in reply.learned:
        _print_learned(learned)


def status(
    watch: Annotated[
        bool, typer.Option("--watch", help="Show nodes, load and the recent drop rate, live.")
    ] = False,
    interval: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="Between --watch's readings. [1]")
    ] = None,
    target: Target = DEFAULT_TARGET,
    tls_ca: TlsCa = None,
    token_file: TokenFile = None,
    json: JsonFlag = False,
) -> None:
    """Show a daemon's policy, outcomes and nodes, and the work and speeds it has learned."""
    if watch and json:
        raise UsageError("give --watch or --json, not both")
    if interval is not None and not watch:
        raise UsageError("--interval needs --watch")
    if interval is not None and not 0.1 <= interval <= 3600:
        raise UsageError(f"--interval must be from 0.1 to 3600 seconds, found {interval:g}")
    credentials = Credentials(tls_ca, token_file)

    def fetch() -> operator_pb2.StatusResponse:
        with connect(target, credentials) as channel:
            timeout_s = _WATCH_TIMEOUT_S if watch else _TIMEOUT_S
            reply: operator_pb2.StatusResponse = OperatorServiceStub(channel).Status(
                operator_pb2.StatusRequest(), timeout=timeout_s
            )
        return reply

    if watch:
        watch_status(fetch, target, interval or 1.0)
    elif json:
        print_json(as_dict(fetch()))
    else:
        _print_status(fetch())


def _print_decision(reply: terminal_pb2.DecideResponse) -> None:
    where = f"{words.PLACEMENTS[reply.placement]} {reply.node} {reply.address}".strip()
    risk = "; the deadline is at risk" if reply.at_risk else ""
    if reply.placement == task_pb2.PLACEMENT_REJECT:
        reason = words.MASK_REASONS.get(reply.refusal)
        where, risk = f"{where}: {words.explain_refusal(reason, reply.predicted_delay_s)}", ""
    elif reply.cpu_share:
        where += f": share {reply.cpu_share:.3g}, predicted delay {reply.predicted_delay_s:.3g} s"
    print(printable(where + risk))
    if reply.explanations:
        print_table(
            ["place", "score", "masked"],
            (
                [
                    entry.node or "(local)",
                    f"{entry.score:.4g}" if entry.HasField("score") else "",
                    words.MASK_REASONS.get(entry.masked, ""),
                ]
                for entry in reply.explanations
            ),
        )


def decide(
    service: Annotated[str, typer.Option(help="The service that the task needs.")],
    deadline: Annotated[float, typer.Option(metavar="SECONDS", help="The time left.")],
    work: Annotated[
        float | None, typer.Option(metavar="CYCLES", help="Its work. [learned]")
    ] = None,
    size: Annotated[float, typer.Option(metavar="BYTES", help="Its input.")] = 0.0,
    priority: Annotated[float | None, typer.Option(help="From 0 to 1.")] = None,
    terminal: Annotated[str, typer.Option(help="Who asks.")] = "command-line",
    local: Annotated[bool, typer.Option(help="Whether it may run locally.")] = True,
    best_effort: Annotated[
        bool, typer.Option("--best-effort", help="Place it even if it would be late.")
    ] = False,
    explain: Annotated[bool, typer.Option("--explain", help="Show each node's score.")] = False,
    target: Target = DEFAULT_TARGET,
    tls_ca: TlsCa = None,
    token_file: TokenFile = None,
    json: JsonFlag = False,
) -> None:
    """Ask where one task would run. It is booked like any other, and ends as unreported."""
    request = terminal_pb2.DecideRequest(
        terminal=printable(terminal),
        task_id=secrets.token_hex(8),
        service=printable(service),
        size_bytes=size,
        work_cycles=work,
        deadline_s=deadline,
        priority=priority,
        can_run_locally=local,
        best_effort=best_effort,
        explain=explain,
    )
    with connect(target, Credentials(tls_ca, token_file)) as channel:
        reply = TerminalServiceStub(channel).Decide(request, timeout=_TIMEOUT_S)
    if json:
        print_json(as_dict(reply))
    else:
        _print_decision(reply)


def _reload_all(stub: OperatorServiceStub) -> operator_pb2.ReloadResponse | None:
    """None: the daemon is of a release that reloads only its policy."""
    try:
        reply: operator_pb2.ReloadResponse = stub.Reload(
            operator_pb2.ReloadRequest(), timeout=_RELOAD_TIMEOUT_S
        )
    except grpc.RpcError as error:
        if error.code() != grpc.StatusCode.UNIMPLEMENTED:
            raise
        print("This daemon reloads only its policy. Restart it to apply anything else.")
        return None
    for line in reply.changes or ["nothing changed"]:
        print(printable(f"Reloaded: {line}"))
    if reply.needs_restart:
        print(printable(f"Not applied until a restart: {', '.join(reply.needs_restart)}"))
    return reply


def reload(
    policy: Annotated[
        str,
        typer.Option(help="Change only the policy: a rule, a shipped bundle or a bundle's path."),
    ] = "",
    target: Target = DEFAULT_TARGET,
    tls_ca: TlsCa = None,
    token_file: TokenFile = None,
) -> None:
    """Have a daemon apply its configuration and certificates anew. If any is bad, none is."""
    if policy.endswith(".onnx") and Path(policy).is_file():
        policy = str(Path(policy).resolve())  # the daemon's working directory may differ
    with connect(target, Credentials(tls_ca, token_file)) as channel:
        stub = OperatorServiceStub(channel)
        reply = (None if policy else _reload_all(stub)) or stub.ReloadPolicy(
            operator_pb2.ReloadPolicyRequest(policy=policy), timeout=_RELOAD_TIMEOUT_S
        )
    print(printable(f"Serving {reply.policy}, revision {reply.policy_revision}"))


def drain(
    node: Annotated[str, typer.Argument(help="The node's name.")],
    resume: Annotated[bool, typer.Option("--resume", help="End the drain instead.")] = False,
    target: Target = DEFAULT_TARGET,
    tls_ca: TlsCa = None,
    token_file: TokenFile = None,
) -> None:
    """Stop sending new tasks to a node."""
    with connect(target, Credentials(tls_ca, token_file)) as channel:
        request = operator_pb2.DrainNodeRequest(node=node, resume=resume)
        OperatorServiceStub(channel).DrainNode(request, timeout=_TIMEOUT_S)
    print(printable(f"{node} {'takes tasks again' if resume else 'is draining'}"))
