"""Pipelines against a real daemon and real agents, each behind a relay that counts bytes."""

import asyncio
import json
import threading
from contextlib import ExitStack, suppress
from graphlib import TopologicalSorter
from types import SimpleNamespace

import pytest

import offramp
from measured_relay import MeasuredRelay
from offramp import Pipeline, Step, wire
from offramp_controller.service.config import Config
from offramp_controller.service.server import Server
from real_site import PATIENCE_S, dead_address, ready_nodes, start_agent_behind, status, until
from stand_ins import echo, watch_batches, web_server
from step_services import combine, inflate, nap, wait_at
from stories import REFUSED

LARGE = 500_000
LARGE_OUTPUT = inflate(b"frame", LARGE)
DETECT = Step("detect", service="inflate", parameters={"size": LARGE})


@pytest.fixture(scope="module")
def agents():
    """Both offer `combine`. The services `on_a` and `on_b` are the same, on one node each."""
    handlers = {
        "a": {"inflate": inflate, "on_a": combine, "combine": combine, "nap": nap},
        "b": {"on_b": combine, "combine": combine, "wait_at": wait_at},
    }
    with ExitStack() as stack:
        config = Config(policy="greedy", listen="127.0.0.1:0", metrics="off")
        server, relays = stack.enter_context(Server(config)), {}
        for name, offered in handlers.items():
            relay = relays[name] = stack.enter_context(MeasuredRelay())
            agent = start_agent_behind(relay, server.address, name=name, handlers=offered)
            stack.enter_context(agent)
        until(lambda: ready_nodes(server.address) == {"a", "b"})
        yield server, relays


@pytest.fixture
def live(agents):
    server, relays = agents
    until(lambda: ready_nodes(server.address) == {"a", "b"})
    counts_before = outcomes(server)
    bytes_before = {name: relay.passed_bytes for name, relay in relays.items()}
    with offramp.Terminal(server.address) as terminal:

        def run(*steps, deadline_s=PATIENCE_S):
            return terminal.run_pipeline(Pipeline(*steps), b"frame", deadline_s=deadline_s)

        def crossings():
            """How many times the large output has crossed each node's link."""
            return [(r.passed_bytes - bytes_before[name]) // LARGE for name, r in relays.items()]

        def counted():
            terminal.close()
            counts = outcomes(server).items()
            return {word: new for word, n in counts if (new := n - counts_before.get(word, 0))}

        yield SimpleNamespace(run=run, crossings=crossings, counted=counted, terminal=terminal)


def outcomes(server):
    now = status(server.address)
    assert now.open_tasks == 0
    return {field.name: count for field, count in now.outcomes.ListFields()}


def test_an_output_that_is_needed_on_the_same_node_does_not_cross_the_link(live, reports):
    result = live.run(DETECT, Step("classify", service="on_a", after=["payload", "detect"]))
    assert result.output == combine(b"frame", LARGE_OUTPUT)
    assert live.crossings() == [0, 0]
    assert [step.output for step in result.steps.values()] == [None, result.output]
    assert live.counted() == {"on_time": 1}
    assert [(each.key.task_id, each.is_step, each.output_bytes) for each in reports] == [
        *(("1.1", True, LARGE), ("1.2", True, 32), ("1", False, 0))
    ]
    ids = [step.request_id for step in result.steps.values()]
    assert ids == [f"{result.request_id}.1", f"{result.request_id}.2"]
    assert result.timing == result.steps["detect"].timing + result.steps["classify"].timing


def test_an_output_that_other_places_need_is_fetched_once(live):
    result = live.run(
        DETECT,
        Step("left", service="on_b", after="detect"),
        Step("right", service="nowhere", after="detect", local=combine, parameters={"label": "r"}),
        Step("join", service="on_a", after=["right", "detect", "left"]),
    )
    left, right = combine(LARGE_OUTPUT), combine(LARGE_OUTPUT, label="r")
    assert result.output == combine(right, LARGE_OUTPUT, left)
    assert [str(step.place) for step in result.steps.values()] == ["a", "b", "local", "a"]
    assert live.crossings() == [1, 1]


def test_an_output_that_a_pinned_step_needs_comes_back_and_is_not_sent_again(live):
    result = live.run(
        Step("show", service="combine", after=["detect", "classify"], local=combine, pinned=True),
        Step("classify", service="on_a", after="detect"),
        DETECT,
    )
    assert result.output == combine(LARGE_OUTPUT, combine(LARGE_OUTPUT))
    assert (result.steps["show"].place.is_local, live.crossings()) == (True, [1, 0])


def test_a_step_is_asked_about_with_what_follows_it_and_what_is_kept(live, agents, monkeypatch):
    monkeypatch.setattr(agents[0].daemon, "decide_batch", agents[0].daemon.decide_batch)
    batches = watch_batches(agents[0])
    steps = (
        Step("draw", after=["label", "other"], local=lambda *_: nap(b"", 0.02), pinned=True),
        Step("other", local=bytes, pinned=True),
        Step("label", service="on_b", after=["classify", "detect"], work_cycles=5.0),
        Step("classify", service="on_a", after="detect"),
        DETECT,
    )
    for _ in range(3):
        live.run(*steps)
    detect, classify, label = [request for (request,) in batches[-3:]]
    later = [(s.service, s.after, s.work_cycles, s.pinned) for s in detect.step.later]
    assert later == [("on_a", [0], 0, False), ("on_b", [1, 0], 5, False), ("draw", [2], 0, True)]
    assert [step.HasField("local_s") for step in detect.step.later] == [False, False, True]
    assert detect.step.later[2].local_s >= 0.02
    assert [step.after for step in classify.step.later] == [[0], [1]]
    kept = [(each.node, each.size_bytes, each.on_terminal) for each in label.step.kept]
    assert (kept, label.size_bytes) == ([("a", 32, False), ("a", LARGE, False)], LARGE + 32)
    assert detect.step.pipeline_id == label.step.pipeline_id == "3"
    assert PATIENCE_S - 5 < label.deadline_s < PATIENCE_S


def test_steps_run_side_by_side_and_one_that_is_lost_drops_the_rest(live, tmp_path):
    gate, ran = tmp_path / "gate", []

    def breaks(payload):
        until((tmp_path / "gate.started").exists)
        raise ValueError("no face")

    with pytest.raises(offramp.TaskFailed, match=r"step 'two': .*no face") as raised:
        live.run(
            Step("one", service="wait_at", parameters={"gate": str(gate)}),
            Step("two", local=breaks),
            Step("join", after=["one", "two"], local=lambda *inputs: ran.append(inputs)),
        )
    gate.touch()
    assert (raised.value.step, raised.value.request_id[-4:], ran) == ("two", "-1.2", [])
    assert live.counted() == {"failed": 1}


def test_a_pipeline_is_lost_with_the_node_that_keeps_its_output(live):
    def leave(payload):
        live.terminal.reach(["b"])
        return payload

    with pytest.raises(offramp.TaskFailed, match="fetched from 'a': it is out of reach"):
        live.run(
            DETECT,
            Step("small", service="on_a", after="detect"),
            Step("leave", after="small", local=leave, pinned=True),
            Step("classify", service="on_b", after=["detect", "leave"]),
        )
    assert live.counted() == {"failed": 1}


@pytest.mark.parametrize("name", ["antivirus", "facerecognizer", "navigator"])
def test_the_graphs_of_three_mobile_apps(live, public_data, name):
    text = (public_data / "dagbench" / f"sleipnir_{name}.json").read_text()
    graph = json.loads(text)["task_graph"]
    needs = {task["name"]: [] for task in graph["tasks"]}
    sizes = dict.fromkeys(needs, 32)
    for edge in graph["dependencies"]:
        needs[edge["target"]].append(edge["source"])
        sizes[edge["source"]] = max(sizes[edge["source"]], int(edge["size"]))
    order, expected, steps = list(TopologicalSorter(needs).static_order()), {}, []
    for step in order:
        parameters = {"label": step, "size": sizes[step]}
        expected[step] = combine(*[expected[n] for n in needs[step]] or [b"frame"], **parameters)
        place = {"service": "combine"}
        if step in (order[0], order[-1]):
            place = {"local": combine, "pinned": True}
        steps.append(Step(step, after=needs[step], parameters=parameters, **place))
    result = live.run(*reversed(steps))
    assert result.output == expected[order[-1]]
    assert {n for n, step in result.steps.items() if step.place.is_local} == {order[0], order[-1]}
    assert live.counted() == {"on_time": 1}


def test_a_step_that_leaves_too_little_time_is_refused_and_not_run_locally(site):
    server, ran = site(a=echo), []
    pipeline = Pipeline(
        Step("first", service="echo", work_cycles=9e9, local=ran.append),
        Step("second", service="echo", after="first", work_cycles=9e9 * 59.5),
    )
    with (
        offramp.Terminal(server.address, speed_hz=9e9) as terminal,
        pytest.raises(offramp.TaskRefused, match="step 'first'") as raised,
    ):
        terminal.run_pipeline(pipeline, b"", deadline_s=60)
    assert (raised.value.reason, ran, outcomes(server)) == ("late", [], {"refused": 1})


def test_a_pinned_step_that_was_slow_does_not_keep_its_pipeline_refused(site, monkeypatch):
    with offramp.Terminal(site(a=echo).address) as terminal:

        def run(seconds, deadline_s):
            draw = Step(
                "draw", after="echo", local=nap, pinned=True, parameters={"seconds": seconds}
            )
            with suppress(offramp.TaskError):
                return terminal.run_pipeline(
                    Pipeline(Step("echo"), draw), b"", deadline_s=deadline_s
                )

        assert run(0.5, PATIENCE_S) and run(0.5, PATIENCE_S)
        assert not run(0.0, 0.45)
        monkeypatch.setattr("offramp.terminal.local_queue._DOUBT_AFTER_RUNS", 1)
        monkeypatch.setattr("offramp.terminal.local_queue._DOUBT_AFTER_S", 0.0)
        until(lambda: run(0.0, 0.45))


def test_inputs_too_large_for_one_call_are_not_sent_and_blame_no_node(live, reports):
    half = {"service": "inflate", "local": inflate, "pinned": True, "parameters": {"size": 2**24}}
    with pytest.raises(
        offramp.TaskRefused, match=r"a: its inputs have 33,554,432 bytes; the limit"
    ):
        live.run(Step("x", **half), Step("y", **half), Step("on_a", after=["x", "y"]))
    assert (live.crossings(), reports[-2].given_up[0].outcome) == ([0, 0], 0)


def test_a_step_is_given_up_when_only_the_time_for_the_later_ones_is_left(site, reports):
    released = threading.Event()
    server = site(a=lambda request: released.wait(PATIENCE_S) and echo(request))
    pipeline = Pipeline(
        Step("first", service="echo", work_cycles=1e3),
        Step("second", service="echo", after="first", work_cycles=9e9 * 29),
    )
    with offramp.Terminal(server.address) as terminal, pytest.raises(offramp.DeadlineMissed):
        terminal.run_pipeline(pipeline, b"", deadline_s=30)
    released.set()
    assert 0.9 < reports[-1].delay_s < 15
    assert outcomes(server) == {"missed": 1}


def test_a_cancelled_pipeline_counts_once_and_frees_its_booking(site):
    arrived, released = threading.Event(), threading.Event()
    server = site(a=lambda request: arrived.set() or (released.wait(60) and echo(request)))
    pipeline = Pipeline(Step("echo"), Step("again", service="echo", after="echo"))

    async def main():
        async with offramp.AsyncTerminal(server.address) as terminal:
            task = asyncio.create_task(terminal.run_pipeline(pipeline, b"", deadline_s=6000))
            await asyncio.to_thread(arrived.wait, 60)
            task.cancel()

    asyncio.run(main())
    released.set()
    assert (outcomes(server), status(server.address).nodes[0].tasks) == ({"refused": 1}, 0)


def test_older_agents_and_http_servers_take_the_steps_that_have_one_input(site, reports):
    chain = [Step("echo"), Step("again", service="echo", after="echo")]
    join = Step("join", service="echo", after=["again", "payload"])
    with web_server() as web:
        for node, cause, blame in ((echo, "too old", REFUSED), (web.url, "only one input", 0)):
            with offramp.Terminal(site(a=node).address) as terminal:
                result = terminal.run_pipeline(Pipeline(*chain), b"x", deadline_s=PATIENCE_S)
                with pytest.raises(offramp.TaskRefused, match=f"step 'join'.*{cause}"):
                    terminal.run_pipeline(Pipeline(*chain, join), b"x", deadline_s=PATIENCE_S)
            assert (result.output, reports[-2].given_up[0].outcome) == (b"x", blame)


def test_with_no_controller_the_steps_run_locally():
    pipeline = Pipeline(Step("a", local=bytes.upper), Step("b", after="a", local=combine))
    with dead_address() as target, offramp.Terminal(target) as terminal:
        result = terminal.run_pipeline(pipeline, b"x", deadline_s=PATIENCE_S)
        with pytest.raises(offramp.UsageError, match="expected a Pipeline, found list"):
            terminal.run_pipeline([], b"", deadline_s=1)
    assert result.output == combine(b"X")


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([], "expected 1 to 64 steps, found 0"),
        ([Step("a")] * (wire.MAX_STEPS + 1), "expected 1 to 64 steps, found 65"),
        ([Step("a", after="b"), Step("b", after="a")], "cycle: 'a' -> 'b' -> 'a'"),
        ([Step("detect"), Step("b", after="detetc")], "did you mean 'detect'"),
        ([Step("a"), Step("a")], "'a' is taken"),
        ([Step("payload")], "'payload' is taken"),
        ([Step("a"), Step("b")], "one last step"),
        ([[Step("a")]], "each argument to be a Step"),
        ([Step("")], "a step's name: expected 1 to 128"),
        ([Step("a", after={"b"})], "step 'a': after: expected a step's name, or a list"),
        ([Step("a", after=[Step("b")])], "step 'a': after: expected 1 to 128"),
        ([Step("a", pinned=True)], "step 'a': it is pinned .* needs a `local`"),
        ([Step("a", parameters={"b": []})], r"step 'a': parameters\['b'\]"),
        ([Step("a", output_bytes=-1)], "step 'a': output_bytes"),
    ],
)
def test_a_bad_graph_is_refused_with_its_cause(steps, message):
    with pytest.raises(offramp.UsageError, match=message):
        Pipeline(*steps)


def test_the_largest_and_densest_graph_is_taken_by_the_daemon(serve):
    names = [f"step{n}" for n in range(wire.MAX_STEPS)]
    steps = [Step(name, after=names[:n], local=combine) for n, name in enumerate(names)]
    server = serve()
    with offramp.Terminal(server.address) as terminal:
        result = terminal.run_pipeline(Pipeline(*steps), b"", deadline_s=PATIENCE_S)
    assert (len(result.steps), outcomes(server)) == (wire.MAX_STEPS, {"on_time": 1})
