"""Plays a case's requests through each of its arms, side by side, and sums up what was lost."""

import asyncio
import functools
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, AsyncExitStack
from typing import Any, NamedTuple

import numpy as np

from offramp_controller.core.enums import Outcome
from offramp_controller.policies import load_policy
from offramp_controller.service.config import Config
from offramp_sim.engine.simulation import simulate
from offramp_sim.run import Run
from versus.gateway import proxies
from versus.gateway.cases import CLASSES, NGINX, OFFRAMP, PLAIN, Case
from versus.gateway.haproxy_model import best_settings
from versus.plain_server import PlainServer
from versus.workload import Arm, Request, play, post, requests_of, summary

_SETTLE_S = 1.0
_FINALISTS = 2  # of HAProxy's settings, with classes and without


class Plan(NamedTuple):
    kind: str
    name: str
    proxy: Callable[[Run, Sequence[PlainServer]], AbstractContextManager[proxies.Address]]
    predicted: dict[str, Any]  # added to the arm's figures


def _by_service(requests: Sequence[Request], on_time: Counter[str]) -> dict[str, float]:
    sent = Counter(request.service for request in requests)
    return {service: 1.0 - on_time[service] / sent[service] for service in sorted(sent)[::-1]}


def offramp_plans(case: Case, run: Run, requests: Sequence[Request]) -> list[Plan]:
    policy, on_time = Config().policy, Counter[str]()
    names = np.array([service.name for service in run.scenario.services], object)

    def count(tasks: Any) -> None:
        on_time.update(names[tasks["service"][tasks["outcome"] == Outcome.ON_TIME]])

    loss = simulate(run, load_policy(policy).policy, count).drop_rate
    predicted = {"simulated_loss": loss, "simulated_by_service": _by_service(requests, on_time)}
    return [Plan(OFFRAMP, policy, proxies.gateway, predicted)]


def baseline_plans(case: Case, run: Run, requests: Sequence[Request]) -> list[Plan]:
    plans = [
        Plan(kind, str(s), functools.partial(proxies.haproxy, setting=s), {"modelled_loss": loss})
        for kind in ([PLAIN, CLASSES] if case.has_classes else [PLAIN])
        for s, loss in best_settings(run, requests, kind == CLASSES, _FINALISTS).items()
    ]
    for name, limited in (("least_conn", False), ("least_conn, max_conns", True)):
        plans.append(Plan(NGINX, name, functools.partial(proxies.nginx, limited=limited), {}))
    return plans


async def _play(run: Run, requests: Sequence[Request], plans: Sequence[Plan]) -> list[Arm]:
    async def arm(index: int, began_s: float) -> Arm:
        address, servers = sites[index]
        for server in servers:
            server.began_s = began_s
        replies = await play(requests, functools.partial(post, address), began_s)
        return Arm(plans[index].name, replies, {str(s.node.name): s.received for s in servers})

    async with AsyncExitStack() as stack:
        sites = []
        for plan in plans:
            servers = [PlainServer(run, node) for node in run.scenario.each_node]
            for server in servers:
                await stack.enter_async_context(server.listening())
            # On a thread, so that the servers answer whatever a proxy asks as it starts.
            address = await asyncio.to_thread(stack.enter_context, plan.proxy(run, servers))
            sites.append((address, servers))
        # Staggered, so that a request's copies do not wait for each other on this host.
        began_s, count = time.monotonic() + _SETTLE_S, len(plans)
        return await asyncio.gather(*(arm(i, began_s + i / count) for i in range(count)))


def measure(run: Run, plans: Sequence[Plan]) -> dict[str, list[dict[str, Any]]]:
    """Each kind of arm's figures, the best first."""
    requests = requests_of(run)
    arms = asyncio.run(_play(run, requests, plans))
    figures: dict[str, list[dict[str, Any]]] = {plan.kind: [] for plan in plans}
    for plan, arm in sorted(zip(plans, arms, strict=True), key=lambda pair: pair[1].loss):
        pairs = zip(requests, arm.replies, strict=True)
        on_time = Counter(request.service for request, r in pairs if r.outcome == "on_time")
        by_service = {"by_service": _by_service(requests, on_time)}
        figures[plan.kind].append(summary(arm) | by_service | plan.predicted)
    return figures
