"""Turns the core's answers into messages of the protocol."""

from functools import lru_cache
from itertools import islice
from typing import Final

from offramp.v1 import node_pb2, operator_pb2, task_pb2
from offramp.v1.terminal_pb2 import DecideResponse, Fallback
from offramp_controller.core import limits
from offramp_controller.core.decision.result import Assignment
from offramp_controller.core.enums import Placement
from offramp_controller.core.estimation.run_times import RunTimeEstimator, ServiceEstimate
from offramp_controller.core.nodes.load import NodeLoad, load_cv
from offramp_controller.core.tasks.totals import UNREPORTED, Totals

_LISTED_SPEEDS: Final = 2048  # in a status: the most recently measured
PLACEMENTS: Final = task_pb2.Placement.values()
_MASK_REASONS: Final = task_pb2.MaskReason.values()


# Serialised messages merge when they are joined, and parsing them is much quicker than setting
# their fields one by one. So whatever many replies share is serialised once.


@lru_cache(maxsize=2 * limits.NODES)
def _choice(placement: int, node: str, address: str, revision: str, epoch: str) -> bytes:
    part = DecideResponse(node=node, address=address, policy_revision=revision, epoch=epoch)
    part.placement, part.counts_round_trips = PLACEMENTS[placement], True
    return part.SerializeToString()


@lru_cache(maxsize=2 * limits.NODES)
def _fallback(node: str, address: str) -> bytes:
    placement = task_pb2.PLACEMENT_EDGE if node else task_pb2.PLACEMENT_LOCAL
    fallback = Fallback(placement=placement, node=node, address=address)
    return DecideResponse(fallbacks=[fallback]).SerializeToString()


def write_assignment(response: DecideResponse, assignment: Assignment, epoch: str) -> None:
    """`response` is new, or says that this assignment is deferred."""
    node, deferred = assignment.node, assignment.placement is Placement.DEFERRED
    name, address = ("", "") if node is None else (node.name, node.spec.address)
    parts = [_choice(int(assignment.placement), name, address, assignment.policy_revision, epoch)]
    if not deferred:
        for other in assignment.fallbacks:
            parts.append(_fallback(other.name, other.spec.address) if other else _fallback("", ""))
    response.MergeFromString(b"".join(parts))
    key = response.key
    key.terminal, key.task_id = assignment.key.terminal, assignment.key.task_id
    key.terminal_incarnation = assignment.key.incarnation
    response.priority, response.cpu_share = assignment.priority, assignment.cpu_share
    response.predicted_delay_s = assignment.predicted_delay_s
    if assignment.refusal:
        response.refusal = _MASK_REASONS[assignment.refusal]
    if assignment.reserved_s:
        response.reserved_s = assignment.reserved_s
    if assignment.at_risk:
        response.at_risk = True
    if assignment.closes_s or assignment.window:
        response.closes_clock_s = assignment.closes_s if deferred else 0.0
        response.window = assignment.window
    if assignment.explanations is not None and not response.explanations:
        for name, score, reason in assignment.explanations:
            response.explanations.add(node=name, score=score, masked=_MASK_REASONS[reason])


def _learned(known: ServiceEstimate) -> operator_pb2.LearnedService:
    curve = known.work.curve
    return operator_pb2.LearnedService(
        service=known.service,
        runs=known.runs,
        typical_size_bytes=curve.typical_size_bytes,
        fixed_cycles=curve.fixed_cycles,
        sized_cycles=curve.sized_cycles,
        exponent=curve.exponent,
        work_declared=known.work_declared,
        work_factors=known.work.factors,
    )


def learned_services(estimator: RunTimeEstimator) -> list[operator_pb2.LearnedService]:
    """Only what is not as declared."""
    services = {known: _learned(known) for known in estimator.estimates()}
    runs = dict.fromkeys(services, 0)
    latest = islice(reversed(estimator.by_age), _LISTED_SPEEDS)
    for known, host in sorted(latest, key=lambda pair: (-pair[1][0], pair[1][1])):
        message, speed, curve = services[known], known.speed(host), known.work.curve
        if speed is None or not speed.recent:
            continue
        runs[known] += len(speed.recent)
        message.spread += (speed.spread - message.spread) * len(speed.recent) / runs[known]
        if not speed.declared_hz or known.overrules(speed):
            message.speeds.add(
                placement=PLACEMENTS[host[0]],
                name=host[1],
                speed_hz=speed.measured_hz,
                typical_run_s=curve.cycles(curve.typical_size_bytes) / speed.measured_hz,
                runs=speed.runs,
                overruled_hz=speed.declared_hz or None,
            )
    listed = [m for m in services.values() if m.speeds or m.work_factors or not m.work_declared]
    return sorted(listed, key=lambda message: message.service)


def status(totals: Totals, loads: list[NodeLoad]) -> operator_pb2.StatusResponse:
    counts = totals.by_outcome()
    reported = sum(counts.values()) - counts[UNREPORTED]
    message = operator_pb2.StatusResponse(
        outcomes=operator_pb2.OutcomeCounts(**counts),
        load_cv=load_cv(loads),
        decisions=sum(list(totals.decisions)),
        fallbacks=totals.overruled,
        open_tasks=totals.open_tasks,
    )
    if reported:
        message.drop_rate = (reported - counts["on_time"]) / reported
    if any(counts.values()):
        message.unreported_share = counts[UNREPORTED] / sum(counts.values())
    for load in loads:
        message.nodes.add(
            node=node_pb2.NodeSpec.FromString(load.spec.message),
            masked=_MASK_REASONS[load.masked],
            load_ratio=load.load_ratio,
            tasks=load.tasks,
            configured=load.configured,
            set_aside=load.set_aside,
            latency_s=load.latency_s,
        )
    return message
