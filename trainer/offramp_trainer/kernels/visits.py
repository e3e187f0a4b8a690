"""The replay memory of `d3qn`: a ring of visits, each linked to the next at the same node.

A visit is one decision as seen by a node that offers the service. The node is paid what it
is worth to the site: if it takes the task, the best alternative's price less its own cost.
It is charged its part of the load penalty. Costs are in units of `d3qn_features.cost_scale`.

Only differences of value decide anything, so each node has a twin. The twin starts as the
node would be had the last choice gone the other way, then meets the same tasks and the same
alternatives. The difference of their returns is free of the luck that they share.

A visit has four states: the node without and with the task, then the twin likewise.
"""

import math
from typing import NamedTuple

from offramp_controller.core.kernels import blocking, d3qn_features, eligibility, ledger, survey
from offramp_controller.core.kernels.records import (
    ELIGIBLE,
    FULL,
    LOCAL,
    Array,
    Belief,
    Record,
    record,
)
from offramp_trainer.kernels import kernel

VISIT = record(
    "age"  # of the world, in mean deadlines
    " cost twin_cost"  # of taking the task; infinite without room
    " alternative"  # the lowest price elsewhere; infinite if there is nowhere else
    " reward"  # the node's, less the twin's
    " charge",  # likewise, from here to the next visit
    "serial node taken twin_taken next next_serial split",  # the twin starts again here
)
# One world's present decision. Its visits are the `count` rows from `first`.
DECISION = record("local_cost", "first count local_allowed")
# What passes from one visit of a node to its next.
THREAD = record("age work_cycles ready_s load_gap", "row serial decision")
# A sampled return: from the states after visit `first` to the decision at visit `last`.
SAMPLE = record("reward discount", "first last")

_DROP = 1.0  # what a task costs that has nowhere to go
_MOST_VISITS = 32  # in one return


class Twins(NamedTuple):
    """One world's N twins."""

    threads: Array  # THREAD (N,)
    nodes: Array  # NODE (N,)
    held: Array  # HELD (N, H)
    option: Array  # OPTION (1,), scratch space


@kernel.inner
def _link_up(belief: Belief, visits: Array, thread: Record, row: int, load_gap: float) -> None:
    """Join a node's last visit to this one, and charge for the decisions between them."""
    site, before = belief.site[0], visits[thread.row]
    if thread.serial and before.serial == thread.serial:
        before.next, before.next_serial = row, visits[row].serial
        weight = site.load_weight / (site.nodes * d3qn_features.cost_scale(site))
        mean_gap = (thread.load_gap + load_gap) / 2
        before.charge = weight * (
            thread.load_gap + (site.decisions - thread.decision - 1) * mean_gap
        )
    thread.row, thread.serial, thread.decision = row, visits[row].serial, site.decisions


@kernel.inner
def _load_gap(node: Record, twin: Record) -> float:
    return ledger.load_ratio(node) ** 2 - ledger.load_ratio(twin) ** 2


@kernel.inner
def _copy(belief: Belief, twins: Twins, handle: int) -> None:
    twins.nodes[handle] = belief.nodes[handle]
    for i in range(belief.nodes[handle].count):
        twins.held[handle, i] = belief.held[handle, i]


@kernel
def record_visits(
    belief: Belief, twins: Twins, visits: Array, states: Array, decision: Record, serial: int
) -> int:
    """Log the task in view from row `decision.first` on, and return the number of rows used."""
    site, task, option = belief.site[0], belief.task[0], twins.option[0]
    decision.local_cost, decision.local_allowed = (
        d3qn_features.local_cost(belief),
        task.local_allowed,
    )
    decision.count = 0
    for k in range(task.links):
        link = belief.links[k]
        if link.masked not in (ELIGIBLE, FULL):
            continue
        handle, row = link.node, decision.first + decision.count
        node, twin, thread = belief.nodes[handle], twins.nodes[handle], twins.threads[handle]
        visit, twin_held = visits[row], twins.held[handle]
        visit.serial, visit.node, visit.age = serial + decision.count, handle, site.age
        visit.next_serial = 0
        decision.count += 1
        if not thread.serial or twin.count + 2 > len(twin_held):
            thread.serial = 0
            _copy(belief, twins, handle)
        survey.describe(
            belief, option, link, task.work_cycles * belief.offers[handle, task.service]
        )
        thread.work_cycles, thread.ready_s = option.work_cycles, task.arrival_s + option.upload_s
        ledger.advance(twin, twin_held, task.arrival_s)
        _link_up(belief, visits, thread, row, _load_gap(node, twin))
        held = belief.held[handle]
        visit.cost = d3qn_features.option_features(belief, option, node, held, states[row, :2])
        visit.twin_cost = d3qn_features.option_features(
            belief, option, twin, twin_held, states[row, 2:]
        )
        if link.masked == FULL:
            visit.cost = math.inf
        if not eligibility.has_room(twin, option.work_cycles):
            visit.twin_cost = math.inf
    return int(decision.count)


@kernel.inner
def _surplus(visit: Record, cost: float) -> float:
    """What taking the task earns."""
    return float((visit.alternative if visit.alternative < math.inf else _DROP) - cost)


@kernel
def act(
    belief: Belief,
    twins: Twins,
    visits: Array,
    decision: Record,
    gains: Array,
    draws: Array,
    epsilon: float,
    twin_life: float,
) -> int:
    """Choose ε-greedily among what the mask allows, pay the nodes, and move the twins on.

    `gains` (count, 2) is v(with) − v(without) for node and twin; `draws` is (2 + count,) and
    uniform. An exploring choice is paid as the best one would have been, so that exploration
    does not bias the returns that pass through it. Returns the chosen node, or LOCAL.
    """
    rows, task = visits[decision.first : decision.first + decision.count], belief.task[0]
    best, best_price, second_price = -1, math.inf, math.inf
    if decision.local_allowed:
        best_price = decision.local_cost
    for k in range(len(rows)):
        price = rows[k].cost - gains[k, 0]
        second_price = min(second_price, max(price, best_price))
        if price < best_price:
            best, best_price = k, price
    edge_price = second_price if best < 0 else best_price
    site = belief.site[0]
    blocking.observe(site, task, edge_price * d3qn_features.cost_scale(site), best < 0)
    chosen = best
    if draws[0] < epsilon:
        k = int(draws[1] * (len(rows) + decision.local_allowed))
        chosen = -1 if k == len(rows) else k if rows[k].cost < math.inf else best

    for k in range(len(rows)):
        visit = rows[k]
        node, twin, thread = (
            belief.nodes[visit.node],
            twins.nodes[visit.node],
            twins.threads[visit.node],
        )
        visit.alternative = second_price if k == best else best_price
        visit.taken = k == chosen
        visit.twin_taken = visit.twin_cost - gains[k, 1] < visit.alternative
        visit.reward = gains[k, 0] * ((k == best) - visit.taken)
        if k == best:
            visit.reward += _surplus(visit, visit.cost)
        if visit.twin_taken:
            visit.reward -= _surplus(visit, visit.twin_cost)
        # A twin starts more readily where the choice was close, since those matter most.
        close = visit.cost - gains[k, 0] - visit.alternative < 0.5
        aged = 1.0 - math.exp((thread.age - visit.age) / twin_life)
        visit.split = visit.cost < math.inf and draws[2 + k] < (2.0 if close else 0.5) * aged
        thread.age = visit.age
        if visit.split:
            _copy(belief, twins, visit.node)
        if not visit.taken if visit.split else visit.twin_taken:
            ledger.book(twin, twins.held[visit.node], task, thread.work_cycles, thread.ready_s)
        load = (node.backlog_cycles + visit.taken * thread.work_cycles) / node.full_cycles
        thread.load_gap = load**2 - ledger.load_ratio(twin) ** 2
    return int(rows[chosen].node) if chosen >= 0 else LOCAL


@kernel
def sample(visits: Array, starts: Array, span: float, horizon: float, out: Array) -> int:
    """Follow each start for `span` mean deadlines, discounting by exp(−time / `horizon`).

    Fills `out` with a SAMPLE for each start that has a next visit, and returns their number.
    """
    count = 0
    for first in starts:
        last, reward, discount = first, 0.0, 1.0
        for _ in range(_MOST_VISITS):
            visit = visits[last]
            if visit.next_serial == 0 or visits[visit.next].serial != visit.next_serial:
                break
            if last != first:
                if visit.split or visit.age - visits[first].age >= span:
                    break
                reward += discount * visit.reward
            reward -= discount * visit.charge
            last = visit.next
            discount = math.exp((visits[first].age - visits[last].age) / horizon)
        if last != first:
            out[count].first, out[count].last = first, last
            out[count].reward, out[count].discount = reward, discount
            count += 1
    return count


@kernel
def gather(visits: Array, states: Array, samples: Array, rows: Array, terms: Array) -> None:
    """Write B samples as a batch.

    `rows` (6, B, features): node and twin after the first visit, then the last visit's states.
    `terms` (6, B): reward, discount, then for node and twin the surplus of taking the last
    task, and the gain that would make them take it.
    """
    for i in range(len(samples)):
        first, last = visits[samples[i].first], visits[samples[i].last]
        twin_state = 1 - first.taken if first.split else 2 + first.twin_taken
        for j in range(states.shape[2]):
            rows[0, i, j] = states[samples[i].first, first.taken, j]
            rows[1, i, j] = states[samples[i].first, twin_state, j]
        for state in range(4):
            for j in range(states.shape[2]):
                rows[2 + state, i, j] = states[samples[i].last, state, j]
        terms[0, i], terms[1, i] = samples[i].reward, samples[i].discount
        for side in range(2):
            cost = last.twin_cost if side else last.cost
            terms[2 + side, i] = _surplus(last, cost) if cost < math.inf else 0.0
            terms[4 + side, i] = cost - last.alternative if cost < math.inf else math.inf
