"""New settings and servers for a controller that has tasks. Work is time."""

import pytest

from offramp.v1 import task_pb2
from offramp_controller.core import limits
from offramp_controller.core.enums import Placement
from offramp_controller.core.spending import Spending
from offramp_controller.errors import LimitReached
from offramp_controller.service.frontend import configured_spec
from offramp_controller.settings import Budget, Settings
from stories import DEFERRED, EDGE, REJECT, Story, spec

REMOTE = {"can_run_locally": False}


def server(name="a", **fields):
    return spec(name, **{"cancels_running": False} | fields)


def reconfigure(story, *servers, **settings):
    """Returns where each task that it released goes."""
    frontend, story.releases.assignments = story.controller, []
    settings = Settings(**{"heartbeat_interval_s": 1000.0} | settings)
    frontend.reconfigure(settings, frontend.policy, list(map(configured_spec, servers)), story.now)
    made = story.releases.assignments
    return {a.key.task_id: a.node.spec.address if a.node else a.placement for a in made}


@pytest.fixture
def busy():
    """The server `a` runs x, and y and z are held for it."""
    story = Story(servers=[server()])
    places = [story.decide(task, hold=True, **REMOTE).placement for task in "xyz"]
    assert places == [EDGE, DEFERRED, DEFERRED]
    story.now = 1.0
    return story


@pytest.mark.parametrize(
    "new",
    [
        [server("b")],
        [server(address="b:1")],
        [server(services=["other"]), server("b")],
    ],
    ids=["removed", "new address", "service moved"],
)
def test_held_tasks_move_to_a_server_that_was_not_there_before(busy, new):
    assert reconfigure(busy, *new) == {"y": "b:1"}
    name, busy.now = new[-1].name, 6.0
    busy.report(1, "x", node="a", placement=EDGE, delay_s=6.0)
    assert busy.booked()[name] == 2  # the end of x frees no slot there
    busy.report(2, "y", node=name, placement=EDGE, delay_s=6.0)
    last = busy.releases.assignments[-1]
    assert (last.key.task_id, last.node.name) == ("z", name)
    assert busy.outcomes() == {"on_time": 2} and busy.status().decisions == 3


def test_a_moved_task_keeps_its_deadline(busy):
    busy.now = 5.0
    assert reconfigure(busy, server("b", speed_hz=10 / 97)) == dict.fromkeys("yz", Placement.REJECT)


def test_held_tasks_go_to_an_agent_or_are_refused_at_once(busy):
    busy.register(spec("agent"))
    assert reconfigure(busy) == dict.fromkeys("yz", "agent:1")
    alone = Story(servers=[server()])
    assert [alone.decide(t, hold=True, **REMOTE).placement for t in "xy"] == [EDGE, DEFERRED]
    assert reconfigure(alone) == {"y": Placement.REJECT}


def test_an_unchanged_or_edited_server_keeps_its_tasks(busy):
    assert reconfigure(busy, server(), server("b")) == {}
    assert busy.booked() == {"a": 3, "b": 0}
    assert reconfigure(busy, server(cores=2)) == {"y": "a:1"}
    assert busy.booked() == {"a": 3}


@pytest.mark.parametrize(
    ("change", "delay_s"),
    [({"cores": 2}, 20.0), ({"address": "b:1"}, 10.0), ({"speed_hz": 2.0}, 5.0)],
)
def test_run_times_stand_unless_the_address_or_the_declared_speed_changes(change, delay_s):
    story = Story(servers=[server()])
    for number in range(1, 9):
        story.decide(number, **REMOTE)
        story.now += 20.0
        story.report(number, number, node="a", placement=EDGE, delay_s=20.0, run_s=20.0)
    reconfigure(story, server(**change))
    assert story.decide("next", **REMOTE).predicted_delay_s == pytest.approx(delay_s, rel=0.01)


def test_an_agent_keeps_a_name_that_is_no_longer_configured():
    story = Story("a", servers=[server()])
    reconfigure(story, server(address="b:1"))
    assert story.decide(1, **REMOTE).address == "a:1"
    reconfigure(story)
    story.controller.leave("a", story.incarnations["a"], story.now)
    assert story.booked() == {}


def test_an_open_window_closes_before_its_server_goes():
    story = Story(servers=[server()], placement="softmax", window_s=1.0)
    assert story.decide("x", **REMOTE).placement == DEFERRED
    assert reconfigure(story, server("b")) == {"x": "a:1"}
    assert story.decide("y", **REMOTE).node == "b"


def test_settings_apply_to_the_next_task():
    node = server(speed_hz=None)
    story = Story(servers=[node], default_speed_hz=0.01)
    assert story.decide(1, **REMOTE).placement == REJECT
    reconfigure(story, node, default_speed_hz=5.0, priority={"service": 1, "size": 0, "urgency": 0})
    reply = story.decide(2, **REMOTE)
    assert (reply.predicted_delay_s, reply.priority) == (pytest.approx(2.0), 0.5)
    reconfigure(story, node, default_speed_hz=0.01, admission=False, weights={"drop": 7})
    assert story.decide(3, **REMOTE).placement == EDGE
    assert story.controller.site.weights.drop == 7


def test_a_site_past_a_limit_changes_nothing(busy, monkeypatch):
    busy.register(spec("agent"))
    monkeypatch.setattr(limits, "NODES", 2)
    with pytest.raises(LimitReached, match="over 2 nodes"):
        reconfigure(busy, server("b"), server("c"), admission=False)
    assert busy.booked() == {"a": 3, "agent": 0} and busy.controller.site.admission


def test_what_was_spent_counts_against_a_new_budget():
    priced = server(price_per_s=0.5)
    story = Story(servers=[priced])
    assert story.decide(1, **REMOTE).placement == EDGE
    story.now = 30.0
    reconfigure(story, priced, budget={"amount": 8})
    assert story.status().budget_left == pytest.approx(3.0)
    assert story.decide(2, **REMOTE).refusal == task_pb2.MASK_REASON_BUDGET


def test_a_longer_period_counts_what_the_shorter_had_let_go():
    spending, day_s = Spending(Budget(amount=100, period_s=600)), 86_400
    for at_s in range(0, 3 * day_s, 30):
        spending.charge(1.0, float(at_s))
    assert len(spending.charges()) < 200
    spending.set_budget(Budget(amount=0, period_s=day_s))
    assert day_s / 30 <= -spending.left(3.0 * day_s) < 1.15 * day_s / 30
