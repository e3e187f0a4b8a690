"""Checks each message of the protocol, and turns it into the core's events.

A message's fields are slow to read, so each is read once.
"""

from collections.abc import Callable, Sequence, Sized
from typing import Final, TypeVar

from librt.vecs import append, vec

from offramp.v1 import node_pb2, task_pb2, terminal_pb2
from offramp_controller.core import events, limits
from offramp_controller.core.enums import Discipline, Outcome, Placement
from offramp_controller.errors import BadRequest

T = TypeVar("T")
R = TypeVar("R")

# Wide enough for any real site, and narrow enough that no product or ratio overflows.
_LEAST: Final = 1e-9
_MOST: Final = 1e18
_NAME_CHARACTERS: Final = limits.NAME_CHARACTERS
_TWICE: Final = "lists the same one twice"
_OUTCOMES: Final = list(Outcome)
_PLACEMENTS: Final = list(Placement)
_DISCIPLINES: Final = [Discipline.FIFO] + [member for member in Discipline if member > 0]


class DecideCall:
    """A DecideRequest: its task, and what rides along with it."""

    def __init__(
        self, request: events.TaskRequest, reports: events.Reports | None, clock_s: float | None
    ) -> None:
        self.request = request
        self.reports = reports
        self.clock_s = clock_s


def name(field: str, value: str) -> str:
    if not 0 < len(value) <= _NAME_CHARACTERS:
        found = f"found {len(value)}" if value else "found none"
        raise BadRequest(field, f"expected 1 to {_NAME_CHARACTERS} characters, {found}")
    return value


def number(field: str, value: float, low: float = 0.0, high: float = _MOST) -> float:
    if not low <= value <= high:
        raise BadRequest(field, f"expected a number from {low:g} to {high:g}, found {value:g}")
    return value


def _enum(field: str, value: int, members: list[T]) -> T:
    if not 0 <= value < len(members):
        raise BadRequest(field, f"unknown value {value}")
    return members[value]


def nested(field: str, item: T, decode: Callable[[T], R]) -> R:
    try:
        return decode(item)
    except BadRequest as error:
        raise error.within(field) from None


def _count(field: str, items: Sized, most: int) -> int:
    if (count := len(items)) > most:
        raise BadRequest(field, f"expected at most {most} entries, found {count}")
    return count


def each(field: str, items: Sequence[T], most: int, decode: Callable[[T], R]) -> list[R]:
    _count(field, items, most)
    results: list[R] = []
    try:
        for item in items[:]:  # a slice of a message's list is quicker to walk
            results.append(decode(item))
    except BadRequest as error:
        raise error.within(f"{field}[{len(results)}]") from None
    return results


def _key(key: task_pb2.TaskKey) -> events.TaskKey:
    terminal, task_id = name("key.terminal", key.terminal), name("key.task_id", key.task_id)
    return events.TaskKey(terminal, key.terminal_incarnation, task_id)


def _sequence(value: int) -> int:
    number("sequence", float(value), 1.0, 2.0**64)
    return value


def _terminal_state(message: terminal_pb2.TerminalState) -> events.TerminalState:
    state, has = events.TerminalState(), message.HasField
    if (speed_hz := message.speed_hz) or has("speed_hz"):
        state.speed_hz = number("terminal_state.speed_hz", speed_hz, _LEAST)
    if has("free_cpu_share"):
        state.has_queue = True
        state.free_share = number("terminal_state.free_cpu_share", message.free_cpu_share, 0.0, 1.0)
    state.queue_cycles = number("terminal_state.queue_cycles", message.queue_cycles)
    if has("queue_s"):
        state.queue_s = number("terminal_state.queue_s", message.queue_s)
    state.waiting_tasks = message.waiting_tasks
    if (level := message.battery_level) or has("battery_level"):
        state.battery_level = number("terminal_state.battery_level", level, 0.0, 1.0)
    if (gain := message.channel_gain) or has("channel_gain"):
        state.channel_gain = number("terminal_state.channel_gain", gain)
    if joules := message.energy_j_per_cycle:
        state.energy_j_per_cycle = number("terminal_state.energy_j_per_cycle", joules, 1e-40)
    state.transmit_power_w = number("terminal_state.transmit_power_w", message.transmit_power_w)
    return state


def _links(messages: Sequence[terminal_pb2.Link]) -> events.Uplinks:
    """Written out without `each`, since it is most of the time that a request takes to read."""
    nodes: list[str] = []
    latencies_s: dict[str, float] = {}
    rates = vec[float](capacity=_count("links", messages, limits.NODES))
    try:
        for link in list(messages[:]):
            node, rate = name("node", link.node), link.uplink_bits_per_s
            if rate:
                number("uplink_bits_per_s", rate, _LEAST)
            elif not link.HasField("uplink_bits_per_s"):
                rate = events.DEFAULT_RATE
            if latency_s := link.latency_s:
                latencies_s[node] = number("latency_s", latency_s)
            nodes.append(node)
            rates = append(rates, rate)
    except BadRequest as error:
        raise error.within(f"links[{len(nodes)}]") from None
    if len(set(nodes)) < len(nodes):
        raise BadRequest("links", _TWICE)
    links = events.Uplinks(nodes, rates)
    links.latencies_s = latencies_s or None
    return links


def _later_step(message: terminal_pb2.LaterStep) -> events.LaterStep:
    _count("after", message.after, limits.STEPS)
    step = events.LaterStep(name("service", message.service), list(message.after), message.pinned)
    if message.HasField("work_cycles"):
        step.work_cycles = number("work_cycles", message.work_cycles, _LEAST)
    if message.pinned or message.HasField("local_s"):
        step.local_s = number("local_s", message.local_s)
    return step


def _kept(message: terminal_pb2.KeptInput) -> events.KeptInput:
    size_bytes = number("size_bytes", message.size_bytes)
    return events.KeptInput(name("node", message.node), size_bytes, message.on_terminal)


def _step(message: terminal_pb2.PipelineStep, key: events.TaskKey) -> events.PipelineStep:
    pipeline_id = name("step.pipeline_id", message.pipeline_id)
    if pipeline_id == key.task_id:
        raise BadRequest("step.pipeline_id", "expected one that differs from task_id")
    later = each("step.later", message.later, limits.STEPS - 1, _later_step)
    for index, step in enumerate(later):
        if not step.after or max(step.after) > index:
            problem = f"expected one or more earlier steps, numbered from 0 to {index}"
            raise BadRequest(f"step.later[{index}].after", problem)
    pipeline = events.TaskKey(key.terminal, key.incarnation, pipeline_id)
    return events.PipelineStep(
        pipeline, later, each("step.kept", message.kept, limits.STEPS, _kept)
    )


def decide(message: terminal_pb2.DecideRequest) -> DecideCall:
    has, links = message.HasField, _links(message.links)
    terminal, task_id = name("terminal", message.terminal), name("task_id", message.task_id)
    request = events.TaskRequest(
        events.TaskKey(terminal, message.terminal_incarnation, task_id),
        name("service", message.service),
        number("size_bytes", message.size_bytes),
        number("deadline_s", message.deadline_s, _LEAST, limits.DEADLINE_S),
        _terminal_state(message.terminal_state),
        links,
    )
    request.reaches_all = not links.nodes or message.links_are_partial
    if (work_cycles := message.work_cycles) or has("work_cycles"):
        request.work_cycles = number("work_cycles", work_cycles, _LEAST)
    if (priority := message.priority) or has("priority"):
        request.priority = number("priority", priority, 0.0, 1.0)
    if message.hold:
        request.hold, request.round_trip_s = True, number("round_trip_s", message.round_trip_s)
    request.can_run_locally = message.can_run_locally or not has("can_run_locally")
    request.explain, request.will_not_report = message.explain, message.will_not_report
    request.best_effort = message.best_effort
    request.local_is_last_resort = message.local_is_last_resort
    if has("output_bytes"):
        request.output_bytes = number("output_bytes", message.output_bytes)
    if has("step"):
        request.step = _step(message.step, request.key)
    return DecideCall(
        request,
        nested("reports", message.reports, reports) if has("reports") else None,
        number("clock_s", message.clock_s) if has("clock_s") else None,
    )


def batch(messages: Sequence[terminal_pb2.DecideRequest]) -> list[DecideCall]:
    calls = each("requests", messages, limits.TASKS_PER_BATCH, decide)
    if len([call for call in calls if call.request.explain]) > limits.EXPLAINED_TASKS:
        raise BadRequest("requests", f"expected at most {limits.EXPLAINED_TASKS} with explain")
    if sum([len(call.reports.reports) for call in calls if call.reports]) > limits.REPORTS_PER_CALL:
        raise BadRequest("requests", f"expected at most {limits.REPORTS_PER_CALL} reports in all")
    return calls


def _given_up(message: terminal_pb2.GivenUp) -> tuple[str, Outcome]:
    return name("node", message.node), _enum("outcome", message.outcome, _OUTCOMES)


def _timing(message: terminal_pb2.Timing) -> events.Timing:
    timing, has = events.Timing(), message.HasField
    if has("deciding_s"):
        timing.deciding_s = number("timing.deciding_s", message.deciding_s)
    if has("waiting_s"):
        timing.waiting_s = number("timing.waiting_s", message.waiting_s)
    if has("transfer_s"):
        timing.transfer_s = number("timing.transfer_s", message.transfer_s)
    if has("running_s"):
        timing.running_s = number("timing.running_s", message.running_s)
    return timing


def _report(message: terminal_pb2.Report) -> events.Report:
    report = events.Report(
        _sequence(message.sequence),
        _key(message.key),
        name("service", message.service),
        _enum("outcome", message.outcome, _OUTCOMES),
    )
    report.placement = _enum("placement", message.placement, _PLACEMENTS)
    if node := message.node:
        report.node = name("node", node)
    report.delay_s = number("delay_s", message.delay_s)
    report.energy_j = number("energy_j", message.energy_j)
    if message.HasField("run_s"):
        report.run_s = number("run_s", message.run_s)
    if message.HasField("size_bytes"):
        report.size_bytes = number("size_bytes", message.size_bytes)
    if message.HasField("output_bytes"):
        report.output_bytes = number("output_bytes", message.output_bytes)
    if latency_s := message.latency_s:
        report.latency_s = number("latency_s", latency_s)
    if message.HasField("timing"):
        report.timing = _timing(message.timing)
    report.is_step = message.is_step
    if given_up := message.given_up:
        report.given_up = tuple(each("given_up", given_up, 64, _given_up))
    return report


def reports(message: terminal_pb2.Reports) -> events.Reports:
    decoded = each("reports", message.reports, limits.REPORTS_PER_CALL, _report)
    sender = name("sender", message.sender) if decoded else ""
    return events.Reports(sender, message.sender_incarnation, decoded)


def _offer(offer: node_pb2.Offer) -> tuple[str, float]:
    speed_hz = number("speed_hz", offer.speed_hz, _LEAST) if offer.HasField("speed_hz") else 0.0
    return name("service", offer.service), speed_hz


def node_spec(message: node_pb2.NodeSpec, most_services: int = limits.SERVICES) -> events.NodeSpec:
    has, node = message.HasField, name("name", message.name)
    if len(message.address) > limits.ADDRESS_CHARACTERS:
        raise BadRequest("address", f"expected at most {limits.ADDRESS_CHARACTERS} characters")
    offers = each("services", message.services, most_services, _offer)
    speed_hz = number("speed_hz", message.speed_hz, _LEAST) if has("speed_hz") else 0.0
    spec = events.NodeSpec(node, speed_hz, {service: hz or speed_hz for service, hz in offers})
    if len(spec.speeds_hz) < len(offers):
        raise BadRequest("services", _TWICE)
    if has("queue_limit_cycles"):
        limit_cycles = number("queue_limit_cycles", message.queue_limit_cycles, _LEAST)
        spec.queue_limit_cycles = spec.full_load_cycles = limit_cycles
    if has("full_load_cycles"):
        spec.full_load_cycles = number("full_load_cycles", message.full_load_cycles, _LEAST)
    if has("queue_limit_tasks"):
        spec.queue_limit_tasks = message.queue_limit_tasks
    if has("cores"):
        spec.cores = int(number("cores", message.cores, 1.0, limits.CORES))
    spec.discipline = _enum("discipline", message.discipline, _DISCIPLINES)
    spec.cancels_running = message.cancels_running or not has("cancels_running")
    spec.energy_j_per_cycle = number("energy_j_per_cycle", message.energy_j_per_cycle)
    if has("latency_s"):
        spec.latency_s = number("latency_s", message.latency_s)
    spec.price_per_s = number("price_per_s", message.price_per_s)
    spec.address, spec.draining = message.address, message.draining
    spec.message = message.SerializeToString()
    return spec


def _attempt(message: node_pb2.HeldTask | node_pb2.EndedAttempt) -> events.NodeAttempt:
    key, service = _key(message.key), name("service", message.service)
    attempt = events.NodeAttempt(key, service, 0.0, number("served_s", message.served_s))
    if (work_cycles := message.work_cycles) or message.HasField("work_cycles"):
        attempt.work_cycles = number("work_cycles", work_cycles, _LEAST)
    if message.HasField("size_bytes"):
        attempt.size_bytes = number("size_bytes", message.size_bytes)
    return attempt


def _held(message: node_pb2.HeldTask) -> events.NodeAttempt:
    attempt = _attempt(message)
    attempt.priority = number("priority", message.priority, 0.0, 1.0)
    attempt.left_s = number("deadline_s", message.deadline_s, -_MOST, limits.DEADLINE_S)
    if message.HasField("cpu_share"):
        attempt.cpu_share = number("cpu_share", message.cpu_share, _LEAST, 1.0)
    return attempt


def _ended(message: node_pb2.EndedAttempt) -> events.NodeAttempt:
    attempt = _attempt(message)
    if not 0 < message.outcome < len(_OUTCOMES):
        raise BadRequest("outcome", "expected how the attempt ended")
    attempt.outcome = _OUTCOMES[message.outcome]
    return attempt


def heartbeat(
    message: node_pb2.HeartbeatRequest, known: events.NodeSpec | None
) -> events.Heartbeat:
    """`known` is the node's spec so far, which is used again if it has not changed."""
    partial = message.partial
    if known is None or not (partial or known.message == message.node.SerializeToString()):
        known = nested("node", message.node, node_spec)
    beat = events.Heartbeat(known, message.incarnation, _sequence(message.sequence))
    beat.partial = partial
    beat.held = each("held", message.held, 4 * limits.TASKS_PER_NODE, _held)
    beat.ended = each("ended", message.ended, limits.REPORTS_PER_CALL, _ended)
    return beat
