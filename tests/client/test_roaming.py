"""A terminal that says which nodes it reaches, and changes that as it moves."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

import offramp
from offramp import wire
from real_site import PATIENCE_S, ready_nodes, start_agent_behind, status, until
from relay import Relay
from stand_ins import echo, refuse, watch_batches, web_server
from step_services import nap


@pytest.fixture
def stuck():
    """An answer that waits for `released`, for a stand-in agent or a web server."""

    def answer(call):
        answer.arrived.set()
        answer.released.wait(PATIENCE_S)
        return call.reply(200, call.body) if hasattr(call, "reply") else echo(call)

    answer.arrived, answer.released = threading.Event(), threading.Event()
    yield answer
    answer.released.set()


def run(terminal, **options):
    return terminal.run("echo", b"", deadline_s=PATIENCE_S, **options)


def test_the_controller_chooses_among_the_nodes_in_reach(site):
    server = site(a=echo, b=echo)
    batches = watch_batches(server)
    with offramp.Terminal(server.address) as terminal:
        terminal.reach({"b": 2e6, "a": 0, "c": None})
        assert run(terminal).decision.fallbacks == ()
        terminal.reach([])
        with pytest.raises(offramp.TaskRefused) as raised:
            run(terminal)
        terminal.reach(None)
        assert run(terminal).place.node == "a"
    links = [[(link.node, link.uplink_bits_per_s) for link in each.links] for (each,) in batches]
    assert links[:2] == [[("b", 2e6), ("c", 0.0)], [(wire.NO_NODE, 0.0)]]
    assert not batches[0][0].links[1].HasField("uplink_bits_per_s")
    assert raised.value.reason == "unreachable"


@pytest.mark.parametrize("kind", ["agent", "http"])
def test_a_task_leaves_a_node_with_its_terminal_and_blames_nobody(site, stuck, reports, kind):
    with web_server(stuck) as web, ThreadPoolExecutor() as threads:
        server = site(a=stuck if kind == "agent" else web.url, b=refuse, c=echo)
        with offramp.Terminal(server.address) as terminal:
            running = threads.submit(run, terminal)
            assert stuck.arrived.wait(PATIENCE_S)
            terminal.reach({"c"})
            result = running.result(PATIENCE_S / 2)
    assert (result.place.node, [str(place) for place in result.given_up]) == ("c", ["a", "b"])
    assert [(each.node, each.outcome) for each in reports[0].given_up] == [("a", 0), ("b", 0)]
    after = status(server.address)
    assert (after.outcomes.on_time, [node.tasks for node in after.nodes]) == (1, [0, 0, 0])


def test_a_decision_that_was_on_its_way_keeps_to_the_new_reach(site):
    server, moves = site(a=refuse, b=echo), iter([["b"], ["b"], [], []])
    with offramp.Terminal(server.address) as terminal:
        watch_batches(server, edit=lambda _: terminal.reach(next(moves)))

        def decide():
            terminal.reach(None)
            return terminal.decide("echo", size_bytes=1, deadline_s=60, can_run_locally=False)

        assert run(terminal).place.node == "b"
        assert decide().place.node == "b"
        assert ((nowhere := decide()).place, nowhere.refusal) == (None, "unreachable")
        terminal.reach(None)
        with pytest.raises(offramp.TaskRefused, match="a: it is out of reach") as raised:
            run(terminal)
    assert raised.value.reason == "unreachable"
    assert status(server.address).nodes[0].tasks == 0


def test_a_held_task_is_not_sent_to_a_server_that_was_left_meanwhile(site, stuck):
    with web_server(stuck) as web, ThreadPoolExecutor() as threads:
        server = site(a=web.url)
        with offramp.Terminal(server.address) as other, offramp.Terminal(server.address) as roaming:
            first = threads.submit(run, other)
            assert stuck.arrived.wait(PATIENCE_S)
            held = threads.submit(run, roaming, local=bytes, last_resort=True)
            until(lambda: server.daemon.frontend.controller.held_tasks)
            roaming.reach([])
            stuck.released.set()
            assert (first.result().place.node, held.result().place.is_local) == ("a", True)
    assert (len(web.seen), held.result().timing.waiting_s > 0) == (1, True)


def test_with_no_controller_only_the_known_nodes_in_reach_are_tried(site):
    server = site(a=echo, b=echo, c=echo)
    with offramp.Terminal(server.address) as terminal:
        run(terminal)
        with server.daemon.locked():
            terminal.reach(["b", "c"])
            results = [run(terminal) for _ in range(4)]
            terminal.reach([])
            with pytest.raises(offramp.ControllerUnavailable, match="no node in reach"):
                terminal.run("echo", b"", deadline_s=0.1)
    assert [(r.place.node, r.given_up) for r in results] == [("b", ()), ("c", ())] * 2


def test_moving_from_one_nodes_range_to_anothers_loses_only_the_tasks_in_flight(serve):
    target, senders, ends, stop = serve().address, 3, [], threading.Event()

    def send(terminal):
        while not stop.is_set():
            try:
                result = terminal.run("nap", b"", deadline_s=20, parameters={"seconds": 0.005})
                ends.append(result.place.node)
            except offramp.TaskError as error:
                ends.append(error)

    with ExitStack() as stack:
        relays = {}
        for name in "ab":
            relay = relays[name] = Relay()
            stack.enter_context(start_agent_behind(relay, target, name=name, handlers={"nap": nap}))
            stack.push(relay)  # closed first, or the agent would wait for its cut links
        until(lambda: ready_nodes(target) == {"a", "b"})
        terminal = stack.enter_context(offramp.Terminal(target))
        terminal.reach(["a"])
        threads = stack.enter_context(ThreadPoolExecutor())
        stack.callback(stop.set)
        for _ in range(senders):
            threads.submit(send, terminal)
        for old, new in itertools.pairwise("aba"):
            start = len(ends)
            until(lambda old=old, start=start: ends[start:].count(old) >= 10)
            relays[old].silence()
            terminal.reach([new])
            until(lambda new=new: ends[-10:] == [new] * 10)
    lost = [end for end in ends if isinstance(end, Exception)]
    assert len(lost) <= 2 * senders
    assert all(error.reason == "unreachable" for error in lost)
    counts = status(target).outcomes
    assert (counts.on_time, counts.refused) == (len(ends) - len(lost), len(lost))


def test_a_wrong_reach_is_named_and_changes_nothing(site):
    with offramp.Terminal(site(a=echo, b=echo).address) as terminal:
        terminal.reach(["b"])
        for nodes, message in (
            ("a", "expected a list of names"),
            (["a", 3], "reach: expected 1 to 128 characters"),
            ({"a": -1}, r"reach\['a'\]: expected a number"),
            (map(str, itertools.count()), "at most 512 nodes"),
        ):
            with pytest.raises(offramp.UsageError, match=message):
                terminal.reach(nodes)
        assert run(terminal).place.node == "b"
    terminal.reach(None)  # as a thread that follows the radio may, after the close
