"""`offramp replay`."""

from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer
from prometheus_client import CollectorRegistry, generate_latest

from offramp.access.credentials import Credentials
from offramp.access.guard import Guard
from offramp.cli.flags import JsonFlag, Target, TlsCa, TokenFile
from offramp.errors import UsageError
from offramp.files import write_atomically
from offramp.output import note, print_json
from offramp.wire import DEFAULT_TARGET, check_address
from offramp_controller.service.metrics_port import serve_metrics
from offramp_sim.commands.options import takes_run
from offramp_sim.commands.simulate import print_result, result
from offramp_sim.replay import harness
from offramp_sim.replay.metrics import HarnessMetrics
from offramp_sim.run import Run


def _print_notes(replayed: harness.Replayed) -> None:
    if replayed.counts_agree:
        note("The daemon's counts of outcomes equal the harness's.")
    else:
        note(f"The daemon counted {replayed.daemon_outcomes}, unlike the harness. Is it in use?")
    if timing := replayed.timing:
        note(
            f"Decision lag: {timing.mean_lag_s:.3g} s on average, {timing.max_lag_s:.3g} s at most."
        )
        if timing.fell_behind:
            note(
                f"The harness fell behind: it sent {timing.late_share:.1%} of the tasks late, by "
                f"up to {timing.max_behind_s:.3g} s, which adds to the drops. Lower --speed."
            )


@takes_run
def replay(
    run: Run,
    target: Target = DEFAULT_TARGET,
    tls_ca: TlsCa = None,
    token_file: TokenFile = None,
    speed: Annotated[
        float | None, typer.Option(help="On the wall clock, this many times as fast. [1]")
    ] = None,
    lockstep: Annotated[
        bool, typer.Option("--lockstep", help="Drive a daemon that has --clock replay.")
    ] = False,
    metrics: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Serve what the terminals see.")
    ] = None,
    metrics_file: Annotated[
        Path | None, typer.Option(help="Write what the terminals saw, in Prometheus's format.")
    ] = None,
    insecure: Annotated[
        bool, typer.Option("--insecure", help="Let --metrics listen beyond loopback.")
    ] = False,
    json: JsonFlag = False,
) -> None:
    """Run simulated terminals and nodes against a live daemon."""
    if lockstep and speed is not None:
        raise UsageError("give --speed or --lockstep, not both")
    if speed is not None and not 1e-4 <= speed <= 1e4:
        raise UsageError(f"--speed must be from 0.0001 to 10000, found {speed:g}")
    credentials = Credentials(tls_ca, token_file)
    seen = HarnessMetrics(run.scenario.all_services)
    registry = CollectorRegistry()
    registry.register(seen)
    with ExitStack() as stack:
        if metrics:
            check_address("--metrics", metrics)
            stack.callback(serve_metrics(registry, metrics, Guard(insecure=insecure)).shutdown)
        if not lockstep:
            note(f"Replaying for about {run.duration_s / (speed or 1.0):.3g} s.")
        replayed = harness.replay(
            run, target, None if lockstep else speed or 1.0, seen, credentials
        )
    _print_notes(replayed)
    values = result(run, replayed.policy, replayed.policy_revision, replayed.figures) | {
        "daemon_outcomes": replayed.daemon_outcomes,
        "timing": replayed.timing and asdict(replayed.timing),
    }
    (print_json if json else print_result)(values)
    if metrics_file:
        write_atomically(metrics_file, generate_latest(registry))
