"""`offramp demo`."""

import signal
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from offramp.output import note, print_table
from offramp_sim.demo import live as live_site
from offramp_sim.demo import report
from offramp_sim.demo.daemon import running_daemon
from offramp_sim.demo.trials import one_window, run_trial
from offramp_sim.run import Run
from offramp_sim.scenario.model import load_scenario

# Each bundle, its scenario, the tasks to replay, and the rules beside it, the tuned one last.
_DEMOS = {
    "d3qn": ("reference", 12_500, ("random", "least-loaded", "greedy", "lookahead")),
    "bilevel": ("iot-busy", 2400, ("softmax", "random", "local", "threshold")),
}


def _write_report(out: Path) -> None:
    note("Starting a daemon and simulating the baselines.")
    trials = []
    with running_daemon("--clock", "replay") as daemon:
        for bundle, (scenario, tasks, rules) in _DEMOS.items():
            run = Run(load_scenario(scenario)).shortened(tasks)
            trials.append(trial := run_trial(daemon.grpc, run, bundle, rules))
            print(f"\n{report.title(trial)}\n")
            print_table(*report.table(trial))
        shares = one_window(daemon.grpc)
    print("", report.headline(trials), *map(report.finding, trials), sep="\n")
    report.build_report(trials, shares).write(out)
    print(f"\nThe report is in {out}")


def _run_live() -> None:
    for name in ("SIGTERM", "SIGHUP"):  # as Ctrl-C, so that the daemon is never left behind
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.default_int_handler)
    with suppress(KeyboardInterrupt), running_daemon() as daemon:
        print(
            f"A simulated site is running. Watch it at http://{daemon.metrics}/ui\n"
            f"or with: offramp status --watch --target {daemon.grpc}\n"
            f"Its node {live_site.CRASHING_NODE!r} crashes for {live_site.CRASH_FOR_S} s in every "
            f"{live_site.CRASH_EVERY_S} s, to show what trouble looks like. Ctrl-C stops it.",
            flush=True,
        )
        live_site.run_for_ever(daemon.grpc)


def demo(
    out: Annotated[Path, typer.Option(help="The report.")] = Path("offramp-demo.html"),
    live: Annotated[
        bool,
        typer.Option("--live", help="Write no report: keep a small site running, to watch it."),
    ] = False,
) -> None:
    """Serve the shipped policies, replay terminals against them, and write a report."""
    if live:
        _run_live()
    else:
        _write_report(out)
