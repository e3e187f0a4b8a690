"""Tasks that wait in the controller for a plain server's slot. Work is time."""

import itertools
import math

import pytest

from offramp.v1 import task_pb2
from offramp_controller.core.enums import Outcome, Placement
from offramp_controller.core.events import Report, Reports, TaskKey
from offramp_controller.service import decoding
from stories import DEFERRED, EDGE, MISSED, REJECT, Story, held, request, spec


def server(name="a", **fields):
    return spec(name, **{"cancels_running": False} | fields)


class Site(Story):
    def __init__(self, *servers, agents=(), **settings):
        super().__init__(*agents, servers=servers or [server()], **settings)
        self.core, self._arrived, self._numbers = self.controller.controller, {}, itertools.count(1)

    def ask(self, task_id, **fields):
        self._arrived[task_id] = self.now
        return self.decide(task_id, **{"hold": True, "can_run_locally": False} | fields)

    def end(self, task_id, at_s, node="a", **fields):
        self.now = at_s
        delay_s = at_s - self._arrived[task_id]
        self.report(
            next(self._numbers), task_id, node=node, placement=EDGE, delay_s=delay_s, **fields
        )
        return self.released()

    def wait(self, until_s):
        self.now = until_s
        self.core.advance(until_s)
        return self.released()

    def released(self):
        """Since the last look: each task's id, and its node or else its placement."""
        made, self.releases.assignments = self.releases.assignments, []
        return [(a.key.task_id, a.node.name if a.node else a.placement) for a in made]


def test_a_server_gets_as_many_tasks_as_it_has_slots():
    site = Site(server(cores=2))
    assert [site.ask(task).placement for task in "wxyz"] == [EDGE, EDGE, DEFERRED, DEFERRED]
    assert site.booked() == {"a": 4}
    assert site.end("w", 10) == [("y", "a")]
    assert site.end("x", 10) == [("z", "a")]
    assert site.core.next_release_s == math.inf


@pytest.mark.parametrize("node", [spec("a"), None], ids=["agent", "no opt-in"])
def test_other_tasks_are_answered_at_once(node):
    site = Site(server("b", services=["other"]), agents=[node]) if node else Site()
    assert [site.ask(task, hold=bool(node)).placement for task in "xyz"] == [EDGE] * 3


def test_a_slot_takes_the_lowest_deadline_plus_twice_the_work():
    site = Site()
    site.ask("first")
    site.ask("large", work_cycles=20, deadline_s=80)  # 120
    site.ask("small", work_cycles=5, deadline_s=100)  # 110
    site.ask("urgent", work_cycles=10, deadline_s=70)  # 90
    assert site.end("first", 10) == [("urgent", "a")]
    assert site.end("urgent", 20) == [("small", "a")]
    assert site.end("small", 25) == [("large", "a")]


def test_a_stated_priority_goes_before_that():
    site = Site()
    site.ask("first")
    site.ask("urgent", deadline_s=50, priority=0.4)
    site.ask("important", priority=0.6)
    assert site.end("first", 10) == [("important", "a")]


def test_a_priority_does_not_go_before_another_tenant():
    site = Site()
    site.ask("first")
    site.ask("important", priority=1.0)
    site.ask("urgent", deadline_s=50, priority=0.0, terminal="other")
    assert site.end("first", 10) == [("urgent", "a")]


def test_whichever_server_frees_first_takes_a_task_that_it_can_finish():
    site = Site(server("a"), server("slow", speed_hz=0.25))
    site.ask("x", links=[{"node": "a"}], work_cycles=30)
    site.ask("y", links=[{"node": "slow"}], work_cycles=1)
    site.ask("long", work_cycles=20, deadline_s=82)
    site.ask("short", deadline_s=200)
    assert site.end("y", 4, "slow") == [("short", "slow")]
    assert site.end("x", 30) == [("long", "a")]


def test_a_task_is_refused_once_no_server_could_finish_it():
    site = Site()
    site.ask("first", work_cycles=50)
    assert site.ask("x", deadline_s=30).placement == DEFERRED
    assert site.wait(19.9) == []
    assert site.wait(20) == [("x", Placement.REJECT)]
    assert site.ask("x", deadline_s=30).refusal == task_pb2.MASK_REASON_LATE
    assert site.booked() == {"a": 1}


def test_a_task_that_no_idle_server_could_finish_is_refused_at_once():
    site = Site()
    site.ask("first")
    assert site.ask("x", deadline_s=5).placement == REJECT


def test_best_effort_waits_to_its_deadline():
    site = Site()
    site.ask("first", work_cycles=25)
    site.ask("x", deadline_s=30, best_effort=True)
    assert site.end("first", 25) == [("x", "a")]


def test_a_task_goes_back_to_its_terminal_while_there_is_time():
    site = Site()
    site.ask("first")
    site.ask("x", can_run_locally=True, terminal_state={"speed_hz": 0.25})
    assert site.wait(29.9) == []
    assert site.wait(30) == [("x", Placement.LOCAL)]  # half of the 60 s that it had to spare


def test_a_task_that_gets_no_slot_goes_to_an_agent_that_admits_it():
    site = Site(agents=[spec("agent", speed_hz=2.0)], policy="greedy")
    site.ask("first", links=[{"node": "a"}], deadline_s=1000)
    site.ask("busy", links=[{"node": "agent"}], work_cycles=100)
    assert site.ask("x").placement == DEFERRED
    assert site.wait(47) == []
    assert site.wait(47.5) == [("x", "agent")]  # half of the 95 s that it had to spare there


@pytest.mark.parametrize("busy_s, sent_s", [(20, 40), (75, 40), (85, None)])
def test_an_agent_that_is_slower_than_the_server_is_tried_in_time(busy_s, sent_s):
    site = Site(agents=[spec("agent", speed_hz=0.5)], policy="greedy")
    site.ask("first", links=[{"node": "a"}], deadline_s=1000)
    site.ask("busy", links=[{"node": "agent"}], work_cycles=busy_s / 2)
    assert site.ask("x").placement == DEFERRED
    assert site.wait(sent_s or 90) == [("x", "agent" if sent_s else REJECT)]


def test_an_agent_that_was_full_is_tried_again():
    site = Site(agents=[spec("agent", queue_limit_tasks=1)], policy="greedy")
    site.ask("first", links=[{"node": "a"}], deadline_s=1000)
    site.ask("busy", links=[{"node": "agent"}], work_cycles=60)
    assert site.ask("x").placement == DEFERRED
    assert site.wait(67) == []
    assert site.wait(67.5) == [("x", "agent")]


def test_a_task_that_its_terminal_took_to_an_agent_is_not_booked_again():
    site = Site(agents=[spec("agent", speed_hz=0.2)], policy="greedy")
    site.ask("first", links=[{"node": "a"}])
    assert site.ask("x").placement == DEFERRED
    site.beat("agent", held=[held("x")])
    assert site.end("first", 10) == [("x", "agent")]
    assert site.booked() == {"a": 0, "agent": 1}


def test_a_drained_server_takes_a_held_task_as_soon_as_it_resumes():
    site = Site()
    site.ask("first")
    site.ask("x")
    site.core.drain("a", True, 1.0)
    assert site.end("first", 10) == []
    site.core.drain("a", False, 11.0)
    assert site.released() == [("x", "a")]


def test_tasks_that_stop_waiting_together_leave_the_believed_queue():
    site = Site()
    site.ask("first", work_cycles=500, deadline_s=1000)
    for task_id in range(5):
        site.ask(task_id)
    assert site.booked() == {"a": 6}
    assert len(site.wait(90)) == 5
    assert site.booked() == {"a": 1}


@pytest.mark.parametrize("lead", [{"round_trip_s": 2.0}, {"size_bytes": 25e6}])
def test_a_task_is_sent_so_that_it_arrives_as_the_slot_frees(lead):
    site = Site()
    site.ask("known")
    site.end("known", 10)
    site.ask("first")
    site.ask("x", **lead)
    site.ask("y", **lead)
    assert site.wait(17.9) == []
    assert site.wait(18) == [("x", "a")]
    assert site.wait(25) == []  # the first has overrun, so nothing more is sent ahead


def test_the_gateway_sends_a_little_early_until_a_server_turns_such_a_request_away():
    site = Site()

    def submit(task_id):
        asked = decoding.decide(request(task_id, hold=True, round_trip_s=5.0)).request
        asked.always_reports, asked.can_run_locally = True, False
        site._arrived[task_id] = site.now
        site.core.decide(asked, site.now)

    for task_id in ("first", "second", "x", "y"):
        submit(task_id)
    assert site.end("first", 10) == [("second", "a")]
    assert site.wait(17.9) == []
    assert site.wait(18) == [("x", "a")]  # a fifth of its run ahead, at most
    assert site.end("x", 18, outcome=task_pb2.OUTCOME_REFUSED) == []
    assert site.wait(19.9) == []
    assert site.end("second", 20) == [("y", "a")]


def test_a_task_whose_caller_has_left_frees_its_place():
    site = Site()
    for task in ("first", "withdrawn", "reported", "x"):
        site.ask(task)
    assert site.core.withdraw(TaskKey("camera", 0, "withdrawn"), 1.0)
    assert not site.core.withdraw(TaskKey("camera", 0, "first"), 1.0)
    site.now = 2.0
    site.report(100, "reported", MISSED)
    assert site.released() == [("withdrawn", Placement.REJECT), ("reported", Placement.REJECT)]
    assert site.end("first", 10) == [("x", "a")]


def test_a_server_that_runs_on_past_a_deadline_keeps_its_slot():
    site = Site()
    site.ask("first", work_cycles=40, deadline_s=50)
    site.ask("x")
    assert site.end("first", 50, outcome=MISSED) == []
    late = Report(1, TaskKey("camera", 0, "first"), "detect", Outcome.MISSED)
    late.node, late.delay_s, late.answered_late = "a", 52.0, True
    site.core.report(Reports("gateway", 0, [late]), 52.0)
    assert site.released() == [("x", "a")]


def test_a_slot_that_is_never_reported_is_not_lost():
    site = Site()
    site.ask("first", work_cycles=1)
    site.ask("x")
    assert site.wait(19) == []
    assert site.wait(20) == [("x", "a")]


def test_a_server_that_fails_its_probe_gets_no_held_task_until_it_passes():
    site = Site()
    site.ask("first")
    site.ask("x")
    site.core.probed("a", False, False, 1.0)
    assert site.end("first", 10) == []
    site.core.probed("a", True, False, 11.0)
    assert site.released() == [("x", "a")]


def test_a_server_that_gains_a_slot_takes_a_task_at_once():
    site = Site()
    site.ask("first")
    site.ask("x")
    site.core.redescribe(decoding.node_spec(server(cores=2)), 1.0)
    assert site.released() == [("x", "a")]


def test_a_slot_on_trial_takes_only_a_task_that_could_wait_its_turn_there():
    site = Site()
    site.ask("first")
    site.ask("hurried", deadline_s=19)
    site.ask("patient", deadline_s=25)
    site.core.redescribe(decoding.node_spec(server()), 0.0, trial_slots=1)
    assert site.released() == [("patient", "a")]


def test_a_tiny_deadline_late_in_the_controllers_life_does_not_stop_its_clock():
    site = Site(server("a"), server("b"))
    site.now = 2.0**23
    site.ask("first", links=[{"node": "a"}], work_cycles=None)
    site.ask("waiting", links=[{"node": "a"}], work_cycles=None)
    site.ask("x", deadline_s=1e-9, work_cycles=None)
    site.wait(site.now + 0.01)
    assert site.core.held_tasks == 1


def test_other_callers_take_all_of_a_servers_slots_but_one():
    site = Site(server(cores=3))
    for _ in range(2):
        site.core.observe_queue("a", 5, 0.0)
    assert [site.ask(task).placement for task in "xyz"] == [EDGE, DEFERRED, DEFERRED]
    site.core.observe_queue("a", 2, 0.5)
    assert site.released() == []
    site.core.observe_queue("a", 2, 1.0)
    assert site.released() == [("y", "a")]
