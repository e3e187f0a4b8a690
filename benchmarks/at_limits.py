"""Takes a daemon in this process to each limit of docs/limits.md, at its real value, and past it.

    python benchmarks/at_limits.py

It prints the time that each check took, and the process's memory. A check that fails raises.
"""

import itertools
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import grpc
import psutil
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

from offramp import health
from offramp.channel import MAX_CALLS, open_channel
from offramp.errors import OfframpError
from offramp.v1 import node_pb2, operator_pb2, operator_pb2_grpc, task_pb2, terminal_pb2
from offramp.v1.terminal_pb2_grpc import TerminalServiceStub
from offramp.wire import MAX_MESSAGE_BYTES
from offramp_controller.core import limits
from offramp_controller.service import decoding, servicers, terminal_service
from offramp_controller.service.config import Config
from offramp_controller.service.frontend import Frontend
from offramp_controller.service.server import Server

TIMEOUT_S = 120.0


def expect(found: object, wanted: object) -> None:
    if found != wanted:
        raise OfframpError(f"expected {wanted}, found {found}")


@contextmanager
def refused(amount: int) -> Iterator[None]:
    try:
        yield
    except OfframpError as error:
        expect(str(amount) in str(error), True)
    else:
        raise OfframpError(f"nothing was refused past {amount}")


def request(task_id: int, **fields: Any) -> terminal_pb2.DecideRequest:
    usual = {"terminal": "t", "service": "s", "work_cycles": 1.0, "deadline_s": limits.DEADLINE_S}
    return terminal_pb2.DecideRequest(task_id=str(task_id), best_effort=True, **(usual | fields))


def register(
    frontend: Frontend, name: str, service: str = "s", address: str = ""
) -> node_pb2.HeartbeatRequest:
    offers = [{"service": service}]
    spec = node_pb2.NodeSpec(name=name, services=offers, speed_hz=1.0, address=address)
    joined = frontend.register(node_pb2.RegisterRequest(node=spec), 0.0)
    return node_pb2.HeartbeatRequest(node=spec, incarnation=joined.incarnation, sequence=1)


def report(sequence: int, terminal: str) -> terminal_pb2.Report:
    """Of a local run, from which the terminal's speed is learned."""
    run = {"placement": task_pb2.PLACEMENT_LOCAL, "run_s": 0.1, "size_bytes": 1.0}
    key, outcome = {"terminal": terminal, "task_id": str(sequence)}, task_pb2.OUTCOME_ON_TIME
    return terminal_pb2.Report(sequence=sequence, key=key, service="s", outcome=outcome, **run)


def names_deadlines_and_explanations(frontend: Frontend) -> None:
    name, address = "n" * limits.NAME_CHARACTERS, "a" * limits.ADDRESS_CHARACTERS
    register(frontend, name, name, address)
    with refused(limits.NAME_CHARACTERS):
        register(frontend, name + "n")
    with refused(limits.ADDRESS_CHARACTERS):
        register(frontend, "a", address=address + "a")
    with refused(int(limits.DEADLINE_S)):
        decoding.decide(request(0, deadline_s=limits.DEADLINE_S + 1))
    fields = {"terminal": name, "service": name, "explain": True}
    asks = [request(task_id, **fields) for task_id in range(limits.EXPLAINED_TASKS + 1)]
    with refused(limits.EXPLAINED_TASKS):
        decoding.batch(asks)
    answers = [frontend.decide(decoding.decide(ask), 0.0) for ask in asks]
    expect(sum(bool(answer.explanations) for answer in answers), limits.EXPLAINED_TASKS)


def nodes_services_and_drains(frontend: Frontend) -> None:
    for index in range(limits.NODES - 1):
        frontend.heartbeat(register(frontend, str(index), str(index % limits.SERVICES)), 0.0)
    with refused(limits.SERVICES):
        register(frontend, "last", "new")
    last = register(frontend, "last", "0")
    with refused(limits.NODES):
        register(frontend, "more", "0")
    ask = decoding.decide(request(0, service="0", can_run_locally=False))
    expect(frontend.decide(ask, 0.0).node is not None, True)
    for name in list(frontend.site.nodes.by_name):
        frontend.drain(name, True, 0.0)
    frontend.leave("last", last.incarnation, 0.0)
    register(frontend, "more", "0")
    frontend.drain("more", True, 0.0)
    expect(sum(bool(node.masked) for node in frontend.status(0.0).nodes), limits.DRAINED_NAMES)


def bookings_and_held_tasks(frontend: Frontend) -> None:
    beat = register(frontend, "a")
    for task_id in range(limits.TASKS_PER_NODE + 1):
        frontend.decide(decoding.decide(request(task_id, can_run_locally=False)), 0.0)
    expect(frontend.status(0.0).nodes[0].tasks, limits.TASKS_PER_NODE)
    for task_id in range(4 * limits.TASKS_PER_NODE):
        beat.held.add(key={"terminal": "u", "task_id": str(task_id)}, service="s", deadline_s=9e3)
    frontend.heartbeat(beat, 0.0)
    expect(frontend.status(0.0).nodes[0].tasks, limits.ENTRIES_PER_NODE)
    beat.held.append(beat.held[0])
    with refused(4 * limits.TASKS_PER_NODE):
        frontend.heartbeat(beat, 0.0)


def ended_attempts(frontend: Frontend) -> None:
    beat = register(frontend, "a")
    for task_id in range(limits.REPORTS_PER_CALL + 1):
        key = {"terminal": "u", "task_id": str(task_id)}
        beat.ended.add(key=key, service="s", outcome=task_pb2.OUTCOME_ON_TIME)
    with refused(limits.REPORTS_PER_CALL):
        frontend.heartbeat(beat, 0.0)
    del beat.ended[-1]
    frontend.heartbeat(beat, 0.0)
    expect(len(frontend.site.tasks.by_key), limits.REPORTS_PER_CALL)


def reports_senders_and_speeds(frontend: Frontend) -> None:
    register(frontend, "a")
    many = [report(1 + index, "t") for index in range(limits.REPORTS_PER_CALL + 1)]
    with refused(limits.REPORTS_PER_CALL):
        frontend.report(terminal_pb2.Reports(sender="t", reports=many), 0.0)
    frontend.report(terminal_pb2.Reports(sender="t", reports=many[1:]), 0.0)
    frontend.report(terminal_pb2.Reports(sender="t", reports=many[:1]), 0.0)  # too far behind
    for name in map(str, range(limits.SENDERS + 1)):
        frontend.report(terminal_pb2.Reports(sender=name, reports=[report(1, name)]), 0.0)
    expect(frontend.status(0.0).outcomes.on_time, limits.REPORTS_PER_CALL + limits.SENDERS + 1)
    expect(len(frontend.site.run_times.by_age), limits.LEARNED_SPEEDS)


def remembered_tasks(frontend: Frontend) -> None:
    for task_id in range(limits.REMEMBERED_TASKS):
        frontend.decide(decoding.decide(request(task_id)), 0.0)
    with refused(limits.REMEMBERED_TASKS):
        frontend.decide(decoding.decide(request(-1)), 0.0)


def largest_message(server: Server, channel: grpc.Channel) -> None:
    """One that fits is read, and then refused for its service's name."""
    decide = TerminalServiceStub(channel).Decide
    for size, code in ((-100, "INVALID_ARGUMENT"), (0, "RESOURCE_EXHAUSTED")):
        ask = request(0, service="s" * (MAX_MESSAGE_BYTES + size))
        expect(decide.future(ask).code().name, code)


def largest_batch(server: Server, channel: grpc.Channel) -> None:
    asks = [request(i, explain=i < limits.EXPLAINED_TASKS) for i in range(limits.TASKS_PER_BATCH)]
    reply = TerminalServiceStub(channel).DecideBatch(terminal_pb2.DecideBatchRequest(requests=asks))
    expect(len(reply.responses), limits.TASKS_PER_BATCH)
    with refused(limits.TASKS_PER_BATCH):
        decoding.batch([*asks, request(-1)])


def unread_replies(server: Server, channel: grpc.Channel) -> None:
    """In process, since gRPC's buffers would take many replies first."""
    most, site = terminal_service.UNREAD_REPLIES, server.daemon.frontend.site
    asks = (terminal_pb2.DecideStreamRequest(request=request(i)) for i in range(2 * most))
    context: Any = SimpleNamespace(add_callback=id, is_active=lambda: True)
    replies = terminal_service.Terminals(server.daemon).DecideStream(asks, context)
    next(replies)
    ends_s = time.monotonic() + TIMEOUT_S
    while site.decisions < most and time.monotonic() < ends_s:
        time.sleep(0.01)
    time.sleep(0.2)
    expect(site.decisions, most)
    expect(1 + len(list(replies)), 2 * most)


def one_too_many(server: Server, start: Callable[[int], Any], most: int) -> None:
    with server.daemon.locked():
        calls = [start(index) for index in range(most + 1)]
        ends_s = time.monotonic() + TIMEOUT_S
        while not any(call.done() for call in calls) and time.monotonic() < ends_s:
            time.sleep(0.1)
    codes = [call.code() for call in calls]
    expect(codes.count(grpc.StatusCode.OK), most)
    expect(codes.count(grpc.StatusCode.RESOURCE_EXHAUSTED), 1)


def calls_from_terminals(server: Server, channel: grpc.Channel) -> None:
    decide = TerminalServiceStub(channel).Decide
    one_too_many(
        server, lambda index: decide.future(request(index)), terminal_service.CALLS_IN_FLIGHT
    )


def calls_for_held_tasks(server: Server, channel: grpc.Channel) -> None:
    decide, most, calls = TerminalServiceStub(channel).Decide, terminal_service.HELD_CALLS, []
    with server.daemon.locked() as (frontend, now_s):
        for name in "ab":
            spec = node_pb2.NodeSpec(name=name, services=[{"service": "s"}], speed_hz=1.0)
            frontend.controller.configured.add(decoding.node_spec(spec), now_s)
    for index in range(2 + most + 1):  # two get the servers' slots
        ask = request(index, work_cycles=TIMEOUT_S, hold=True, can_run_locally=False)
        calls.append(decide.future(ask))
        while frontend.site.decisions <= index and not calls[-1].done():
            time.sleep(0.001)
    time.sleep(0.5)
    codes = sorted(call.code().name for call in calls if call.done())
    expect(codes, ["OK", "OK", "RESOURCE_EXHAUSTED"])


def calls_of_all_kinds(server: Server, channel: grpc.Channel) -> None:
    status = operator_pb2_grpc.OperatorServiceStub(channel).Status
    one_too_many(server, lambda _: status.future(operator_pb2.StatusRequest()), MAX_CALLS)


def streams_and_watchers(server: Server, channel: grpc.Channel) -> None:
    done, opened = threading.Event(), []

    def then_wait(*messages: object) -> Iterator[object]:
        return itertools.chain(messages, iter(done.wait, True))

    decide = TerminalServiceStub(channel).DecideStream
    reflect = reflection_pb2_grpc.ServerReflectionStub(channel).ServerReflectionInfo
    watch = health_pb2_grpc.HealthStub(channel).Watch
    ask = terminal_pb2.DecideStreamRequest(request=request(0))
    question = reflection_pb2.ServerReflectionRequest(list_services="")
    for start, most in (
        (lambda: decide(then_wait(ask)), terminal_service.OPEN_STREAMS),
        (lambda: reflect(then_wait(question)), servicers.REFLECTION_STREAMS),
        (lambda: watch(health_pb2.HealthCheckRequest()), health.WATCHERS),
    ):
        for _ in range(most):
            opened.append(start())
            next(opened[-1])
        expect(start().code(), grpc.StatusCode.RESOURCE_EXHAUSTED)
    done.set()


@contextmanager
def serving(check: Callable[..., None]) -> Iterator[Server]:
    with Server(Config(policy="least-loaded", listen="127.0.0.1:0", metrics="off")) as server:
        began_s = time.perf_counter()
        yield server
        took_s, memory = time.perf_counter() - began_s, psutil.Process().memory_info().rss
        print(f"{check.__name__.replace('_', ' ')}: {took_s:.1f} s, {memory / 1e6:.0f} MB")


def main() -> None:
    for check in (
        *(largest_message, largest_batch, unread_replies),
        *(calls_from_terminals, calls_for_held_tasks, streams_and_watchers, calls_of_all_kinds),
    ):
        with serving(check) as server, open_channel(server.address) as channel:
            check(server, channel)
    for fill in (
        *(names_deadlines_and_explanations, nodes_services_and_drains, bookings_and_held_tasks),
        *(ended_attempts, reports_senders_and_speeds, remembered_tasks),
    ):
        with serving(fill) as server, server.daemon.locked() as (frontend, _):
            fill(frontend)


if __name__ == "__main__":
    main()
