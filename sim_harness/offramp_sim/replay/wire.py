"""Puts the simulated terminals' and nodes' events into the protocol's messages.

The world keeps the scenario's units. `speed` is scenario seconds per second on the wire.
Fields are set one by one, which is quicker than passing them to a constructor.
"""

import math
from typing import Final

from offramp.v1 import node_pb2, task_pb2, terminal_pb2
from offramp.wire import NO_NODE
from offramp_controller.core import events
from offramp_controller.service.encoding import PLACEMENTS

_OUTCOMES: Final = task_pb2.Outcome.values()


def _write_step(
    message: terminal_pb2.PipelineStep, step: events.PipelineStep, speed: float
) -> None:
    message.pipeline_id = step.pipeline.task_id
    for each in step.later:
        later = message.later.add(service=each.service, after=each.after, pinned=each.pinned)
        if each.work_cycles:
            later.work_cycles = each.work_cycles
        if each.local_s < math.inf:
            later.local_s = each.local_s / speed
    for kept in step.kept:
        message.kept.add(node=kept.node, size_bytes=kept.size_bytes, on_terminal=kept.on_terminal)


def write_request(
    message: terminal_pb2.DecideRequest, request: events.TaskRequest, speed: float
) -> None:
    key, terminal, state = request.key, request.terminal, message.terminal_state
    message.terminal, message.terminal_incarnation = key.terminal, key.incarnation
    message.task_id, message.service = key.task_id, request.service
    message.size_bytes, message.deadline_s = request.size_bytes, request.deadline_s / speed
    message.can_run_locally = request.can_run_locally
    message.best_effort = request.best_effort
    message.local_is_last_resort = request.local_is_last_resort
    if request.output_bytes >= 0.0:
        message.output_bytes = request.output_bytes
    if request.step is not None:
        _write_step(message.step, request.step, speed)
    if request.hold:
        message.hold, message.round_trip_s = True, request.round_trip_s / speed
    if request.priority is not None:
        message.priority = request.priority
    if request.work_cycles:
        message.work_cycles = request.work_cycles
    if terminal.speed_hz:
        state.speed_hz = terminal.speed_hz * speed
    if terminal.has_queue:
        state.free_cpu_share, state.waiting_tasks = terminal.free_share, terminal.waiting_tasks
        state.queue_cycles = terminal.queue_cycles
    if terminal.queue_s is not None:
        state.queue_s = terminal.queue_s / speed
    state.battery_level, state.channel_gain = terminal.battery_level, terminal.channel_gain
    state.energy_j_per_cycle = terminal.energy_j_per_cycle
    state.transmit_power_w = terminal.transmit_power_w * speed
    add = message.links.add
    for index, name in enumerate(request.links.nodes):
        link = add()
        link.node, link.uplink_bits_per_s = name, request.links.rates[index] * speed
    if not request.links.nodes:
        add(node=NO_NODE, uplink_bits_per_s=0.0)


def _write_key(message: task_pb2.TaskKey, key: events.TaskKey) -> None:
    message.terminal, message.terminal_incarnation = key.terminal, key.incarnation
    message.task_id = key.task_id


def _write_attempt(
    message: node_pb2.HeldTask | node_pb2.EndedAttempt, attempt: events.NodeAttempt, speed: float
) -> None:
    _write_key(message.key, attempt.key)
    message.service, message.served_s = attempt.service, attempt.served_s / speed
    if attempt.work_cycles:
        message.work_cycles = attempt.work_cycles
    if attempt.size_bytes is not None:
        message.size_bytes = attempt.size_bytes


def heartbeat(beat: events.Heartbeat, speed: float) -> node_pb2.HeartbeatRequest:
    message = node_pb2.HeartbeatRequest(sequence=beat.sequence)
    message.node.ParseFromString(beat.spec.message)
    if beat.spec.speed_hz:
        message.node.speed_hz = beat.spec.speed_hz * speed
    if beat.spec.latency_s > 0.0:
        message.node.latency_s = beat.spec.latency_s / speed
    message.node.price_per_s = beat.spec.price_per_s * speed
    for attempt in beat.held:
        _write_attempt(held := message.held.add(), attempt, speed)
        held.priority, held.cpu_share = attempt.priority, attempt.cpu_share
        held.deadline_s = attempt.left_s / speed
    for attempt in beat.ended:
        _write_attempt(ended := message.ended.add(), attempt, speed)
        ended.outcome = _OUTCOMES[attempt.outcome]
    return message


def reports(sent: events.Reports, part: list[events.Report], speed: float) -> terminal_pb2.Reports:
    """Some of a sender's reports."""
    message = terminal_pb2.Reports(sender=sent.sender, sender_incarnation=sent.incarnation)
    for report in part:
        _write_key((each := message.reports.add()).key, report.key)
        each.sequence, each.service, each.node = report.sequence, report.service, report.node
        each.outcome, each.placement = _OUTCOMES[report.outcome], PLACEMENTS[report.placement]
        each.delay_s, each.energy_j = report.delay_s / speed, report.energy_j
        if report.run_s is not None:
            each.run_s = report.run_s / speed
        if report.output_bytes >= 0.0:
            each.output_bytes = report.output_bytes
        if report.latency_s >= 0.0:
            each.latency_s = report.latency_s / speed
        each.is_step = report.is_step
        for node, outcome in report.given_up:
            each.given_up.add(node=node, outcome=_OUTCOMES[outcome])
    return message
