"""What one attempt at a task says about its node's speed and health.

The rules that it keeps:

- A run time is learned from once: from the node's report, or from the terminal's where the
  node has no agent.
- A failure counts against a node. So does a refusal, if the node seemed to have a core free.
- A miss counts if the task was admitted, and either had time to spare or nothing has succeeded
  there since it was sent.
"""

from typing import Final

from offramp_controller.core.enums import Outcome, Placement
from offramp_controller.core.estimation.work_curve import Host, RunTime
from offramp_controller.core.nodes.node import NodeState
from offramp_controller.core.site import SiteState
from offramp_controller.core.tasks.task import Task

_SETTLED_RUNS: Final = 8  # before a host's estimate is good enough to judge a task's work by
_SURE: Final = 0.9
_SHORT_WAIT: Final = 0.5  # of the deadline
_LONGEST_ON_TIME: Final = 2.0  # deadlines; a longer run that was on time is a wrong report


def end_attempt(task: Task, node: NodeState, outcome: Outcome, by_node: bool, now_s: float) -> bool:
    """`by_node`: the node itself has said so. False: it had ended already."""
    if not task.end_attempt(node):
        return False
    if (offer := node.offers.get(task.service)) is not None:
        idle = task.had_free_core and task.node is node
        if outcome is Outcome.ON_TIME:
            offer.health.succeeded("", now_s)
        elif outcome is Outcome.FAILED or (outcome is Outcome.REFUSED and idle):
            offer.health.failed(
                task.key.terminal, by_node, task.arrival_s, task.deadline_s or 1.0, now_s
            )
    return True


def judge(task: Task, node: NodeState, outcome: Outcome, now_s: float) -> None:
    """A task has had its outcome on this node."""
    offer, on_time = node.offers.get(task.service), outcome is Outcome.ON_TIME
    if offer is None or not (on_time or outcome is Outcome.MISSED):
        return
    if on_time:
        offer.health.succeeded(task.key.terminal, now_s)
    if task.chance and task.assignment is not None and task.assignment.node is node:
        offer.calibrate(task.chance, task.wait_share, on_time)
        had_time = task.chance >= _SURE and task.wait_share < _SHORT_WAIT
        if not on_time and (had_time or offer.health.succeeded_s < task.arrival_s):
            offer.health.failed(task.key.terminal, False, task.arrival_s, task.deadline_s, now_s)


def _learn(site: SiteState, task: Task, host: Host, run_s: float, done: bool, now_s: float) -> None:
    if task.size_bytes >= 0.0 or task.declared_cycles:
        size_bytes = max(task.size_bytes, 0.0)
        if done and task.assignment is not None:
            run_s = min(run_s, _LONGEST_ON_TIME * task.deadline_s)
        run = RunTime(host, task.key.terminal, size_bytes, run_s, task.declared_cycles)
        run.declared_hz, run.deadline_s, run.trial = task.terminal_hz, task.deadline_s, task.trial
        site.run_times.observe(task.service, run, done, now_s)


def learn_local(site: SiteState, task: Task, outcome: Outcome, run_s: float, now_s: float) -> None:
    if outcome is Outcome.ON_TIME or outcome is Outcome.MISSED:
        host = Placement.LOCAL, task.key.terminal
        _learn(site, task, host, run_s, outcome is Outcome.ON_TIME, now_s)


def learn(
    site: SiteState, task: Task, node: NodeState, outcome: Outcome, run_s: float, now_s: float
) -> None:
    offer, finished = node.offers.get(task.service), outcome is Outcome.ON_TIME
    if offer is None or task.timed_on is node or not (finished or outcome is Outcome.MISSED):
        return
    task.timed_on, speed = node, offer.speed(task.declared_cycles > 0.0)
    task.served_s = run_s
    site.observer.ran(task, node, run_s, finished)
    if finished and (speed.runs >= _SETTLED_RUNS or (task.declared_cycles and speed.declared_hz)):
        site.observe_work(site.work_on(task, node), run_s * node.queue.speed_hz)
    _learn(site, task, (Placement.EDGE, node.name), run_s, finished, now_s)
