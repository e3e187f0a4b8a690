"""Finds HAProxy's best settings for a case's very requests, on a model of its queue.

There are too many settings to try live, so the model only picks those that are.
"""

import functools
import heapq
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from offramp_sim.run import Run
from versus.plain_server import PlainServer
from versus.workload import Request

STRICT = 60_000  # as a `step_ms`: no request passes one of a lower class
_HOP_S = 0.001  # between a server's answer and its next request
_TIMEOUT_STEPS = 30


class Setting(NamedTuple):
    """A request's class is its service's number, or with one service, its deadline in ms."""

    balance: str  # `first` takes the servers by weight
    weights: tuple[int, ...]  # by server; 0 leaves it out
    maxconn: tuple[int, ...]
    abort: bool  # `option abortonclose`
    queue_ms: int = 0  # without classes, `timeout queue`
    step_ms: int = 0  # with them, how far back in the queue each class is from the one before
    margins_ms: tuple[int, ...] = ()  # with them, by service: the deadline less the queue timeout

    def __str__(self) -> str:
        words = [self.balance, f"weights {_slashed(self.weights)}"]
        words += [f"maxconn {_slashed(self.maxconn)}", *["abortonclose"] * self.abort]
        if not self.margins_ms:
            return ", ".join([*words, f"queue {self.queue_ms} ms"])
        order = "strict classes" if self.step_ms == STRICT else f"offset {self.step_ms} ms a class"
        return ", ".join([*words, order, f"queue to {_slashed(self.margins_ms)} ms before due"])


def _slashed(numbers: Sequence[int]) -> str:
    return "/".join(map(str, numbers))


class _Job(NamedTuple):
    place: float  # in the queue
    arrival_s: float
    start_by_s: float
    due_s: float
    cycles: float


def _jobs(run: Run, requests: Sequence[Request], setting: Setting) -> list[_Job]:
    services, jobs = [service.name for service in run.scenario.services], []
    for request in requests:
        service, wait_s = services.index(request.service), request.deadline_s
        if setting.margins_ms:
            wait_s -= setting.margins_ms[service] / 1e3
        else:
            wait_s = min(setting.queue_ms / 1e3, wait_s if setting.abort else math.inf)
        number = service if len(services) > 1 else 1e3 * request.deadline_s
        at_s, cycles = request.arrival_s, float(request.payload[:20])
        place = at_s + number * setting.step_ms / 1e3
        jobs.append(_Job(place, at_s, at_s + wait_s, at_s + request.deadline_s, cycles))
    return jobs


def modelled_loss(run: Run, requests: Sequence[Request], setting: Setting) -> float:
    servers = [PlainServer(run, node) for node in run.scenario.each_node]
    weights, held, on_time = setting.weights, [0] * len(servers), 0
    # The order in which servers win ties: by weight for `first`, else the longest unchanged.
    order = sorted((i for i, weight in enumerate(weights) if weight), key=lambda i: -weights[i])
    queue: list[_Job] = []
    ends: list[tuple[float, int]] = []

    def count(server: int, change: int) -> None:
        held[server] += change
        if setting.balance == "leastconn":
            order.append(order.pop(order.index(server)))

    def send(job: _Job, server: int, now_s: float) -> None:
        nonlocal on_time
        end_s = servers[server].answer(now_s + _HOP_S, job.cycles)[1]
        on_time += end_s + _HOP_S <= job.due_s
        count(server, 1)
        heapq.heappush(ends, (min(end_s, job.due_s) if setting.abort else end_s, server))

    def advance(until_s: float) -> None:
        while ends and ends[0][0] <= until_s:
            now_s, server = heapq.heappop(ends)
            count(server, -1)
            while queue and held[server] < setting.maxconn[server]:
                if (job := heapq.heappop(queue)).start_by_s >= now_s:
                    send(job, server, now_s)

    for job in _jobs(run, requests, setting):
        advance(job.arrival_s)
        if not (free := [i for i in order if held[i] < setting.maxconn[i]]):
            heapq.heappush(queue, job)
        elif job.start_by_s >= job.arrival_s:
            if setting.balance == "leastconn":
                free.sort(key=lambda i: held[i] and (held[i] + 1) / weights[i])
            send(job, free[0], job.arrival_s)
    advance(math.inf)
    return 1.0 - on_time / len(requests)


def _weightings(run: Run) -> list[tuple[int, ...]]:
    """By the servers' true speeds, before and after any slows; and without the slowest."""
    nodes = run.scenario.each_node
    factors = {event.node: event.factor for event in run.scenario.events}
    weightings = []
    for speeds_hz in (
        [node.speed_hz for node in nodes],
        [node.speed_hz * factors.get(str(node.name), 1.0) for node in nodes],
    ):
        weights = [round(100 * speed_hz / max(speeds_hz)) for speed_hz in speeds_hz]
        last = weights.index(min(weights))
        weightings += [tuple(weights), (*weights[:last], 0, *weights[last + 1 :])]
    return list(dict.fromkeys(weightings))


def _descend(
    setting: Setting, choices: dict[str, list[Any]], loss: Callable[[Setting], float]
) -> Setting:
    """Change one field at a time, or one service's margin, for as long as that helps."""
    while True:
        before = setting
        for field, values in choices.items():
            for index in range(len(setting.margins_ms) if field == "margins_ms" else 1):
                old = setting.margins_ms
                news = [(*old[:index], v, *old[index + 1 :]) for v in values]
                news = news if field == "margins_ms" else values
                setting = min([setting, *(setting._replace(**{field: v}) for v in news)], key=loss)
        if setting == before:
            return setting


def best_settings(
    run: Run, requests: Sequence[Request], classes: bool, count: int
) -> dict[Setting, float]:
    """The `count` best that are found, each with its modelled loss."""
    losses: dict[Setting, float] = {}

    @functools.cache
    def loss(setting: Setting) -> float:
        return losses.setdefault(setting, modelled_loss(run, requests, setting))

    services, longest_ms = run.scenario.services, max(1e3 * r.deadline_s for r in requests)
    times_ms = [round(longest_ms * (i + 1) / _TIMEOUT_STEPS) for i in range(_TIMEOUT_STEPS)]
    weightings, servers = _weightings(run), len(run.scenario.each_node)
    choices: dict[str, list[Any]] = {"margins_ms" if classes else "queue_ms": times_ms}
    if classes:
        choices["step_ms"] = [0, *((100, 200, 400) if len(services) > 1 else (1, 2)), STRICT]
    choices["maxconn"] = list(itertools.product((1, 2), repeat=servers))
    choices |= {"weights": weightings, "balance": ["first", "leastconn"], "abort": [False, True]}
    for weights, varied in itertools.product(weightings, (False, True)):
        start = Setting("first", weights, (1,) * servers, abort=varied and not classes)
        if classes:
            margins_ms = (times_ms[_TIMEOUT_STEPS // 4],) * len(services)
            start = start._replace(step_ms=STRICT if varied else 0, margins_ms=margins_ms)
        _descend(start if classes else start._replace(queue_ms=times_ms[0]), choices, loss)
    by_loss = {loss: setting for setting, loss in reversed(losses.items())}  # equals act alike
    return {by_loss[loss]: loss for loss in sorted(by_loss)[:count]}
