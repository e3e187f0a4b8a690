"""Each discipline against cases worked out on paper."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from offramp_controller.core.enums import Discipline
from offramp_controller.core.events import NodeSpec
from offramp_controller.core.heap import Heap, Item
from offramp_controller.core.queues import scan
from offramp_controller.core.queues.event_driven import OrderedRun, SharedRun
from offramp_controller.core.queues.queue import Job, Queue
from offramp_controller.core.queues.run import run, run_out
from offramp_controller.policies import Choice
from stories import MISSED, ON_TIME
from worlds import plain, play, scripted

# A: at 0, 4 s of work. B: at 1, 2 s, top priority. C: at 2, 1 s, the earliest deadline.
THREE = {
    "time": [0, 1, 2],
    "work": [4, 2, 1],
    "priority": [0.1, 0.9, 0.5],
    "deadline": [50, 40, 20],
}


@pytest.mark.parametrize(
    ("discipline", "cores", "ends"),
    [
        ("preemptive", 1, [7, 3, 4]),
        ("priority", 1, [4, 6, 7]),
        ("deadline", 1, [4, 7, 5]),
        ("fifo", 1, [4, 6, 7]),
        ("shares", 1, [7, 6, 5]),
        ("preemptive", 2, [5, 3, 3]),
        ("fifo", 2, [4, 3, 4]),
        ("shares", 2, [4.5, 3.5, 3.5]),
    ],
)
def test_three_tasks_end_when_the_discipline_says(discipline, cores, ends):
    _, tasks = play(scripted(plain({"discipline": discipline, "cores": cores}), **THREE))
    assert tasks["end_s"] == pytest.approx(ends)


def test_priority_decides_among_those_that_wait():
    script = THREE | {"priority": [0.1, 0.5, 0.9]}
    _, tasks = play(scripted(plain({"discipline": "priority"}), **script))
    assert tasks["end_s"] == pytest.approx([4, 7, 5])


def test_a_task_that_is_uploading_is_overtaken():
    _, tasks = play(scripted(plain(), time=[0, 1], size=[3, 0], work=[1, 4]))
    assert tasks["end_s"] == pytest.approx([6, 5])


@pytest.mark.parametrize("cores", [1, 2])
@pytest.mark.parametrize(("cancels", "last_end"), [(True, 4), (False, 6)])
def test_only_a_node_that_cancels_is_freed_at_the_deadline(cores, cancels, last_end):
    node = plain({"cancels_running": cancels, "cores": cores})
    script = {"work": [5] * cores + [1, 1], "deadline": [3] * cores + [2, 50]}
    figures, tasks = play(scripted(node, time=[0] * (cores + 2), **script))
    assert tasks["outcome"].tolist() == [MISSED] * (cores + 1) + [ON_TIME]
    assert tasks["end_s"][-1] == pytest.approx(last_end)
    assert figures.mean_delay_s == pytest.approx((3 * cores + 2 + last_end) / (cores + 2))


def test_finishing_exactly_at_the_deadline_is_on_time():
    figures, _ = play(scripted(plain(), time=[0], work=2, deadline=2))
    assert figures.drop_rate == 0


def test_a_terminal_gives_each_task_in_turn_its_part_of_what_is_free():
    class Parts:
        parts = iter([0.5, 1.0, 1.0])

        def choose(self, view):
            return Choice.local(next(self.parts))

    site = plain(terminal={"cpu": "shares", "energy_j_per_cycle": 10})
    _, tasks = play(scripted(site, time=[0, 0, 0], work=[1, 2, 1]), Parts())
    # The third waits until the first frees half the CPU at 2 s, then needs 2 s at that share.
    assert tasks["used_share"] == pytest.approx([0.5, 0.5, 0.5])
    assert tasks["end_s"] == pytest.approx([2, 4, 4])
    assert tasks["device_j"] == pytest.approx([5, 10, 5])


def random_queue(discipline, cores, cancels, count, seed):
    """Whole numbers give exact ties. Some jobs are under way, and some are past their deadlines."""
    random, spec = np.random.default_rng(seed), NodeSpec("node", 2.0, {})
    spec.discipline, spec.cores, spec.cancels_running = discipline, cores, cancels
    queue = Queue(2.0, discipline, 1.0)
    queue.configure(spec, 2.0, True)
    for index in range(count):
        ready_s = random.choice([0.0, 2.0, random.uniform(0, 4)])
        due_s = ready_s + random.uniform(0.1, 3) * max(count / cores / 8, 1)
        share = random.choice([1.0, 1e-6, random.uniform(0.01, 1)])
        queue.add(
            job := Job(random.uniform(0.1, 2), ready_s, due_s, 9.0, random.integers(3), share)
        )
        if index < cores and ready_s == 0 and due_s > 1:
            queue.start(job)
        elif seed % 2 and index % 3 == 0:  # held, or given up early
            job.held_rank, job.cancel_s = index % 2 * due_s, (ready_s + due_s) / 2
    return queue


def by_heaps(queue, until_s):
    kind = SharedRun if queue.discipline is Discipline.SHARES else OrderedRun
    kind(queue, until_s).complete()
    queue.clock_s = until_s


@settings(max_examples=400)
@given(
    st.sampled_from([discipline for discipline in Discipline if discipline > 0]),
    st.sampled_from([1, 1, 2, 5, 32]),
    st.booleans(),
    st.sampled_from([3, 12, 60]),
    st.integers(0, 10_000),
    st.sampled_from([run, by_heaps]),
)
def test_the_quick_methods_equal_the_plain_one(discipline, cores, cancels, count, seed, method):
    quick, plain = (random_queue(discipline, cores, cancels, count, seed) for _ in range(2))
    for until_s in (
        1.1,
        1.11,
        2.0,
        *sorted(np.random.default_rng(seed).uniform(2, 5, 4)),
        math.inf,
    ):
        method(quick, until_s)
        assert scan.run_any(plain, until_s, 10_000)
        plain.clock_s = until_s
        assert quick.busy_s == pytest.approx(plain.busy_s)
        for own, other in zip(quick.jobs, plain.jobs, strict=True):
            assert (own.ended, own.finished) == (other.ended, other.finished)
            assert own.left_cycles == pytest.approx(other.left_cycles, abs=1e-7)
            assert not own.ended or own.end_s == pytest.approx(other.end_s)


@pytest.mark.parametrize("discipline", [Discipline.PREEMPTIVE, Discipline.FIFO, Discipline.SHARES])
@pytest.mark.parametrize("cores", [1, 5, 32])
def test_running_out_a_long_queue_tells_how_busy_it_was_on_the_way(discipline, cores):
    quick, plain = (random_queue(discipline, cores, True, 60, 0) for _ in range(2))
    busy_s = []
    for until_s in (1.2, 2.0, 3.5, math.inf):
        scan.run_any(plain, until_s, 10_000)
        busy_s.append(plain.busy_s)
    assert [*run_out(quick, 1.2, 2.0, 3.5), quick.busy_s] == pytest.approx(busy_s)
    assert [job.end_s for job in quick.jobs] == pytest.approx([job.end_s for job in plain.jobs])


@given(st.lists(st.tuples(st.integers(0, 9), st.none() | st.floats(0, 5))))
def test_a_heap_keeps_its_least_item_first_through_moves_and_removals(changes):
    heap, items, ranks = Heap(), [Item(value) for value in range(10)], {}
    for value, rank in changes:
        if rank is None:
            heap.remove(items[value])
            ranks.pop(value, None)
        else:
            heap.put(items[value], rank)
            ranks[value] = rank
        assert sorted(item.value for item in heap.items) == sorted(ranks)
        assert not ranks or heap.items[0].rank == min(ranks.values())
