"""What the tests of agents, terminals and examples share."""

import socket
import time
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import node_services
import offramp
from offramp.channel import listen, open_channel
from offramp.v1.operator_pb2 import StatusRequest
from offramp.v1.operator_pb2_grpc import OperatorServiceStub
from processes import server_process

HELPERS = Path(__file__).parent
PATIENCE_S = 60.0


def until(condition):
    """Wait for `condition()` to be true, and return it."""
    give_up_s = time.monotonic() + PATIENCE_S
    while not (value := condition()):
        assert time.monotonic() < give_up_s, "the condition never came true"
        time.sleep(0.01)
    return value


def skip_ahead(daemon, seconds):
    """Move on the clock of a daemon in this process, which does not take that for a stall."""
    with daemon.locked():
        daemon._started_s -= seconds
        daemon._awake_s += seconds


def status(target):
    with open_channel(target) as channel:
        stub = OperatorServiceStub(channel)
        return stub.Status(StatusRequest(), timeout=PATIENCE_S, wait_for_ready=True)


def ready_nodes(target):
    return {node.node.name for node in status(target).nodes if not node.masked}


@contextmanager
def dead_address():
    """An address of ours at which connections are refused."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{held.getsockname()[1]}"


def start_agent(target, **settings):
    handlers = {handler.__name__: handler for handler in node_services.ALL}
    return offramp.Node(**{"target": target, "handlers": handlers, "drain_s": 0} | settings).start()


def start_agent_behind(relay, target, **settings):
    """It advertises the relay, which is pointed at whichever port the agent gets."""

    def listening(*arguments):
        relay.target = listen(*arguments)
        return relay.target

    with patch("offramp.node.agent.listen", listening):
        return start_agent(target, advertise=relay.address, **settings)


def node_process(app, target, *arguments, cwd=HELPERS):
    arguments = ["node", app, "--target", target, *arguments]
    return server_process(arguments, r"takes tasks on (\S+)\n", cwd=cwd)
