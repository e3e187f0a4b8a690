"""The hindsight bound, against brute force and against real policies."""

from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from offramp_sim.evaluation.bound import hindsight_drop_rate
from worlds import any_run, built_in, plain, play, scripted


def fits(jobs):
    """Whether one pre-emptive core can do them all: no interval is asked for more than it holds."""
    return all(
        sum(run for ready, due, run in jobs if ready >= start and due <= end) <= end - start + 1e-9
        for (start, _, _), (_, end, _) in product(jobs, jobs)
        if start < end
    )


def fewest_drops(tasks, speeds):
    def feasible(places):
        return all(
            all(ready < due for ready, due, _ in jobs) and fits(jobs)
            for node, speed in enumerate(speeds)
            for jobs in [
                [(r, d, w / speed) for (r, d, w), p in zip(tasks, places, strict=True) if p == node]
            ]
        )

    choices = product([None, *range(len(speeds))], repeat=len(tasks))
    return min(places.count(None) for places in choices if feasible(places))


def bound_and_optimum(times, sizes, works, deadlines, speeds):
    site = plain(nodes=[{"speed_hz": speed} for speed in speeds])
    run = scripted(site, time=times, size=sizes, work=works, deadline=deadlines)
    tasks = list(zip(np.add(times, sizes), np.add(times, deadlines), works, strict=True))
    return hindsight_drop_rate(run) * len(times), fewest_drops(tasks, speeds)


@given(st.integers(0, 10_000))
def test_the_bound_is_never_above_the_true_optimum(seed):
    random = np.random.default_rng(seed)
    draws = (
        np.sort(random.uniform(0, 2, 6)),
        *random.uniform([[0], [1], [1]], [[1], [4], [4]], (3, 6)),
    )
    bound, optimum = bound_and_optimum(*draws, speeds=[1, 2])
    assert bound <= optimum + 1e-6


@given(st.integers(0, 10_000))
def test_for_unit_tasks_at_whole_times_it_is_the_optimum(seed):
    random = np.random.default_rng(seed)
    times, sizes = np.sort(random.integers(2, size=6)), random.integers(2, size=6)
    bound, optimum = bound_and_optimum(times, sizes, [1] * 6, random.integers(1, 3, 6), [1, 1])
    assert bound == pytest.approx(optimum, abs=1e-6)


@given(any_run(troubled=True))
def test_no_policy_beats_it(run):
    assert hindsight_drop_rate(run) <= play(run, "lookahead")[0].drop_rate + 1e-6


def test_it_is_not_trivial_under_overload():
    run = built_in(duration_s=0.3, arrivals={"rate_per_s": 4200})
    assert 0.1 < hindsight_drop_rate(run) < play(run, "d3qn")[0].drop_rate
