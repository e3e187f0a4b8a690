"""Checks each message before anything acts on it."""

from collections.abc import Callable, Container, Sequence, Sized
from typing import TypeVar

from offramp.v1 import node_pb2, task_pb2, terminal_pb2
from offramp.words import DISCIPLINES, OUTCOMES, PLACEMENTS
from offramp_controller.core import limits
from offramp_controller.core.ask import Ask, State
from offramp_controller.core.refusals import BadRequest

T = TypeVar("T")
R = TypeVar("R")

# Wide enough for any real site, and narrow enough that no product or ratio overflows.
_LEAST, _MOST = 1e-9, 1e18
_TWICE = "lists the same one twice"


def name(field: str, value: str) -> None:
    if not 0 < len(value) <= limits.NAME_CHARACTERS:
        found = f"found {len(value)}" if value else "found none"
        raise BadRequest(field, f"expected 1 to {limits.NAME_CHARACTERS} characters, {found}")


def number(field: str, value: float, low: float = 0.0, high: float = _MOST) -> None:
    if not low <= value <= high:
        raise BadRequest(field, f"expected a number from {low:g} to {high:g}, found {value:g}")


def _enum(field: str, value: int, known: Container[int]) -> None:
    if value and value not in known:
        raise BadRequest(field, f"unknown value {value}")


def nested(field: str, item: T, check: Callable[[T], None]) -> None:
    try:
        check(item)
    except BadRequest as error:
        raise error.within(field) from None


def _at_most(field: str, items: Sized, most: int) -> None:
    if len(items) > most:
        raise BadRequest(field, f"expected at most {most} entries, found {len(items)}")


def each(field: str, items: Sequence[T], most: int, check: Callable[[T], R]) -> list[R]:
    _at_most(field, items, most)
    results: list[R] = []
    try:
        for item in items[:]:  # a slice of a message's list is quicker to walk
            results.append(check(item))
    except BadRequest as error:
        raise error.within(f"{field}[{len(results)}]") from None
    return results


def _distinct(field: str, names: Sequence[object]) -> None:
    if len(set(names)) < len(names):
        raise BadRequest(field, _TWICE)


def _key(key: task_pb2.TaskKey) -> None:
    name("key.terminal", key.terminal)
    name("key.task_id", key.task_id)


def _terminal_state(state: State) -> None:
    if state.speed_hz is not None:
        number("terminal_state.speed_hz", state.speed_hz, _LEAST)
    if state.free_cpu_share:
        number("terminal_state.free_cpu_share", state.free_cpu_share, 0.0, 1.0)
    if state.queue_cycles:
        number("terminal_state.queue_cycles", state.queue_cycles)
    if state.queue_s:
        number("terminal_state.queue_s", state.queue_s)
    number("terminal_state.battery_level", state.battery_level, 0.0, 1.0)
    number("terminal_state.channel_gain", state.channel_gain)
    if state.energy_j_per_cycle:
        number("terminal_state.energy_j_per_cycle", state.energy_j_per_cycle, 1e-40)
    number("terminal_state.transmit_power_w", state.transmit_power_w)


def _link(link: tuple[str, float | None]) -> None:
    node, rate = link
    name("node", node)
    if rate:
        number("uplink_bits_per_s", rate, _LEAST)


def _links(links: Sequence[tuple[str, float | None]]) -> None:
    longest = limits.NAME_CHARACTERS
    for node, rate in links:
        if not 0 < len(node) <= longest or (rate and not _LEAST <= rate <= _MOST):
            each("links", links, limits.NODES, _link)  # slower, and it says what is wrong
    if len(dict(links)) < len(links):
        raise BadRequest("links", _TWICE)


def decide(request: terminal_pb2.DecideRequest) -> Ask:
    _at_most("links", request.links, limits.NODES)
    ask = Ask(request)
    name("terminal", ask.key[0])
    name("task_id", ask.key[2])
    name("service", ask.service)
    number("size_bytes", ask.size_bytes)
    if ask.work_cycles is not None:
        number("work_cycles", ask.work_cycles, _LEAST)
    number("deadline_s", ask.deadline_s, _LEAST, limits.DEADLINE_S)
    if ask.priority:
        number("priority", ask.priority, 0.0, 1.0)
    if ask.clock_s:
        number("clock_s", ask.clock_s)
    _terminal_state(ask.state)
    _links(ask.links)
    if ask.reports is not None:
        nested("reports", ask.reports, reports)
    return ask


def batch(requests: Sequence[terminal_pb2.DecideRequest]) -> list[Ask]:
    asks = each("requests", requests, limits.TASKS_PER_BATCH, decide)
    if sum([ask.explain for ask in asks]) > limits.EXPLAINED_TASKS:
        raise BadRequest("requests", f"expected at most {limits.EXPLAINED_TASKS} with explain")
    if sum([len(ask.reports.reports) for ask in asks if ask.reports]) > limits.REPORTS_PER_CALL:
        raise BadRequest("requests", f"expected at most {limits.REPORTS_PER_CALL} reports in all")
    return asks


def _given_up(given_up: terminal_pb2.GivenUp) -> None:
    name("node", given_up.node)
    _enum("outcome", given_up.outcome, OUTCOMES)


def _report(report: terminal_pb2.Report) -> None:
    number("sequence", report.sequence, 1, 2**64)
    _key(report.key)
    name("service", report.service)
    _enum("outcome", report.outcome, OUTCOMES)
    _enum("placement", report.placement, PLACEMENTS)
    if report.node:
        name("node", report.node)
    number("delay_s", report.delay_s)
    number("energy_j", report.energy_j)
    number("run_s", report.run_s)
    number("size_bytes", report.size_bytes)
    each("given_up", report.given_up, 64, _given_up)


def reports(message: terminal_pb2.Reports) -> None:
    if message.reports:
        name("sender", message.sender)
    each("reports", message.reports, limits.REPORTS_PER_CALL, _report)


def _offer(offer: node_pb2.Offer) -> None:
    name("service", offer.service)
    if offer.HasField("speed_hz"):
        number("speed_hz", offer.speed_hz, _LEAST)


def node_spec(spec: node_pb2.NodeSpec) -> None:
    name("name", spec.name)
    if len(spec.address) > limits.ADDRESS_CHARACTERS:
        raise BadRequest("address", f"expected at most {limits.ADDRESS_CHARACTERS} characters")
    each("services", spec.services, limits.SERVICES, _offer)
    _distinct("services", [offer.service for offer in spec.services])
    for field in ("speed_hz", "queue_limit_cycles", "full_load_cycles"):
        if spec.HasField(field):
            number(field, getattr(spec, field), _LEAST)
    if spec.HasField("cores"):
        number("cores", spec.cores, 1, limits.CORES)
    _enum("discipline", spec.discipline, DISCIPLINES)
    number("energy_j_per_cycle", spec.energy_j_per_cycle)


def _attempt(attempt: node_pb2.HeldTask | node_pb2.EndedAttempt) -> None:
    _key(attempt.key)
    name("service", attempt.service)
    if attempt.HasField("work_cycles"):
        number("work_cycles", attempt.work_cycles, _LEAST)
    number("size_bytes", attempt.size_bytes)
    number("served_s", attempt.served_s)


def _held(task: node_pb2.HeldTask) -> None:
    _attempt(task)
    number("priority", task.priority, 0.0, 1.0)
    number("deadline_s", task.deadline_s, -_MOST, limits.DEADLINE_S)
    if task.HasField("cpu_share"):
        number("cpu_share", task.cpu_share, _LEAST, 1.0)


def _ended(attempt: node_pb2.EndedAttempt) -> None:
    _attempt(attempt)
    if attempt.outcome not in OUTCOMES:
        raise BadRequest("outcome", "expected how the attempt ended")


def heartbeat(request: node_pb2.HeartbeatRequest) -> None:
    nested("node", request.node, node_spec)
    number("sequence", request.sequence, 1, 2**64)
    each("held", request.held, 4 * limits.TASKS_PER_NODE, _held)
    each("ended", request.ended, limits.REPORTS_PER_CALL, _ended)
