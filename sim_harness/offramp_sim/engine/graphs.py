"""A pipeline's steps as numbers, with what follows from their order."""

from offramp.step_order import PAYLOAD
from offramp_sim.scenario.model import Scenario
from offramp_sim.scenario.tables import Service
from offramp_sim.workload.tasks import step_draws


class Graph:
    """Each list is by step, and a step comes after those that it needs."""

    def __init__(self, scenario: Scenario, service: Service, seed: int) -> None:
        steps, services = service.steps, scenario.all_services
        names = [step.name for step in steps]
        self.services = [services.index(step.runs) for step in steps]
        self.pinned = [step.pinned for step in steps]
        self.mean_cycles = [step.work_cycles.expected for step in steps]
        self.takes_payload = [PAYLOAD in step.after or not step.after for step in steps]
        self.after = [[names.index(n) for n in step.after if n != PAYLOAD] for step in steps]
        self.next: list[list[int]] = [[] for _ in steps]
        self.later: list[list[int]] = [[] for _ in steps]  # all that depend on it
        self.draws = step_draws(scenario.tasks, service, seed)
        until, beyond = list(self.mean_cycles), [0.0] * len(steps)  # along the longest paths
        for index, after in enumerate(self.after):
            until[index] += max([0.0, *[until[each] for each in after]])
        for index in reversed(range(len(steps))):
            for each in self.after[index]:
                self.next[each].insert(0, index)
                self.later[each] = sorted({*self.later[each], index, *self.later[index]})
                beyond[each] = max(beyond[each], self.mean_cycles[index] + beyond[index])
        # Of its output:
        pinned, splits = (
            [[self.pinned[i] for i in each] for each in self.next],
            scenario.control.split_deadlines,
        )
        self.is_kept = [False in each and not splits for each in pinned]
        self.is_needed_locally = [True in each for each in pinned]
        # With the deadline split by mean work, the part of it by which each step is due.
        self.due_parts = [until[i] / (until[i] + beyond[i]) for i in range(len(steps))]
