"""The states of the papers' own learners."""

from offramp_controller.core.kernels import cost, kernel, ledger
from offramp_controller.core.kernels.records import LOCAL, REJECT, Array, Belief

# R30. Each of the last five has a value for every node, and the mask one more, first, for local.
ROSCO_FEATURES = (
    *("size_bytes", "work_cycles", "deadline_s", "priority"),
    *("offers_service", "uplink_bits_per_s", "load", "higher_priority_load", "mask"),
)
TASK_PART = 4
OFFERS, UPLINKS, LOADS, HIGHER_LOADS, MASK = range(5)

# The paper's four parts. Its queue is "the size and number of tasks", the one in hand included.
DEVICE_FEATURES = ("channel_gain", "queue_work", "queue_tasks", "free_share", "battery_level")


def rosco_width(nodes: int) -> int:
    return TASK_PART + 5 * nodes + 1


@kernel
def start(part: int, nodes: int) -> int:
    """Where in the state one of the parts begins that have a value for every node."""
    return TASK_PART + part * nodes


@kernel.inner
def _rank_by_speed(belief: Belief, columns: Array) -> None:
    count = 0
    for handle in range(len(belief.nodes)):
        if belief.nodes[handle].registered:
            at, speed_hz = count, belief.nodes[handle].speed_hz
            while at and belief.nodes[columns[at - 1]].speed_hz < speed_hz:
                columns[at] = columns[at - 1]
                at -= 1
            columns[at] = handle
            count += 1


@kernel
def rosco_state(belief: Belief, columns: Array, state: Array) -> bool:
    """Write R30 into `state`, and into `columns` (N,) the handle of the node at each place.

    Names mean nothing here: nodes stand fastest first, and a service is known by the nodes that
    offer it (R5). False: the site has another number of nodes.
    """
    task, nodes = belief.task[0], len(columns)
    registered = 0
    for handle in range(len(belief.nodes)):
        registered += belief.nodes[handle].registered != 0
    if registered != nodes:
        return False
    _rank_by_speed(belief, columns)
    for i in range(len(state)):
        state[i] = 0.0
    state[0], state[1] = task.size_bytes, task.work_cycles
    state[2], state[3] = task.deadline_s, task.priority
    mask, held = state[start(MASK, nodes) :], belief.trial_held
    mask[0] = task.local_allowed
    for at in range(nodes):
        handle = columns[at]
        state[start(OFFERS, nodes) + at] = belief.offers[handle, task.service] > 0.0
        for k in range(task.links):
            if belief.links[k].node == handle:
                state[start(UPLINKS, nodes) + at] = belief.links[k].uplink_bits_per_s
        for k in range(task.options):
            if belief.options[k].node == handle:
                mask[1 + at] = 1.0
        node = cost.copy_queue(belief, belief.nodes[handle], belief.held[handle])
        ledger.advance(node, held, task.arrival_s)
        higher_cycles = 0.0
        for i in range(node.count):
            higher_cycles += held[i].left_cycles * (held[i].priority >= task.priority)  # R8
        if node.full_cycles > 0.0:
            state[start(LOADS, nodes) + at] = ledger.load_ratio(node)
            state[start(HIGHER_LOADS, nodes) + at] = higher_cycles / node.full_cycles
    return True


@kernel
def rosco_choice(belief: Belief, columns: Array, state: Array, values: Array, action: int) -> int:
    """The node that `action` names. An infeasible one runs locally, and counts as a fallback.

    REJECT: the `values` are not numbers.
    """
    task, nodes = belief.task[0], len(columns)
    for value in values:
        if not abs(value) < 1e30:
            return REJECT
    task.local_score = values[0]
    for k in range(task.options):
        for at in range(nodes):
            if belief.options[k].node == columns[at]:
                belief.options[k].score = values[1 + at]
    if not 0 <= action <= nodes or not state[start(MASK, nodes) + action]:
        task.fell_back = 1
        return LOCAL
    return int(columns[action - 1]) if action else LOCAL


@kernel
def device_state(belief: Belief, state: Array) -> None:
    """Write `DEVICE_FEATURES`, with the queue's work in mean deadlines of the terminal's CPU."""
    task = belief.task[0]
    queue_s = (task.queue_cycles + task.work_cycles) / task.speed_hz
    state[0] = min(task.channel_gain, 10.0)
    state[1] = min(queue_s / belief.site[0].mean_deadline_s, 10.0)
    state[2] = min(1.0 + task.waiting_tasks, 10.0)
    state[3] = task.free_share if task.free_share >= 0.0 else 1.0
    state[4] = task.battery_level
