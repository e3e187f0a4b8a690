"""Finding how many requests a simulated server runs at once."""

import random

import pytest

from offramp_controller.gateway.discovery.rank_comparison import Time, how_much_longer
from slot_world import SlotWorld


def usual_slots(world, requests=1000):
    world.run(requests)
    return world.run(requests).most_common(1)[0][0]


@pytest.mark.parametrize("slots", [1, 2, 4, 8])
@pytest.mark.parametrize("work", ["steady", "noisy", "stalls", "mixed"])
@pytest.mark.parametrize("surplus", ["queues", "shares", "refuses"])
def test_slots_are_found_to_within_a_quarter(slots, work, surplus):
    assert usual_slots(SlotWorld(slots, work, surplus)) == pytest.approx(slots, rel=0.25)


@pytest.mark.parametrize("seed", range(8))
def test_wild_run_times_neither_invent_slots_nor_hide_most_of_them(seed):
    assert usual_slots(SlotWorld(1, "exponential", seed=seed)) == 1
    assert 4 < usual_slots(SlotWorld(8, "exponential", seed=seed)) <= 10


def test_few_requests_are_spent_on_trials():
    assert SlotWorld(1, "noisy").run(5000)[1] > 0.97 * 5000


def test_a_server_that_refuses_the_surplus_is_seldom_sent_any():
    world = SlotWorld(4, "steady", "refuses")
    world.run(5000)
    assert world.refused < 50


def test_requests_that_fail_at_any_load_hide_no_slots():
    world = SlotWorld(8, "steady")
    world.failing_share = 0.2
    assert usual_slots(world) == pytest.approx(8, rel=0.25)


def test_a_server_that_is_seldom_full_is_left_alone():
    assert set(SlotWorld(8, "steady", arrivals_per_s=0.03).run(300)) == {1}


def test_a_moderate_load_finds_the_slots_that_it_needs():
    assert 4 <= usual_slots(SlotWorld(8, "noisy", arrivals_per_s=3)) <= 10


@pytest.mark.parametrize(("slots", "speed"), [(2, 1.0), (8, 1.0), (4, 0.3)])
def test_a_change_of_slots_is_followed_and_one_of_speed_is_not(slots, speed):
    world = SlotWorld(4, "noisy")
    assert usual_slots(world) == 4
    world.slots, world.speed = slots, speed
    assert usual_slots(world, 2500) == pytest.approx(slots, rel=0.25)


def test_the_comparison_is_in_standard_deviations():
    rng = random.Random(0)

    def times(scale):
        return [Time(kind, scale * kind * rng.expovariate(1), True) for kind in (1, 50) * 10]

    scores = [how_much_longer(times(2), times(1), 2) for _ in range(500)]
    assert sum(scores) / 500 == pytest.approx(0, abs=0.15)
    assert sum(score**2 for score in scores) / 500 == pytest.approx(1, abs=0.2)


def test_a_time_that_has_not_ended_says_only_that_it_is_longer():
    ended = [Time("a", 1 + index / 100, True) for index in range(10)]
    assert how_much_longer([Time("a", 0.1, False)] * 10, ended, 1) == 0
    assert how_much_longer([Time("a", 2.0, False)] * 10, ended, 1) > 4
    assert how_much_longer([Time("b", 2.0, True)] * 10, ended, 1) == 0
