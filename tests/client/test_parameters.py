"""A task's parameters at each kind of place, and a local function that is the last resort."""

import numpy as np
import pytest

import offramp
from real_site import PATIENCE_S, ready_nodes, start_agent, status, until
from stand_ins import echo, refuse, watch_batches
from step_services import describe

PARAMETERS = {"label": "a&b=é {service}", "top": -3, "least": 0.5, "exact": False}


def test_an_agent_and_the_local_function_get_the_same_keyword_arguments(serve):
    target = serve().address
    given = PARAMETERS | {"top": np.int32(-3), "least": np.float32(0.5), "exact": np.False_}
    with start_agent(target, handlers={"describe": describe}), offramp.Terminal(target) as terminal:
        until(lambda: ready_nodes(target))
        options = {"deadline_s": PATIENCE_S, "parameters": given}
        there = terminal.run("describe", b"x", **options)
        here = terminal.run("other", b"x", local=describe, **options)
    assert (there.place.is_local, here.place.is_local) == (False, True)
    assert there.output == here.output == describe(b"x", **PARAMETERS)


def test_an_agent_that_is_too_old_for_parameters_never_runs_the_task_without_them(site):
    ran = []
    with offramp.Terminal(site(old=ran.append).address) as terminal:
        options = {"deadline_s": PATIENCE_S, "parameters": {"top": 1}}
        with pytest.raises(offramp.TaskRefused, match="old: its agent is too old for parameters"):
            terminal.run("echo", b"", **options)
        result = terminal.run("echo", b"", local=describe, last_resort=True, **options)
    assert (result.output, ran) == (describe(b"", top=1), [])


def test_bad_parameters_are_named_and_nothing_is_sent(site):
    server = site(a=echo)
    with offramp.Terminal(server.address) as terminal:
        for parameters, message in (
            ([("a", 1)], "expected a mapping, found list"),
            ({f"p{n}": n for n in range(17)}, "at most 16, found 17"),
            ({3: 1}, "a name: expected 1 to 128 characters"),
            ({"top-k": 1}, "a name is a Python identifier, found 'top-k'"),
            ({"a": None}, r"\['a'\]: expected text, a number or a bool, found NoneType"),
            ({"a": 2**63}, "fits in 64 bits"),
            ({"a": "x" * 4097}, "the limit is 4,096"),
            ({"a": "\ud800"}, "text that UTF-8 can hold"),
        ):
            with pytest.raises(offramp.UsageError, match=message):
                terminal.run("echo", b"", deadline_s=1, parameters=parameters)
    assert status(server.address).decisions == 0


@pytest.mark.parametrize("daemon_knows", [True, False])
def test_a_last_resort_comes_after_every_node_even_with_no_controller(site, daemon_knows):
    answers = [echo]
    server = site(a=refuse, b=lambda request: answers[0](request))
    if not daemon_knows:
        watch_batches(server, edit=lambda request: request.ClearField("local_is_last_resort"))
    with offramp.Terminal(server.address, speed_hz=1e12) as terminal:

        def run(last_resort=True):
            options = {"local": bytes, "last_resort": last_resort, "work_cycles": 1e8}
            result = terminal.run("echo", b"", deadline_s=PATIENCE_S, **options)
            return str(result.place), len(result.given_up), result.decision.by_controller

        assert run(last_resort=False) == ("local", 0, True)
        assert run() == ("b", 1, True)
        with server.daemon.locked():
            assert run()[::2] == ("b", False)
            answers[0] = refuse
            assert run() == ("local", 2, False)
