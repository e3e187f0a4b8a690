"""How long a task's input takes to reach a node, and its output to come back.

Each way takes half the round trip, and the bytes over the link's rate. An input that an earlier
step left on the same node does not cross the link. One on another node is fetched first.
"""

from offramp_controller.core.decision.context import Candidate, Context
from offramp_controller.core.events import DEFAULT_RATE, UNKNOWN, PipelineStep, TaskRequest
from offramp_controller.core.nodes.node import NodeState
from offramp_controller.core.nodes.service import ServiceState
from offramp_controller.core.site import SiteState


def latency_s(request: TaskRequest, node: NodeState) -> float:
    measured = request.links.latencies_s
    own_s = UNKNOWN if measured is None else measured.get(node.name, UNKNOWN)
    return own_s if own_s >= 0.0 else node.latency_s(request.key.terminal)


def learned_output_s(service: ServiceState, terminal: str, rate: float) -> float:
    """At a guessed rate, a large output could keep a terminal from ever measuring the link."""
    return 0.0 if rate == DEFAULT_RATE else 8.0 * service.output_bytes.of(terminal) / rate


def uplink_rate(site: SiteState, given: float) -> float:
    return site.default_uplink_bits_per_s if given == DEFAULT_RATE else given


def fetch_s(context: Context, step: PipelineStep, place: str) -> float:
    """For the inputs that are neither at that place nor on the terminal."""
    total_s, links = 0.0, context.request.links
    for kept in step.kept:
        if kept.node != place and not kept.on_terminal:
            listed = kept.node in links.nodes
            rate = links.rates[links.nodes.index(kept.node)] if listed else DEFAULT_RATE
            total_s += 8.0 * kept.size_bytes / uplink_rate(context.site, rate or DEFAULT_RATE)
            if (node := context.site.nodes.by_name.get(kept.node)) is not None:
                total_s += latency_s(context.request, node)
    return total_s


def _output_stays(context: Context, step: PipelineStep, node: NodeState) -> bool:
    """Whether every step that needs it could run on the same node."""
    needed = False
    for later in step.later:
        if 0 in later.after:
            if later.pinned or context.site.nodes.service(later.service).offer(node) is None:
                return False
            needed = True
    return needed and node.incarnation > 0


def set_times(context: Context, candidate: Candidate, given_rate: float) -> None:
    request, node = context.request, candidate.node
    rate, one_way_s = uplink_rate(context.site, given_rate), latency_s(request, node) / 2.0
    size_bytes, before_s = request.size_bytes, 0.0
    if request.output_bytes >= 0.0:
        output_s = 8.0 * request.output_bytes / rate
    else:
        output_s = learned_output_s(context.service, request.key.terminal, given_rate)
    if (step := request.step) is not None:
        before_s = fetch_s(context, step, node.name)
        for kept in step.kept:
            size_bytes = (
                max(size_bytes - kept.size_bytes, 0.0) if kept.node == node.name else size_bytes
            )
        output_s = 0.0 if _output_stays(context, step, node) else output_s
    candidate.upload_s = before_s + one_way_s + 8.0 * size_bytes / rate
    candidate.return_s = one_way_s + output_s
