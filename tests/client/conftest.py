"""Fixtures for the tests of agents and terminals."""

from contextlib import ExitStack

import pytest

from agent_calls import caller
from offramp.terminal.controller_link import ControllerLink
from real_site import dead_address, start_agent
from stand_ins import stand_in


@pytest.fixture
def agent():
    """Starts an agent with no controller, and returns it with a function that sends it tasks."""
    with ExitStack() as stack:

        def start(**settings):
            started = start_agent(stack.enter_context(dead_address()), **settings)
            return stack.enter_context(started), stack.enter_context(caller(started.address))

        yield start


@pytest.fixture
def site(serve):
    """`site(a=echo, b=None)` serves nodes that answer so, the first the fastest. None is dead."""
    with ExitStack() as stack:

        def address_of(answer):
            if isinstance(answer, str):
                return answer
            return stack.enter_context(dead_address() if answer is None else stand_in(answer))

        def start(policy="greedy", **answers):
            nodes = [
                {"name": name, "address": address_of(answer), "services": ["echo"], "speed_hz": hz}
                for (name, answer), hz in zip(answers.items(), (9e9, 6e9, 3e9), strict=False)
            ]
            return serve(policy=policy, nodes=nodes)

        yield start


@pytest.fixture
def reports(monkeypatch):
    """Gets each report that a terminal hands on to be sent."""
    seen, report = [], ControllerLink.report

    def watching(link, message, **options):
        seen.append(message)
        report(link, message, **options)

    monkeypatch.setattr(ControllerLink, "report", watching)
    return seen
