"""The tasks of a run, in chunks. They depend on the scenario and the seed alone."""

from collections.abc import Callable, Iterator, Mapping

import numpy as np

from offramp_controller.arrays import Array, record
from offramp_controller.core.decision.priority import PriorityScorer
from offramp_sim.scenario.distributions import unit_lognormal
from offramp_sim.scenario.model import Scenario
from offramp_sim.scenario.site import generator, priority_score
from offramp_sim.scenario.tables import Service, Tasks
from offramp_sim.traces.trace import Trace

CHUNK_TASKS = 8192
_PIPELINES_AT_ONCE = 256
WORKLOAD = record(
    "arrival_s size_bytes work_cycles real_cycles deadline_s priority uplink_bits_per_s"
    " output_bytes",
    "handle terminal service",
)


def _bursty_times(scenario: Scenario, random: np.random.Generator) -> Iterator[Array]:
    """Poisson arrivals whose rate switches between two levels, after exponential times."""
    arrivals = scenario.arrivals
    share = arrivals.burst_share
    burst_s = arrivals.burst_s or 2 * scenario.tasks.deadline_s.expected
    calm_rate = arrivals.rate_per_s / (1 - share + share * arrivals.burst_factor)
    start_s = 0.0
    while True:
        parts: list[Array] = []
        count = 0
        while count < CHUNK_TASKS and (start_s < scenario.duration_s or not parts):
            for mean_s, factor in (
                (burst_s * (1 - share) / share, 1),
                (burst_s, arrivals.burst_factor),
            ):
                span_s = random.exponential(mean_s)
                span_s = min(span_s, max(scenario.duration_s - start_s, 0.0))
                offsets = random.random(random.poisson(calm_rate * factor * span_s))
                parts.append(start_s + span_s * np.sort(offsets))
                start_s, count = start_s + span_s, count + len(offsets)
        if start_s >= scenario.duration_s:
            parts.append(np.array([np.inf]))
        yield np.concatenate(parts)


def _arrivals(scenario: Scenario, seed: int) -> Iterator[dict[str, Array]]:
    """Chunks of arrival times without end; for periodic ones, with their terminals."""
    random, rate = generator(seed, "time"), scenario.arrivals.rate_per_s
    if scenario.arrivals.pattern == "bursty":
        yield from ({"time": times} for times in _bursty_times(scenario, random))
    count = scenario.terminal_count
    phases = random.random(count)
    order, start_s, sent = np.argsort(phases), 0.0, 0
    while True:
        if scenario.arrivals.pattern == "periodic":
            period, place = np.divmod(np.arange(sent, sent + CHUNK_TASKS), count)
            yield {"time": (period + phases[order[place]]) * count / rate, "terminal": order[place]}
            sent += CHUNK_TASKS
        else:
            times = start_s + np.cumsum(random.standard_exponential(CHUNK_TASKS)) / rate
            start_s = times[-1]
            yield {"time": times}


def _synthetic(scenario: Scenario, seed: int) -> Iterator[dict[str, Array]]:
    for given in _arrivals(scenario, seed):
        count = np.searchsorted(given["time"], scenario.duration_s)
        yield {field: values[:count] for field, values in given.items()}
        if count < len(given["time"]):
            return


def _work_error(spec: Tasks, random: Callable[[str], np.random.Generator], count: int) -> Array:
    """Real work over declared work."""
    error = unit_lognormal(random("error"), spec.work_error, count)
    if spec.slow_share:
        error = error * np.where(
            random("slow").random(count) < spec.slow_share, spec.slow_factor, 1
        )
    return error


def step_draws(spec: Tasks, service: Service, seed: int) -> Iterator[list[list[float]]]:
    """For each of a service's pipelines in turn: each step's work, real work and output."""
    random = generator(seed, "steps", service.name)
    while True:
        columns = []
        for step in service.steps:
            work = step.work_cycles.draw(random, _PIPELINES_AT_ONCE)
            real = work * _work_error(spec, lambda _: random, _PIPELINES_AT_ONCE)
            columns.append([work, real, step.output_bytes.draw(random, _PIPELINES_AT_ONCE)])
        yield from np.transpose(columns, (2, 0, 1)).tolist()


def _complete(scenario: Scenario, given: Mapping[str, Array], seed: int, chunk: int) -> Array:
    """Tasks with the given fields, and the rest drawn from the scenario."""
    spec, count = scenario.tasks, len(given["time"])

    def random(field: str) -> np.random.Generator:
        return generator(seed, field, str(chunk))

    def by_service(key: str, field: str, usual: Array) -> Array:
        """`usual`, but for the tasks of the services that have a distribution of their own."""
        for index, service in enumerate(scenario.services):
            if own := getattr(service, key):
                drawn = own.draw(random(f"{field} of {service.name}"), count)
                usual = np.where(tasks["service"] == index, drawn, usual)
        return usual

    tasks = np.zeros(count, WORKLOAD)
    tasks["arrival_s"] = given["time"]
    terminals = random("terminal").integers(scenario.terminal_count, size=count)
    tasks["terminal"] = given.get("terminal", terminals)
    popularity = np.array([service.popularity for service in scenario.services])
    services = random("service").choice(len(popularity), count, p=popularity / popularity.sum())
    tasks["service"] = given.get("service", services)
    if "size" in given:
        tasks["size_bytes"] = given["size"]
    else:
        sizes = spec.size_bytes.draw(random("size"), count)
        tasks["size_bytes"] = by_service("size_bytes", "size", sizes)
    tasks["uplink_bits_per_s"] = given.get("uplink", 0.0)
    if "work" in given:
        tasks["work_cycles"] = given["work"]
    elif spec.cycles_per_byte:
        per_byte = spec.cycles_per_byte.draw(random("work"), count)
        work = np.maximum(tasks["size_bytes"], 1.0) * per_byte
        tasks["work_cycles"] = by_service("work_cycles", "work", work)
    elif spec.work_cycles:
        work = spec.work_cycles.draw(random("work"), count)
        tasks["work_cycles"] = by_service("work_cycles", "work", work)
    tasks["real_cycles"] = tasks["work_cycles"] * _work_error(spec, random, count)
    outputs = (
        spec.output_bytes.draw(random("output"), count) if spec.output_bytes else np.zeros(count)
    )
    tasks["output_bytes"] = by_service("output_bytes", "output", outputs)

    deadlines = spec.deadline_s.draw(random("deadline"), count)
    tasks["deadline_s"] = given.get("deadline", by_service("deadline_s", "deadline", deadlines))
    if "priority" in given:
        tasks["priority"] = given["priority"]
    elif spec.priority:
        tasks["priority"] = spec.priority.draw(random("priority"), count)
    else:
        names = np.array([service.name for service in scenario.services], object)
        columns = names[tasks["service"]], tasks["size_bytes"], tasks["deadline_s"]
        score = PriorityScorer(priority_score(scenario)).score  # which has both ranges
        tasks["priority"] = list(map(score, *(column.tolist() for column in columns)))
    return tasks


def chunks(scenario: Scenario, seed: int, trace: Trace | None = None) -> Iterator[Array]:
    """Arrays of WORKLOAD in time order, with handles that count from 0."""
    source = trace.chunks(CHUNK_TASKS) if trace else _synthetic(scenario, seed)
    first = 0
    for number, given in enumerate(source):
        tasks = _complete(scenario, given, seed, number)
        tasks["handle"] = np.arange(first, first + len(tasks))
        first += len(tasks)
        yield tasks
