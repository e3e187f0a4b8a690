"""The protocol under random faults. OFFRAMP_FAULT_SEEDS sets how many runs are played."""

import os

import pytest

from faulty_site import FaultySite
from stories import Calls

SEEDS = int(os.environ.get("OFFRAMP_FAULT_SEEDS", 200))
SEEDS_PER_TEST = 50


def bookings(controller, owners):
    """By node, the task of each job in its queue. `owners` outlasts the controller's memory."""
    owners.update((task.job, key.task_id) for key, task in controller.site.tasks.by_key.items())
    nodes = controller.site.nodes.by_name
    return {name: [owners[job] for job in node.queue.jobs] for name, node in nodes.items()}


def play(seed):
    """Returns how many tasks the nodes held at the end."""
    site, owners = FaultySite(seed), {}
    for _ in site.steps():
        state, when = site.controller.site, f"seed {seed}, at {site.now:.3f} s"
        booked = [task for tasks in bookings(site.controller, owners).values() for task in tasks]
        assert len(booked) == len(set(booked)), f"doubled: {when}"
        assert all(node.queue.backlog_cycles > -1e-6 for node in state.nodes.by_name.values()), when
        counted = sum(state.totals.by_outcome().values())
        assert counted + state.totals.open_tasks <= len(site.heard_of), when

    belief = {name: set(tasks) for name, tasks in bookings(site.controller, owners).items()}
    truth = {
        name: {key[2] for key in (*node.backlog.running, *node.backlog.waiting)}
        for name, node in site.nodes.items()
    }
    assert belief == truth, f"the belief is not the truth: seed {seed}"
    ended = {task.id for task in site.tasks if task.outcome}
    totals = site.controller.site.totals
    assert sum(totals.by_outcome().values()) == len(ended & site.heard_of), f"seed {seed}"
    assert totals.open_tasks == len(site.heard_of - ended), f"seed {seed}"
    return sum(map(len, truth.values()))


@pytest.mark.parametrize("first", range(0, SEEDS, SEEDS_PER_TEST))
def test_no_booking_is_doubled_and_once_quiet_the_belief_is_the_truth(first):
    seeds = range(first, min(first + SEEDS_PER_TEST, SEEDS))
    assert sum(map(play, seeds)) > 0


def forgets_where_tasks_are_booked(calls, message):
    for task in calls.site.tasks.by_key.values():
        task.node = None


def ignores_held_tasks(calls, message):
    del message.held[:]


@pytest.mark.parametrize(
    ("fault", "finding"),
    [(forgets_where_tasks_are_booked, "doubled"), (ignores_held_tasks, "not the truth")],
)
def test_the_simulation_finds_a_broken_controller(monkeypatch, fault, finding):
    def heartbeat(calls, message, now_s, whole=Calls.heartbeat):
        fault(calls, message)
        return whole(calls, message, now_s)

    monkeypatch.setattr(Calls, "heartbeat", heartbeat)
    with pytest.raises(AssertionError, match=finding):
        for seed in range(SEEDS_PER_TEST):
            play(seed)
