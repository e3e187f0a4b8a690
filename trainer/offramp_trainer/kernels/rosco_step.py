"""What RoSCo's learners see of a decision: the state, and the printed reward of each action."""

from offramp_controller.arrays import Array
from offramp_controller.core.kernels import cost, paper_states
from offramp_controller.core.kernels.records import Belief
from offramp_trainer.kernels import kernel

TASK_TERMS, LOAD_TERM = range(2)


@kernel
def observe(belief: Belief, columns: Array, state: Array, rewards: Array) -> float:
    """Write R30 into `state`, and R29 in its two parts into `rewards` (1 + N, 2).

    An infeasible action runs locally, and has that reward. Returns the time, or −1 if the site
    has another number of nodes.
    """
    if not paper_states.rosco_state(belief, columns, state):
        return -1.0
    site, task, nodes = belief.site[0], belief.task[0], len(columns)
    loads, penalty = paper_states.start(paper_states.LOADS, nodes), 0.0
    for at in range(nodes):
        penalty += site.load_weight * state[loads + at] ** 2 / nodes  # R20
    local_cost = task.local_cost
    if task.local_allowed:  # as printed, the delay is not capped at the deadline
        local_cost += site.delay_weight * max(task.local_delay_s / task.deadline_s - 1.0, 0.0)
    for action in range(1 + nodes):
        rewards[action, TASK_TERMS] = site.drop_weight - local_cost
        rewards[action, LOAD_TERM] = -penalty
    for k in range(task.options):
        option = belief.options[k]
        added = cost.load_cost(site, option)
        for at in range(nodes):
            if columns[at] == option.node:
                rewards[1 + at, TASK_TERMS] = site.drop_weight - (option.cost - added)
                rewards[1 + at, LOAD_TERM] = -penalty - added
    return float(task.arrival_s)
