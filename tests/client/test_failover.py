"""A site with a standby controller."""

import signal

import pytest

import offramp
from processes import daemon_process
from real_site import PATIENCE_S, dead_address, ready_nodes, start_agent, status, until


def test_decisions_move_to_the_standby_and_back(serve):
    standby = serve(policy="least-loaded").address
    with daemon_process("--policy", "least-loaded") as (process, first):
        targets = [first, standby]
        with start_agent(targets, name="a"), offramp.Terminal(",".join(targets)) as terminal:
            until(lambda: ready_nodes(first) == ready_nodes(standby) == {"a"})

            def decided_by_standby():
                before = status(standby).decisions
                decision = terminal.decide(
                    "digest", size_bytes=1, deadline_s=PATIENCE_S, can_run_locally=False
                )
                terminal.report(decision)
                if decision.by_controller and decision.place:
                    return status(standby).decisions > before
                return None

            until(lambda: decided_by_standby() is False)
            process.send_signal(signal.SIGSTOP)  # as silent as a host that has lost power
            until(decided_by_standby)
            process.send_signal(signal.SIGCONT)
            until(lambda: decided_by_standby() is False)
            process.kill()
            until(decided_by_standby)
            until(lambda: status(standby).outcomes.on_time)


def test_a_dead_first_controller_costs_no_task_its_decision(serve):
    standby = serve(nodes=[{"name": "a", "services": ["detect"]}]).address
    with dead_address() as dead, offramp.Terminal([dead, standby]) as terminal:
        decision = terminal.decide(
            "detect", size_bytes=1, deadline_s=PATIENCE_S, can_run_locally=False
        )
    assert (decision.by_controller, decision.place.node) == (True, "a")


def test_every_controller_hears_of_each_attempt_once_and_of_the_leaving(serve):
    targets = [serve(heartbeat_interval_s=interval_s).address for interval_s in (0.2, 0.5)]
    with dead_address() as dead, start_agent([dead, *targets], name="a"):
        until(lambda: all(map(ready_nodes, targets)))
        with offramp.Terminal(targets) as terminal:
            for _ in range(3):
                terminal.run("digest", b"x", deadline_s=PATIENCE_S)
    for target in targets:
        assert not status(target).nodes
        assert status(target).learned[0].runs == 3


@pytest.mark.parametrize("target", [[], "127.0.0.1:1,", ["127.0.0.1:1", 2]])
def test_a_bad_list_of_controllers_is_refused(target):
    for make in (offramp.Terminal, offramp.Node):
        with pytest.raises(offramp.UsageError, match="target: expected HOST:PORT"):
            make(target=target)
