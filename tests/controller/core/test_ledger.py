"""Each discipline against cases worked out on paper."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from offramp_controller.core.kernels import ledger, records
from offramp_controller.policies import Choice
from offramp_sim.kernels.records import MISSED, ON_TIME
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


@given(
    st.sampled_from([records.PREEMPTIVE, records.PRIORITY, records.DEADLINE, records.FIFO]),
    st.booleans(),
    st.integers(0, 10_000),
)
def test_the_quick_path_for_one_core_equals_the_general_one(discipline, cancels, seed):
    random = np.random.default_rng(seed)
    node, held = np.zeros(1, records.NODE), np.zeros(12, records.HELD)
    node[["speed_hz", "cores", "count", "discipline", "cancels"]] = (2, 1, 12, discipline, cancels)
    held["left_cycles"], held["ready_s"] = random.uniform(0.1, 2, 12), random.uniform(0, 4, 12)
    held["due_s"] = held["cancel_s"] = held["ready_s"] + random.uniform(0.1, 3, 12)
    held["priority"] = random.integers(3, size=12)
    other_node, other_held = node.copy(), held.copy()
    for until_s in (*np.sort(random.uniform(0, 5, 3)), math.inf):
        ledger.run(node[0], held, until_s)
    ledger.run_by_rates(other_node[0], other_held, math.inf)
    assert held["state"].tolist() == other_held["state"].tolist()
    assert held["end_s"] == pytest.approx(other_held["end_s"])
    assert node["busy_s"] == pytest.approx(other_node["busy_s"])
