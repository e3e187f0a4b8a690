"""Long runs against closed forms. Service times are exponential with a mean of 1 s."""

import math

import numpy as np
import pytest

from worlds import plain, play, scripted

TASKS = 150_000
HIGH, LOW = 0.25, 0.35  # the arrival rates of two classes
LOAD = HIGH + LOW


def delays(node, rate):
    random = np.random.default_rng(1)
    run = scripted(
        plain(node, slot_s=200),
        time=np.cumsum(random.exponential(1 / rate, TASKS)),
        work=random.exponential(1, TASKS),
        priority=random.random(TASKS) < HIGH / LOAD,
        deadline=10_000,
    )
    figures, tasks = play(run)
    assert figures.drop_rate == 0
    return tasks["end_s"] - tasks["arrival_s"], tasks


def test_preemptive_priority():
    delay, tasks = delays({"discipline": "preemptive"}, LOAD)
    high = tasks["priority"] == 1
    assert delay[high].mean() == pytest.approx(1 / (1 - HIGH), rel=0.03)
    assert delay[~high].mean() == pytest.approx(1 / ((1 - HIGH) * (1 - LOAD)), rel=0.03)


def test_priority_without_preemption():
    delay, tasks = delays({"discipline": "priority"}, LOAD)
    high = tasks["priority"] == 1
    assert delay[high].mean() == pytest.approx(1 + LOAD / (1 - HIGH), rel=0.03)
    assert delay[~high].mean() == pytest.approx(1 + LOAD / ((1 - HIGH) * (1 - LOAD)), rel=0.03)


def test_processor_sharing_slows_short_and_long_tasks_alike():
    delay, tasks = delays({"discipline": "shares"}, LOAD)
    for chosen in (tasks["work_cycles"] < 0.3, tasks["work_cycles"] > 2):
        slowdown = delay[chosen].sum() / tasks["work_cycles"][chosen].sum()
        assert slowdown == pytest.approx(1 / (1 - LOAD), rel=0.03)


def test_several_cores_follow_erlang_c():
    cores, rate = 3, 2.0
    busy = rate**cores / math.factorial(cores) / (1 - rate / cores)
    waits = busy / (busy + sum(rate**k / math.factorial(k) for k in range(cores)))
    delay, tasks = delays({"cores": cores}, rate)
    assert delay.mean() == pytest.approx(1 + waits / (cores - rate), rel=0.03)
    assert np.mean(delay > tasks["work_cycles"] + 1e-6) == pytest.approx(waits, rel=0.03)
