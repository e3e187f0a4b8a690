"""The protocol under random faults. OFFRAMP_FAULT_SEEDS sets how many runs are played."""

import os

import pytest

from faulty_site import FaultySite
from offramp_controller.core.books import Books
from offramp_controller.core.kernels import reconcile

SEEDS = int(os.environ.get("OFFRAMP_FAULT_SEEDS", 200))
SEEDS_PER_TEST = 50


class Auditor:
    """Reads the ledger's arrays itself, so that it shares no code with what it checks."""

    def __init__(self):
        self._ids = {}

    def bookings(self, controller):
        ids = self._ids.setdefault(controller.epoch, {})
        ids.update((task.handle, task.key[2]) for task in controller.books.tasks.by_key.values())
        nodes = controller.books.nodes
        counts, handles = nodes.belief.nodes["count"], nodes.belief.held["handle"]
        return {
            name: [ids[handle] for handle in handles[node.handle, : counts[node.handle]].tolist()]
            for name, node in nodes.by_name.items()
        }


def play(seed):
    """Returns how many tasks the nodes held at the end."""
    site, auditor = FaultySite(seed), Auditor()
    for _ in site.steps():
        books, when = site.controller.books, f"seed {seed}, at {site.now:.3f} s"
        booked = [task for tasks in auditor.bookings(site.controller).values() for task in tasks]
        assert len(booked) == len(set(booked)), f"a booking is doubled: {when}"
        assert books.nodes.belief.nodes["backlog_cycles"].min() > -1e-6, when
        assert books.totals.outcomes.total() + books.totals.open_tasks <= len(site.heard_of), when

    belief = {name: set(tasks) for name, tasks in auditor.bookings(site.controller).items()}
    truth = {
        name: {key[2] for key in (*node.backlog.running, *node.backlog.waiting)}
        for name, node in site.nodes.items()
    }
    assert belief == truth, f"the belief is not the truth: seed {seed}"
    ended = {task.id for task in site.tasks if task.outcome}
    totals = site.controller.books.totals
    assert totals.outcomes.total() == len(ended & site.heard_of), f"seed {seed}"
    assert totals.open_tasks == len(site.heard_of - ended), f"seed {seed}"
    return sum(map(len, truth.values()))


@pytest.mark.parametrize("first", range(0, SEEDS, SEEDS_PER_TEST))
def test_no_booking_is_doubled_and_once_quiet_the_belief_is_the_truth(first):
    seeds = range(first, min(first + SEEDS_PER_TEST, SEEDS))
    assert sum(map(play, seeds)) > 0


@pytest.mark.parametrize(
    ("owner", "broken", "finding"),
    [(Books, "release", "doubled"), (reconcile, "listed", "not the truth")],
)
def test_the_simulation_finds_a_broken_controller(monkeypatch, owner, broken, finding):
    monkeypatch.setattr(owner, broken, lambda *_: None)
    with pytest.raises(AssertionError, match=finding):
        for seed in range(SEEDS_PER_TEST):
            play(seed)
