"""The compiled driver: it plays the daemon's part with the same kernels, and no names or wire.

A lockstep replay sends the same events through the daemon, and must reach the same decisions.
"""

from offramp_controller.core.kernels import decision, reconcile, rules, scheduler
from offramp_controller.core.kernels.records import OFFLOAD, Belief, Record
from offramp_controller.core.kernels.survey import survey
from offramp_sim.kernels import events, kernel
from offramp_sim.kernels.dispatch import dispatch
from offramp_sim.kernels.records import MISSED, ON_TIME, REFUSED, TELL_ENDED, TELL_HELD, Truth
from offramp_sim.kernels.terminals import arrive

# Why `resume` returned.
CHOOSE, GROW, FEED, FINISHED = range(4)


@kernel.inner
def _heartbeat(truth: Truth, belief: Belief, node: int, now_s: float) -> bool:
    """Deliver one node's report. False: the belief must grow, and the report be sent again."""
    world, host, stated = truth.world[0], truth.hosts[node], belief.task[0]
    needed, first_held = belief.nodes[node].count, world.arrived
    for row in range(world.oldest, world.arrived):
        if (truth.tasks[row].node == node) & (truth.tasks[row].attempt_news == TELL_HELD):
            needed, first_held = needed + 1, min(first_held, row)
    belief.site[0].most_held = max(belief.site[0].most_held, needed)
    if decision.cramped(belief):
        return False
    if host.told_incarnation != host.known_incarnation:
        host.known_incarnation = host.told_incarnation
        reconcile.enrol(belief, node, now_s)
    reconcile.begin(belief, node, now_s)
    belief.nodes[node].speed_hz = host.told_speed_hz
    for row in range(world.oldest, world.arrived):
        task = truth.tasks[row]
        if task.node == node and task.attempt_news == TELL_ENDED:
            reconcile.ended(belief, node, task.handle)
            task.attempt_known = 1
            if task.attempt == ON_TIME:
                reconcile.measured(belief, node, task.work_cycles, task.served_s)
    # After the ended ones, as in the daemon: what they show of the work error is used here.
    for row in range(first_held, world.arrived):
        task = truth.tasks[row]
        if task.node == node and task.attempt_news == TELL_HELD:
            stated.handle, stated.work_cycles = task.handle, task.work_cycles
            stated.priority, stated.share = task.priority, task.share
            stated.deadline_s = task.sent_deadline_s
            left_s = task.arrival_s + task.deadline_s - world.gathered_s
            reconcile.listed(belief, node, left_s, task.told_served_s)
    reconcile.finish(belief, node)
    return True


@kernel.inner
def _deliver(truth: Truth, belief: Belief, now_s: float) -> bool:
    world = truth.world[0]
    for node in range(world.nodes):
        if truth.hosts[node].told_incarnation:
            if not _heartbeat(truth, belief, node, now_s):
                return False
            truth.hosts[node].told_incarnation = 0
    for row in range(world.oldest, world.arrived):
        task = truth.tasks[row]
        booked = task.node >= 0 and not task.attempt_known
        left = task.outcome != MISSED or task.attempt == REFUSED
        if task.outcome_news == TELL_ENDED and booked and left:
            reconcile.release(belief, task.node, task.handle, now_s)
    events.told(truth)
    return True


@kernel.inner
def _carry_out(truth: Truth, belief: Belief, node: int, share: float) -> None:
    task = belief.task[0]
    decision.settle(belief, node, share)
    if task.node != OFFLOAD:
        dispatch(truth, task, task.arrival_s)


@kernel
def resume(truth: Truth, belief: Belief, rule: Record, node: int, share: float) -> int:
    """Run until the caller is needed. After CHOOSE, call again with its `node` and `share`."""
    world, site = truth.world[0], belief.site[0]
    while True:
        if world.choosing:
            world.choosing = 0
            _carry_out(truth, belief, node, share)
        kind, now_s = events.next_event(truth, site.closes_s)
        if kind == events.ARRIVAL:
            if decision.cramped(belief) or events.cramped(truth):
                return GROW
            arrive(truth, belief.task[0], belief.links)
            survey(belief, now_s)
            world.choosing = 1
            if rule.kind == rules.EXTERNAL:
                return CHOOSE
            node, share = rules.choose(belief, rule)
        elif kind == events.TIME_UP:
            for i in range(scheduler.close_window(belief, now_s)):
                dispatch(truth, belief.waiting[belief.order[i]], now_s)
        elif kind == events.REPORT:
            if not _deliver(truth, belief, now_s):
                return GROW
        else:
            return FEED if kind == events.NEEDS_TASKS else FINISHED
