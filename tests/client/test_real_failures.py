"""Real processes are killed and restarted while tasks flow."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import offramp
from node_services import digest
from processes import daemon_process
from real_site import node_process, ready_nodes, until

DEADLINE_S = 30.0


def test_every_task_gets_its_result_while_a_node_and_then_the_controller_restart(tmp_path):
    config = tmp_path / "offramp.toml"  # a busy host must not make a live node look silent
    config.write_text('version = 1\npolicy = "round-robin"\nheartbeat_interval_s = 0.5\n')
    with ExitStack() as stack:

        def start_node(name):
            return stack.enter_context(node_process("node_services:app", target, "--name", name))[0]

        def start_controller(listen):
            return stack.enter_context(daemon_process("--config", config, listen=listen))

        controller, target = start_controller("127.0.0.1:0")
        nodes = {name: start_node(name) for name in "ab"}
        until(lambda: ready_nodes(target) == {"a", "b"})
        terminal = stack.enter_context(offramp.Terminal(target))
        stop, results, errors = threading.Event(), [], []

        def send_tasks(thread):
            count = 0
            while not stop.wait(0.02):
                count += 1
                payload, local = b"%d %d" % (thread, count), digest if thread % 2 else None
                try:
                    result = terminal.run("digest", payload, deadline_s=DEADLINE_S, local=local)
                except offramp.TaskError as error:
                    errors.append(error)
                else:
                    assert result.output == digest(payload)
                    results.append(result)

        def await_result(wanted):
            seen = len(results)
            until(lambda: any(map(wanted, results[seen:])))

        threads = stack.enter_context(ThreadPoolExecutor(5))
        stack.callback(stop.set)
        senders = [threads.submit(send_tasks, thread) for thread in range(4)]

        for name in "ab":
            await_result(lambda result, name=name: result.place.node == name)

        gate = tmp_path / "gate"  # the node to die is the one that is running this task
        caught = threads.submit(terminal.run, "gate", bytes(gate), deadline_s=DEADLINE_S)
        agent = until(lambda: (mark := gate.with_suffix(".started")).exists() and mark.read_text())
        (victim,) = (name for name, process in nodes.items() if process.pid == int(agent))
        nodes[victim].kill()
        nodes[victim].wait()
        gate.touch()
        assert caught.result().output == b"opened"
        assert [place.node for place in caught.result().given_up] == [victim]

        start_node(victim)
        await_result(lambda result: result.place.node == victim)

        controller.kill()
        for local in (True, False):
            await_result(
                lambda r, local=local: not r.decision.by_controller and r.place.is_local == local
            )
        start_controller(target)
        for name in "ab":
            await_result(lambda r, name=name: r.decision.by_controller and r.place.node == name)

        stop.set()
        for sender in senders:
            sender.result(timeout=2 * DEADLINE_S)
    assert not errors
