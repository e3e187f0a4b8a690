"""`offramp demo`."""

import os
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from offramp.channel import connect
from offramp.errors import OfframpError
from offramp.output import TextTable, note, print_table
from offramp.v1 import node_pb2, operator_pb2, replay_pb2, terminal_pb2
from offramp.v1.node_pb2_grpc import NodeServiceStub
from offramp.v1.operator_pb2_grpc import OperatorServiceStub
from offramp.v1.replay_pb2_grpc import ReplayServiceStub
from offramp.v1.terminal_pb2_grpc import TerminalServiceStub
from offramp_controller.policies import load_policy
from offramp_sim.engine.simulation import simulate
from offramp_sim.evaluation.comparison import Comparison
from offramp_sim.evaluation.report import HtmlReport
from offramp_sim.evaluation.tuning import tuned
from offramp_sim.replay.harness import replay
from offramp_sim.run import Run
from offramp_sim.scenario.model import load_scenario

# Each bundle, its scenario, the tasks to replay, and its baselines, the strongest last.
_DEMOS = {
    "d3qn": ("reference", 12_500, ("random", "least-loaded", "greedy", "lookahead")),
    "bilevel": ("iot-busy", 2400, ("softmax", "random", "local", "threshold")),
}
_WINDOW_TASKS = {  # each task's priority and size in bytes
    "alarm": (0.9, 100e3),
    "video": (0.5, 800e3),
    "photo": (0.5, 300e3),
    "log": (0.1, 200e3),
}


@contextmanager
def _daemon() -> Iterator[str]:
    """Start a daemon in a process of its own. Yields its address once it serves."""
    command = [sys.executable, "-P", "-m", "offramp", "serve", "--clock", "replay"]
    command += ["--listen", "127.0.0.1:0", "--metrics", "off"]
    unconfigured = {k: v for k, v in os.environ.items() if not k.startswith("OFFRAMP_")}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=unconfigured) as process:
        try:
            line = ""
            for line in process.stderr or ():
                if ready := re.search(r"serving policy .* on (\S+)", line):
                    yield ready[1]
                    return
            raise OfframpError(f"the daemon did not start: {line.strip()}")
        finally:
            process.terminate()


def _use_policy(target: str, policy: str) -> None:
    with connect(target) as channel:
        OperatorServiceStub(channel).ReloadPolicy(operator_pb2.ReloadPolicyRequest(policy=policy))


def _one_window(target: str) -> TextTable:
    """Have the scheduler divide one node among a few tasks that arrive together."""
    _use_policy(target, "softmax")
    spec = node_pb2.NodeSpec(name="node", discipline=node_pb2.DISCIPLINE_SHARES)
    spec.services.add(service="demo")
    batch = terminal_pb2.DecideBatchRequest()
    for name, (priority, size_bytes) in sorted(_WINDOW_TASKS.items()):
        batch.requests.add(
            terminal="demo",
            task_id=name,
            service="demo",
            size_bytes=size_bytes,
            work_cycles=400 * size_bytes,
            deadline_s=2.0,
            priority=priority,
        )
    with connect(target) as channel:
        clock = ReplayServiceStub(channel)
        clock.Reset(replay_pb2.ResetRequest(window_s=0.1))
        NodeServiceStub(channel).Register(node_pb2.RegisterRequest(node=spec))
        TerminalServiceStub(channel).DecideBatch(batch)
        released = clock.AdvanceClock(replay_pb2.AdvanceClockRequest(clock_s=0.1)).released
    replies = [each.response for each in released]
    return ["task", "priority", "size (kB)", "CPU share"], [
        [
            reply.key.task_id,
            f"{reply.priority:g}",
            f"{_WINDOW_TASKS[reply.key.task_id][1] / 1000:g}",
            f"{reply.cpu_share:.3f}",
        ]
        for reply in replies
    ]


def _show(report: HtmlReport, title: str, text: str, table: TextTable) -> None:
    print(f"\n{title}\n{text}\n")
    print_table(*table)
    report.heading(title)
    report.paragraph(text)
    report.table(*table)


def demo(
    out: Annotated[Path, typer.Option(help="The report.")] = Path("offramp-demo.html"),
) -> None:
    """Serve the shipped policies, replay terminals against them, and write a report."""
    report = HtmlReport("Offramp demo")
    note("Starting a daemon and simulating the baselines.")
    with _daemon() as address:
        for bundle, (scenario, tasks, baselines) in _DEMOS.items():
            run = Run(load_scenario(scenario)).shortened(tasks)
            results = {
                name: [simulate(run, tuned(load_policy(name), run).policy)] for name in baselines
            }
            _use_policy(address, bundle)
            figures = replay(run, address, speed=None).figures
            comparison = Comparison(results | {bundle: [figures]}, baselines[-1])
            text = (
                f"{figures.tasks:,} tasks of one seed, decided by a live daemon over gRPC, with "
                f"{figures.violations} violations. The rules met the same tasks in the simulator; "
                f"{baselines[-1]} was tuned for this scenario."
            )
            _show(report, f"{bundle} on {scenario}", text, comparison.table())
            panels = {
                title: {name: comparison.interval(name, key).mean for name in comparison.results}
                for key, title in (("drop_rate", "Drop rate"), ("cost", "Cost"))
            }
            report.bars(panels, accented=[bundle])
        _show(
            report,
            "The scheduler divides a node",
            "Four offloads arrive in one window. In order of priority, each gets the softmax of "
            "its size among those still to be placed, times what is left of the node.",
            _one_window(address),
        )
    report.write(out)
    print(f"\nThe report is in {out}")
