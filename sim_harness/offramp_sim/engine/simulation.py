"""Drives the controller through a simulated world, in process.

A lockstep replay sends a daemon the same events over the wire, and gets the same decisions.
"""

import gc
import math
from collections.abc import Callable
from typing import Final

from librt.vecs import append

from offramp.errors import described
from offramp.output import note
from offramp_controller.arrays import Array
from offramp_controller.core.controller import Controller, Listener
from offramp_controller.core.decision.context import LOCAL, REJECT, Chooser, Context
from offramp_controller.core.decision.result import Assignment
from offramp_controller.core.enums import Placement
from offramp_controller.policies.view import Policy, UserPolicy
from offramp_sim.engine.attempts import Attempts
from offramp_sim.engine.figures import Figures
from offramp_sim.engine.reports import Round
from offramp_sim.engine.task import SimTask
from offramp_sim.engine.world import Event, World
from offramp_sim.run import Run
from offramp_sim.scenario.site import site_settings

# A run makes next to no cycles, and a large site's objects are slow for the collector to walk.
_GC_THRESHOLD: Final = 200_000


class _Terminals(Listener):
    """Acts on the controller's assignments. A node's handle is its index in the scenario."""

    def __init__(self, attempts: Attempts) -> None:
        self._attempts = attempts
        self._warned = False

    def act(self, task: SimTask, assignment: Assignment, now_s: float) -> None:
        if assignment.placement is Placement.DEFERRED:
            return
        for node in assignment.fallbacks:
            task.fallbacks = append(task.fallbacks, LOCAL if node is None else node.handle)
        task.window, task.overruled = assignment.window, assignment.overruled
        task.node_priority = assignment.priority
        task.due_s -= assignment.reserved_s
        place = LOCAL if assignment.placement is Placement.LOCAL else REJECT
        if assignment.node is not None:
            place = assignment.node.handle
        self._attempts.dispatch(task, place, assignment.cpu_share or 1.0, now_s)

    def released(self, assignment: Assignment, now_s: float) -> None:
        self.act(self._attempts.task(int(assignment.key.task_id)), assignment, now_s)

    def policy_failed(self, error: Exception) -> None:
        if not self._warned:
            note(f"The policy failed, so a rule answers each time that it does: {described(error)}")
        self._warned = True


class Simulation:
    """Either `play` a policy, or `step` from one decision to the next."""

    def __init__(self, run: Run, on_retire: Callable[[Array], None] | None = None) -> None:
        self.run = run
        self.world = World(run, on_retire)
        self._terminals = _Terminals(self.world.attempts)
        settings = site_settings(run.scenario, run.seed, run.placement)
        self.controller = Controller(settings, self._terminals, 0, self.world.names)
        self.controller.heartbeats_per_s = math.inf
        for server in self.world.plain_servers:
            self.controller.configured.add(server.spec, 0.0)
        self._context: Context | None = None
        self._task: SimTask | None = None

    def _deliver(self, reports: Round, now_s: float) -> None:
        for starts, beat in reports.heartbeats:
            beat.incarnation = self.controller.register(beat.spec, now_s, starts, 0.0).incarnation
            self.controller.heartbeat(beat, now_s)
        self.controller.report(reports.reports, now_s)

    def _run_to_arrival(self) -> bool:
        """False: there are no more tasks."""
        while True:
            event, now_s = self.world.next_event(self.controller.next_release_s)
            if event is Event.NO_MORE_TASKS:
                return False
            self.controller.advance(now_s)
            if event is Event.ARRIVAL:
                return True
            if event is Event.REPORTS:
                self._deliver(self.world.take_round(), now_s)

    def play(self, policy: Chooser) -> Figures:
        self.controller.use_policy(policy, "", None)
        while self._run_to_arrival():
            task, request = self.world.arrive()
            now_s = task.arrival_s
            self._terminals.act(task, self.controller.decide(request, now_s), now_s)
        return self.world.finish()

    def step(self, place: int = LOCAL, share: float = 1.0) -> bool:
        """Carry out the choice for `context`, if any, and mask the next task. False: none came."""
        if (context := self._context) is not None:
            assignment = self.controller.commit(context, place, share)
            self._terminals.act(self.task, assignment, context.arrival_s)
        self._context = None
        if self._run_to_arrival():
            task, request = self.world.arrive()
            self._task, self._context = task, self.controller.mask(request, task.arrival_s)
        return self._context is not None

    @property
    def context(self) -> Context:
        """Of the task that waits for a choice."""
        assert self._context is not None
        return self._context

    @property
    def task(self) -> SimTask:
        """The task or step that waits for a choice, or else the last that did."""
        assert self._task is not None
        return self._task


def simulate(
    run: Run, policy: Chooser | Policy, on_retire: Callable[[Array], None] | None = None
) -> Figures:
    chooser = policy if isinstance(policy, Chooser) else UserPolicy(policy)
    usual = gc.get_threshold()
    gc.set_threshold(_GC_THRESHOLD)
    try:
        return Simulation(run, on_retire).play(chooser)
    finally:
        gc.set_threshold(*usual)
