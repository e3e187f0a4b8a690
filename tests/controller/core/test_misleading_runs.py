"""A slow spell or an absurd value shuts no node for good."""

import pytest

from offramp.v1.task_pb2 import (
    OUTCOME_ON_TIME,
)
from timed_site import Site, node


def taken(site, run_s, **fields):
    """Whether the only node takes a task, which then runs so long and is on time."""
    reply = site.decide(**fields)
    if reply.node:
        attempt = {"key": reply.key, "service": "blur", "outcome": OUTCOME_ON_TIME}
        attempt |= {"served_s": run_s, "work_cycles": fields.get("work_cycles")}
        site.beat(reply.node, ended=[attempt])
        site.report(reply, run_s=run_s)
    return bool(reply.node)


@pytest.mark.parametrize("speed_hz, work_cycles", [(1e9, 1e8), (None, 1e8), (1e9, None)])
def test_a_slow_spell_does_not_leave_a_node_full_for_good(speed_hz, work_cycles):
    site = Site(node("a", queue_limit_cycles=5e8, speed_hz=speed_hz))
    runs_s = [0.1] * 20 + [1.5] * 12 + [0.1] * 40
    takes = [taken(site, run_s, deadline_s=2.0, work_cycles=work_cycles) for run_s in runs_s]
    assert all(takes[-10:])


def test_a_first_guess_does_not_fill_an_idle_node():
    assert taken(Site(node("a", speed_hz=1e9, queue_limit_cycles=5e8)), 0.1, deadline_s=10.0)


def test_a_terminal_whose_tasks_were_once_long_is_not_shut_out():
    site = Site(node("a", speed_hz=1e9))
    for turn in range(30):
        taken(site, 0.1 + 0.001 * (turn % 3), work_cycles=1e8)
        if turn >= 20:
            taken(site, 3.0, work_cycles=1e8, deadline_s=10.0, terminal="other")
    assert all([taken(site, 0.1, work_cycles=1e8, terminal="other") for _ in range(40)][-10:])


def test_one_cold_run_does_not_bear_out_an_understated_speed():
    site = Site(node("a", speed_hz=1e8))
    taken(site, 1.2, work_cycles=1e8, deadline_s=5.0)
    assert all([taken(site, 0.1, work_cycles=1e8, deadline_s=0.3) for _ in range(40)][-10:])


@pytest.mark.parametrize("limit_cycles", [None, 5e9])
def test_absurd_work_is_no_part_of_the_demand(limit_cycles):
    site = Site(node("a", speed_hz=1e9, queue_limit_cycles=limit_cycles))
    assert not site.decide(work_cycles=1e18).node
    assert site.controller.site.nodes.by_name["a"].demand.load == 0.0


def test_a_slow_service_fills_a_node_no_more_than_was_declared():
    spec = node("a", speed_hz=1e9, queue_limit_cycles=5e8)
    spec.services.add(service="other")
    site = Site(spec)
    for _ in range(10):
        taken(site, 0.8, work_cycles=1e8, deadline_s=10.0)
    for service in ("blur", "other"):
        request = site.request(service=service, work_cycles=1e8, deadline_s=10.0)
        assert site.controller.decide(request, site.now_s).node == "a"


def test_a_terminal_that_declares_an_absurd_speed_shuts_no_node():
    site = Site(node("a", speed_hz=1e9), policy="local")
    for _ in range(3):
        site.run({"local": 0.3}, can_run_locally=True, terminal_state={"speed_hz": 1e18})
    places = [site.run({"a": 0.1, "local": 0}, terminal="other") for _ in range(30)]
    assert places[-10:] == ["a"] * 10


def test_a_run_time_in_the_wrong_unit_shuts_no_server():
    site = Site(configured=[node("plain", cancels_running=False)])
    for run_s in [1e5] * 3 + [None] * 30:
        reply = site.decide()
        site.now_s += 0.1
        site.report(reply, delay_s=0.1, run_s=run_s)
    assert site.decide().node == "plain"


def test_surprising_runs_cannot_force_a_fit_each():
    site = Site(node("a"), policy="local")
    models = []
    for number in range(600):
        site.run({"local": 1e-6 if number % 3 else 0.9}, can_run_locally=True)
        models.append(site.controller.site.run_times.estimate("blur", False).work)
    assert len(set(map(id, models[300:]))) < 40
