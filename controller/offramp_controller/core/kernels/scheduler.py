"""The greedy priority softmax scheduler (Gouaouri et al., Algorithm 1).

Offloads wait in a window. When it closes they are sorted by priority, then size, and
each takes the least loaded eligible node and a softmax share of what that node has left.
"""

import math

from offramp_controller.core.kernels import cost, eligibility, kernel, ledger
from offramp_controller.core.kernels.draws import draw_below
from offramp_controller.core.kernels.records import ELIGIBLE, LOCAL, REJECT, Array, Belief, Record

LEAST_SHARE = 1e-6  # what a task gets when its softmax weight vanishes
_MOST_OF_DEADLINE = 0.25  # the most that a task waits for its window
_MOST_OF_SLACK = 0.5


@kernel.inner
def defer(belief: Belief) -> None:
    """Put the surveyed task into the window, which closes early if the task cannot wait."""
    site, task = belief.site[0], belief.task[0]
    belief.waiting[site.waiting] = task
    for k in range(task.links):
        belief.waiting_links[site.waiting, k] = belief.links[k]
    site.waiting += 1
    soonest_s = math.inf
    for k in range(task.options):
        soonest_s = min(soonest_s, belief.options[k].delay_s)
    patience_s = _MOST_OF_DEADLINE * task.deadline_s
    if soonest_s < task.deadline_s:
        patience_s = min(patience_s, _MOST_OF_SLACK * (task.deadline_s - soonest_s))
    tick_s = task.arrival_s
    if site.window_s > 0.0:
        tick_s = max((task.arrival_s // site.window_s + 1.0) * site.window_s, task.arrival_s)
    site.closes_s = min(site.closes_s, tick_s, task.arrival_s + patience_s)


@kernel.inner
def _before(first: Record, second: Record, priority_weight: float) -> bool:
    if priority_weight * first.priority != priority_weight * second.priority:
        return bool(first.priority > second.priority)
    if first.size_bytes != second.size_bytes:
        return bool(first.size_bytes > second.size_bytes)
    return bool(first.handle < second.handle)


@kernel.inner
def _sort(tasks: Array, order: Array, priority_weight: float) -> None:
    """Heapsort `order`, the indices of `tasks`, in place: numba's sorts all allocate."""
    end, start = len(order), len(order) // 2
    while end > 1:
        if start > 0:
            start -= 1
        else:
            end -= 1
            order[0], order[end] = order[end], order[0]
        root = start
        while 2 * root + 1 < end:
            child = 2 * root + 1
            if child + 1 < end and _before(
                tasks[order[child]], tasks[order[child + 1]], priority_weight
            ):
                child += 1
            if not _before(tasks[order[root]], tasks[order[child]], priority_weight):
                break
            order[root], order[child] = order[child], order[root]
            root = child


@kernel.inner
def _weigh(tasks: Array, order: Array, temperature_bytes: float) -> None:
    """Sort the tasks, and set each `share` to its softmax among those from it onwards."""
    count = len(order)
    for i in range(count):
        order[i] = i
    if temperature_bytes <= 0.0:
        _sort(tasks, order, 0.0)  # by size alone
        upper, lower = tasks[order[(count - 1) // 2]], tasks[order[count // 2]]
        temperature_bytes = max(upper.size_bytes / 2 + lower.size_bytes / 2, 1e-300)
    _sort(tasks, order, 1.0)
    largest, total = 0.0, 0.0  # of the sizes from here on, and of exp((size - largest) / τ)
    for i in range(count - 1, -1, -1):
        task = tasks[order[i]]
        if task.size_bytes > largest:
            total *= math.exp((largest - task.size_bytes) / temperature_bytes)
            largest = task.size_bytes
        weight = math.exp((task.size_bytes - largest) / temperature_bytes)
        total += weight
        task.share = weight / total


@kernel.inner
def _least_loaded(belief: Belief, task: Record, links: Array, now_s: float) -> int:
    """The index of the link to the eligible node with the least backlog time, or -1."""
    best, least_s, ties = -1, math.inf, 0
    for k in range(task.links):
        link = links[k]
        node = belief.nodes[link.node]
        work_cycles = task.work_cycles * belief.offers[link.node, task.service]
        link.masked = eligibility.mask_reason(
            node, belief.held[link.node], link, work_cycles, now_s
        )
        if link.masked != ELIGIBLE:
            continue
        backlog_s = ledger.backlog_s(node)
        if backlog_s < least_s:
            best, least_s, ties = k, backlog_s, 1
        elif backlog_s == least_s:
            ties += 1
            if draw_below(belief.site[0], ties) == 0:
                best = k
    return best


@kernel
def close_window(belief: Belief, now_s: float) -> int:
    """Place the waiting tasks and return their number. `order` lists them as they were placed."""
    site = belief.site[0]
    count = site.waiting
    site.waiting, site.closes_s = 0, math.inf
    site.windows += 1
    _weigh(belief.waiting, belief.order[:count], site.temperature_bytes)
    for i in range(count):
        for k in range(belief.waiting[i].links):
            belief.nodes[belief.waiting_links[i, k].node].window_budget = 1.0
    least = min(LEAST_SHARE, 0.5 / count)
    for i in range(count):
        task, links = belief.waiting[belief.order[i]], belief.waiting_links[belief.order[i]]
        k = _least_loaded(belief, task, links, now_s)
        if k < 0:
            task.node = LOCAL if task.local_allowed else REJECT
            task.share, task.predicted_s = 1.0, cost.local_delay_s(task, 1.0)
            continue
        task.node, task.window = links[k].node, site.windows
        node = belief.nodes[task.node]
        # Enough stays back for every later task to get the least share, should all come here.
        most = node.window_budget - least * (count - 1 - i)
        task.share = max(min(task.share * node.window_budget, most), least)
        node.window_budget -= task.share
        work_cycles = task.work_cycles * belief.offers[task.node, task.service]
        task.upload_s = 8.0 * task.size_bytes / links[k].uplink_bits_per_s
        task.predicted_s = task.upload_s + ledger.backlog_s(node) + work_cycles / node.speed_hz
        ledger.book(node, belief.held[task.node], task, work_cycles, now_s + task.upload_s)
        site.most_held = max(site.most_held, node.count)
    return int(count)
