"""Algorithm 1 of the bi-level paper, through the controller."""

import math
from collections import Counter, defaultdict

import pytest
from hypothesis import given
from hypothesis import strategies as st

from offramp.v1.terminal_pb2 import TerminalState
from stories import DEFERRED, EDGE, LOCAL, REJECT, Story, spec


def place(story, tasks):
    """The replies to tasks that share a window, in the order of their placement."""
    for name, fields in tasks.items():
        assert story.decide(name, **fields).placement == DEFERRED
    story.controller.advance(story.now + 1)
    return [story.controller.reply(each, None) for each in story.releases.assignments]


def test_a_worked_example():
    story = Story("a", spec("b", speed_hz=2), policy="softmax")
    story.beat(
        "b",
        held=[
            {
                "key": {"terminal": "t", "task_id": "old"},
                "service": "detect",
                "work_cycles": 2,
                "deadline_s": 99,
            }
        ],
    )
    tasks = {
        "small": {"priority": 0.5, "size_bytes": 100, "work_cycles": 1},
        "last": {"priority": 0.1, "size_bytes": 400, "work_cycles": 4},
        "urgent": {"priority": 0.9, "size_bytes": 200, "work_cycles": 2},
        "large": {"priority": 0.5, "size_bytes": 300, "work_cycles": 3},
    }
    placed = place(story, tasks)
    # Backlogs in seconds before each: (0, 1), (2, 1), (2, 2.5), (3, 2.5).
    assert [(reply.key.task_id, reply.node) for reply in placed] == [
        ("urgent", "a"),
        ("large", "b"),
        ("small", "a"),
        ("last", "b"),
    ]
    small, urgent, large, last = (math.exp(size / 250) for size in (100, 200, 300, 400))
    first, second = urgent / (urgent + large + small + last), large / (large + small + last)
    shares = [first, second, small / (small + last) * (1 - first), 1 - second]
    assert [reply.cpu_share for reply in placed] == pytest.approx(shares)


def test_a_set_temperature_replaces_the_median():
    story = Story("a", policy="softmax", temperature_bytes=100)
    placed = place(
        story, {"x": {"size_bytes": 300, "priority": 0}, "y": {"size_bytes": 100, "priority": 0}}
    )
    assert placed[0].cpu_share == pytest.approx(1 / (1 + math.exp(-2)))


@given(
    st.lists(st.tuples(st.floats(0, 1), st.floats(0, 1e18)), min_size=1, max_size=80),
    st.integers(1, 4),
    st.none() | st.floats(1e-300, 1e18),
)
def test_whatever_the_sizes_shares_are_positive_and_sum_to_at_most_one(tasks, nodes, temperature):
    story = Story(*"abcd"[:nodes], policy="softmax", temperature_bytes=temperature, window_s=1e-9)
    fields = {
        i: {"priority": p, "size_bytes": size, "best_effort": True}
        for i, (p, size) in enumerate(tasks)
    }
    placed = place(story, fields)
    order = [tasks[int(reply.key.task_id)] for reply in placed]
    assert order == sorted(tasks, reverse=True)
    totals = defaultdict(float)
    for reply in placed:
        assert reply.cpu_share > 0
        totals[reply.node] += reply.cpu_share
    assert max(totals.values()) <= 1 + 1e-12


def test_ties_are_broken_by_a_seeded_draw():
    def first_node(seed):
        return place(Story(*"abc", policy="softmax", seed=seed), {"x": {}})[0].node

    nodes = [first_node(seed) for seed in range(90)]
    assert min(Counter(nodes)[name] for name in "abc") > 15
    assert nodes[:10] == [first_node(seed) for seed in range(10)]


def test_a_task_left_with_no_node_runs_locally_where_it_may():
    story = Story(spec("a", queue_limit_tasks=1), policy="softmax")
    tasks = {
        "x": {"priority": 0.1, "can_run_locally": False},
        "y": {"priority": 0.5},
        "z": {"priority": 0.9},
    }
    assert [reply.placement for reply in place(story, tasks)] == [EDGE, LOCAL, REJECT]
    assert story.decide("w", service="unheard-of").placement == LOCAL


def test_the_window_closes_early_for_a_task_that_cannot_wait():
    story = Story("a", policy="softmax", window_s=10)
    assert story.decide("patient").closes_clock_s == 10
    assert story.decide("short", work_cycles=1, deadline_s=20).closes_clock_s == 5
    assert story.decide("tight", work_cycles=9, deadline_s=10).closes_clock_s == pytest.approx(0.5)


def test_softmax_placement_takes_over_any_policys_edge_choices():
    story = Story("a", policy="greedy", placement="softmax")
    assert story.decide("x", terminal_state=TerminalState(speed_hz=0.01)).placement == DEFERRED
    assert story.decide("y", terminal_state=TerminalState(speed_hz=100)).placement == LOCAL
