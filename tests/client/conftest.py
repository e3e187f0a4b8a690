"""Fixtures for the tests of agents."""

from contextlib import ExitStack

import pytest

from agent_calls import caller
from real_site import dead_address, start_agent


@pytest.fixture
def agent():
    """Starts an agent with no controller, and returns it with a function that sends it tasks."""
    with ExitStack() as stack:

        def start(**settings):
            started = start_agent(stack.enter_context(dead_address()), **settings)
            return stack.enter_context(started), stack.enter_context(caller(started.address))

        yield start
