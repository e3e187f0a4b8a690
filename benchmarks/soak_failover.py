"""Kills the first of two daemons under a terminal, and times the standby's first edge decision.

    python benchmarks/soak_failover.py [--rounds N]

It exits with 1 if any round takes 2 s or more. SIGSTOP stands for a host that has lost power.
"""

import argparse
import signal
import subprocess
import sys
import time

from daemons import TIMEOUT_S, daemon

import offramp

MOST_S = 2.0


def echo(payload: bytes) -> bytes:
    return payload


def until_edge_decision(terminal: offramp.Terminal) -> float:
    """The seconds until a controller sends a task to a node."""
    began_s = time.monotonic()
    while (took_s := time.monotonic() - began_s) < TIMEOUT_S:
        try:
            result = terminal.run("echo", b"", deadline_s=0.5)
            if result.decision.by_controller:
                return time.monotonic() - began_s
        except offramp.TaskError:
            pass
        time.sleep(0.01)
    return took_s


def fail(process: "subprocess.Popen[bytes]", targets: list[str], how: signal.Signals) -> float:
    node = offramp.Node(target=targets, handlers={"echo": echo})
    with node.start(), offramp.Terminal(targets) as terminal:
        until_edge_decision(terminal)
        process.send_signal(how)
        try:
            return until_edge_decision(terminal)
        finally:
            process.kill()


def main(rounds: int) -> int:
    worst_s = 0.0
    with daemon() as (_, standby, _):
        for how in (signal.SIGKILL, signal.SIGSTOP):
            times_s = []
            for _ in range(rounds):
                with daemon() as (process, first, _):
                    times_s.append(fail(process, [first, standby], how))
            print(f"{how.name}: {min(times_s):.3f} to {max(times_s):.3f} s over {rounds} rounds")
            worst_s = max(worst_s, *times_s)
    return int(worst_s >= MOST_S)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rounds", type=int, default=3)
    sys.exit(main(parser.parse_args().rounds))
