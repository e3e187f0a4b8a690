"""What the terminal and the commands make of a daemon's refusals and corrections."""

import json
import pickle
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

import offramp
from offramp import words
from offramp.channel import listen
from offramp.cli import main
from offramp.terminal.controller_link import ControllerLink
from offramp.v1 import operator_pb2_grpc, task_pb2, terminal_pb2_grpc
from offramp.v1.operator_pb2 import LearnedService, LearnedSpeed, NodeStatus, StatusResponse
from offramp.v1.terminal_pb2 import DecideBatchResponse, DecideResponse, ReportOutcomesResponse
from real_site import dead_address
from stories import spec

REASONS = {word: number for number, word in words.MASK_REASONS.items()} | {None: 0}


class ScriptedDaemon(
    terminal_pb2_grpc.TerminalServiceServicer, operator_pb2_grpc.OperatorServiceServicer
):
    def __init__(self):
        self.requests, self.reply, self.status = [], DecideResponse(), StatusResponse()

    def places(self, address, epoch="first"):
        placement = task_pb2.PLACEMENT_EDGE
        self.reply = DecideResponse(placement=placement, node="a", address=address, epoch=epoch)

    def refuses(self, reason, epoch="first", **fields):
        placement, refusal = task_pb2.PLACEMENT_REJECT, REASONS[reason]
        self.reply = DecideResponse(placement=placement, refusal=refusal, epoch=epoch, **fields)

    def Decide(self, request, context):
        self.requests.append(request)
        return self.reply

    def DecideBatch(self, request, context):
        return DecideBatchResponse(responses=[self.Decide(r, context) for r in request.requests])

    def ReportOutcomes(self, request, context):
        return ReportOutcomesResponse(epoch=self.reply.epoch)

    def Status(self, request, context):
        return self.status


@pytest.fixture
def daemon():
    scripted, server = ScriptedDaemon(), grpc.server(ThreadPoolExecutor(4))
    terminal_pb2_grpc.add_TerminalServiceServicer_to_server(scripted, server)
    operator_pb2_grpc.add_OperatorServiceServicer_to_server(scripted, server)
    scripted.address = listen(server, "127.0.0.1:0")
    server.start()
    yield scripted
    server.stop(0)


@pytest.fixture
def command(daemon, capsys):
    def run(*arguments):
        with pytest.raises(SystemExit) as ended:
            main([*arguments, "--target", daemon.address])
        assert not ended.value.code
        return capsys.readouterr().out

    return run


def decide(terminal, **options):
    return terminal.decide("s", size_bytes=1, deadline_s=60, can_run_locally=False, **options)


def test_each_reason_reaches_the_caller_with_a_sentence_of_its_own(daemon):
    messages = {}
    with offramp.Terminal(daemon.address) as terminal:
        for reason in REASONS:
            daemon.refuses(reason, predicted_delay_s=63.0)
            assert decide(terminal).refusal == reason
            with pytest.raises(offramp.TaskRefused) as raised:
                terminal.run("s", b"", deadline_s=60)
            assert raised.value.reason == pickle.loads(pickle.dumps(raised.value)).reason == reason
            messages[reason] = str(raised.value)
    assert len(set(messages.values())) == len(REASONS)
    assert [reason for reason, message in messages.items() if "63 s" in message] == ["late"]
    assert offramp.TaskRefused("as released").reason is None


@pytest.mark.parametrize("reason", REASONS)
def test_a_restarted_controller_is_overridden_only_if_it_may_not_know_its_nodes(daemon, reason):
    with offramp.Terminal(daemon.address) as terminal:
        daemon.places("127.0.0.1:1")
        known = decide(terminal).place
        daemon.refuses(reason, epoch="second")
        decision = decide(terminal)
    overridden = reason in ("service", "silent", None)
    assert (decision.place, decision.refusal) == ((known, None) if overridden else (None, reason))


def test_best_effort_is_sent_only_when_asked_for(daemon, command):
    daemon.places("")
    with offramp.Terminal(daemon.address) as terminal:
        for options in ({}, {"best_effort": True}):
            decide(terminal, **options)
            terminal.run("s", b"", deadline_s=60, local=bytes, **options)
    for flags in ((), ("--best-effort",)):
        command("decide", "--service", "s", "--deadline", "1", *flags)
    assert [r.best_effort for r in daemon.requests] == [False, False, True, True, False, True]


@pytest.mark.parametrize("deadline_s", [0, -0.5, 1e-300])
def test_a_spent_deadline_is_both_a_miss_and_a_wrong_call(daemon, deadline_s):
    with offramp.Terminal(daemon.address) as terminal:
        with pytest.raises(offramp.DeadlineMissed, match="deadline_s") as raised:
            terminal.run("s", b"", deadline_s=deadline_s)
        with pytest.raises(offramp.UsageError) as wrong:
            terminal.run("s", b"", deadline_s=None)
    assert isinstance(raised.value, offramp.UsageError)
    assert not isinstance(wrong.value, offramp.DeadlineMissed)
    assert not daemon.requests


@pytest.mark.parametrize("scheme", ["", "http://", "https://"])
def test_only_a_plain_servers_tasks_are_reported_at_once(daemon, monkeypatch, scheme):
    urgent = []
    monkeypatch.setattr(ControllerLink, "report", lambda _, report, at_once: urgent.append(at_once))
    with dead_address() as address, offramp.Terminal(daemon.address) as terminal:
        daemon.places(scheme + address)
        terminal.report(decide(terminal))
        assert terminal.run("s", b"", deadline_s=60, local=bytes).given_up
    assert urgent == [bool(scheme)] * 2


def test_decide_says_why_a_task_is_refused(daemon, command):
    daemon.refuses("late", predicted_delay_s=63.0, cpu_share=1.0, at_risk=True)
    arguments = "decide", "--service", "s", "--deadline", "100ms"
    assert command(*arguments) == (
        "reject: it would miss its deadline on every node; the soonest would take 63 s\n"
    )
    assert json.loads(command(*arguments, "--json"))["refusal"] == "late"


def test_status_shows_what_was_overruled_and_set_aside(daemon, command):
    speeds = [
        LearnedSpeed(name="boastful", speed_hz=1e9, overruled_hz=1e10),
        LearnedSpeed(name="modest", speed_hz=2e9),
    ]
    learned = LearnedService(
        service="s", speeds=speeds, work_declared=True, spread=0.25, work_factors={"a\x1b": 8.0}
    )
    nodes = [NodeStatus(node=spec("stuck"), set_aside=["s"])]
    daemon.status = StatusResponse(nodes=nodes, learned=[learned])
    shown = command("status")
    assert [line for line in shown.splitlines() if line.startswith("Overruled")] == [
        "Overruled: boastful declares 10 GHz and runs at 1",
        "Overruled: a\\x1b's tasks take 8 times the work that they declare",
    ]
    for text in ("set aside for s", "runs that declared their work", "vary by 25%"):
        assert text in shown
    fields = json.loads(command("status", "--json"))
    assert fields["learned"][0]["work_factors"] == {"a\x1b": 8.0}
    assert [speed["overruled_hz"] for speed in fields["learned"][0]["speeds"]] == [1e10, None]
