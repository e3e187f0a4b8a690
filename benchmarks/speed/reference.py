"""The `reference` scenario's nodes and requests, as the replay harness would send them."""

import math

from offramp.v1.terminal_pb2 import DecideRequest
from offramp_sim.engine.reports import Round
from offramp_sim.engine.world import Event
from offramp_sim.replay.site import Site
from offramp_sim.run import Run
from offramp_sim.scenario.model import load_scenario

RUN = Run(load_scenario("reference"))


def traffic(tasks: int, speed: float = 1.0) -> tuple[Round, list[DecideRequest]]:
    """The nodes' first heartbeats and the first requests, in a world `speed` times as fast.

    The requests ask for best effort, as that scenario's do, so no refusal is timed as a decision.
    """
    site, requests = Site(RUN, speed), []
    site.world.next_event(math.inf)
    first = site.world.take_round()
    while len(requests) < tasks:
        if site.world.next_event(math.inf)[0] is Event.REPORTS:
            site.world.take_round()
        else:
            requests.append(site.request())
    return first, requests
