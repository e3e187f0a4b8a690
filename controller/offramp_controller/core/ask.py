"""A request for a decision as plain values. A message's fields are slow, so each is read once."""

from offramp.v1.terminal_pb2 import DecideRequest, TerminalState


class State:
    """A TerminalState, with the protocol's defaults for what it leaves unset."""

    __slots__ = (
        "battery_level",
        "channel_gain",
        "energy_j_per_cycle",
        "free_cpu_share",
        "queue_cycles",
        "queue_s",
        "speed_hz",
        "transmit_power_w",
        "waiting_tasks",
    )

    def __init__(self, state: TerminalState) -> None:
        has = state.HasField
        self.speed_hz = state.speed_hz if has("speed_hz") else None
        self.free_cpu_share = state.free_cpu_share if has("free_cpu_share") else None
        self.queue_cycles = state.queue_cycles
        self.queue_s = state.queue_s if has("queue_s") else None
        self.waiting_tasks = state.waiting_tasks
        self.battery_level = state.battery_level or (0.0 if has("battery_level") else 1.0)
        self.channel_gain = state.channel_gain or (0.0 if has("channel_gain") else 1.0)
        self.energy_j_per_cycle = state.energy_j_per_cycle
        self.transmit_power_w = state.transmit_power_w


class Ask:
    """A DecideRequest. None stands for an unset field."""

    __slots__ = (
        "can_run_locally",
        "clock_s",
        "deadline_s",
        "explain",
        "identity",
        "key",
        "links",
        "priority",
        "reaches_all",
        "reports",
        "service",
        "size_bytes",
        "state",
        "will_not_report",
        "work_cycles",
    )

    def __init__(self, request: DecideRequest) -> None:
        has = request.HasField
        self.key = request.terminal, request.terminal_incarnation, request.task_id
        self.service = request.service
        self.size_bytes = request.size_bytes
        self.work_cycles = request.work_cycles or (0.0 if has("work_cycles") else None)
        self.identity = self.service, self.size_bytes, self.work_cycles or 0.0  # a retry repeats it
        self.deadline_s = request.deadline_s
        self.priority = request.priority or (0.0 if has("priority") else None)
        self.can_run_locally = request.can_run_locally or not has("can_run_locally")
        self.state = State(request.terminal_state)
        self.links = [
            (
                link.node,
                link.uplink_bits_per_s or (0.0 if link.HasField("uplink_bits_per_s") else None),
            )
            for link in request.links[:]  # a slice is quicker to walk
        ]
        self.reaches_all = not self.links or request.links_are_partial
        self.explain = request.explain
        self.will_not_report = request.will_not_report
        self.reports = request.reports if has("reports") else None
        self.clock_s = request.clock_s if has("clock_s") else None
