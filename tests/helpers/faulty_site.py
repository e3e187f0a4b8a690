"""A real controller and real backlogs, on a simulated network that does its worst.

It loses, repeats, delays and reorders messages, cuts parties off, and restarts nodes and the
controller. A message dies with the process that it was sent to, as a connection does.

Most tasks are short. A few outlast the run, so that there is something to compare once it is quiet.
"""

import heapq
import itertools
import random

import offramp
from offramp.node.backlog import Attempt, Backlog
from offramp.v1 import node_pb2, terminal_pb2
from offramp.v1.agent_pb2 import RunRequest, RunResponse
from offramp_controller.errors import UnknownNode, WrongState
from offramp_controller.policies import load_policy
from offramp_controller.settings import Settings
from stories import DEFERRED, EDGE, FAILED, MISSED, ON_TIME, REFUSED, Calls, key, request, spec

INTERVAL_S, GRACE_S, LONGEST_DELAY_S = 0.25, 1.5, 0.7
FAULTY_S, QUIET_S = 3.0, 8.0
SHORT_TASKS, LONG_TASKS, LONG_S = 25, 4, 1000.0


class Node:
    """One process of an agent."""

    def __init__(self, site, name):
        self.site, self.name = site, name
        self.spec = spec(name, cores=2, queue_limit_tasks=4)
        settings = {"cores": 2, "queue_limit_tasks": 4, "discipline": "fifo"}
        self.backlog = Backlog(offramp.Node(handlers={"detect": bytes}, **settings))
        self.instance = site.random.getrandbits(63)
        self.incarnation = self.sequence = self.acknowledged = 0
        self.callers = {}
        site.after(site.random.uniform(0, INTERVAL_S), self.beat)

    @property
    def alive(self):
        return self.site.nodes[self.name] is self

    def beat(self):
        if not self.alive:
            return
        site = self.site
        site.after(INTERVAL_S, self.beat)
        if not self.incarnation:
            register = lambda c: c.register(self.spec, site.now, self.instance)  # noqa: E731
            site.call(self.name, register, self.registered)
            return
        self.sequence += 1
        beat = node_pb2.HeartbeatRequest(
            node=self.spec, incarnation=self.incarnation, sequence=self.sequence
        )
        mark = self.backlog.report(beat, self.acknowledged, site.now)
        site.call(
            self.name,
            lambda c: c.heartbeat(beat, site.now),
            lambda reply: self.answered(beat, mark, reply),
        )

    def registered(self, incarnation):
        self.incarnation = self.incarnation or incarnation

    def answered(self, beat, mark, reply):
        if not self.alive or beat.incarnation != self.incarnation:
            return
        if isinstance(reply, UnknownNode):
            self.incarnation = 0
        elif isinstance(reply, WrongState):
            self.site.restart_node(self.name)  # it exits, and its supervisor starts another
        else:
            self.acknowledged = max(self.acknowledged, mark)

    def take(self, task, answer):
        if not self.alive:
            return answer(FAILED)
        run = RunRequest(key=key(task.id), service="detect", work_cycles=task.work)
        attempt = Attempt(run, 0, task.due_s)
        self.backlog.admit(attempt, self.site.now)
        if attempt.ended.is_set():
            return answer(REFUSED)
        self.callers[attempt] = answer
        self.site.after(task.due_s - self.site.now, lambda: self.end(attempt, MISSED))
        self.start_next()

    def start_next(self):
        for attempt in self.backlog.in_order()[: 2 - len(self.backlog.running)]:
            self.backlog.start(attempt, self.site.now)
            self.site.after(attempt.work_cycles, lambda a=attempt: self.end(a, ON_TIME))

    def end(self, attempt, outcome):
        if self.alive and attempt in self.callers:
            self.backlog.end(attempt, RunResponse(outcome=outcome), self.site.now)
            self.callers.pop(attempt)(outcome)
            self.start_next()


class Task:
    """What a terminal does for one task."""

    def __init__(self, site, task_id, long):
        self.site, self.id, self.long = site, str(task_id), long
        self.work = LONG_S if long else site.random.uniform(0.05, 0.5)
        self.due_s = site.now + (10 * LONG_S if long else site.random.uniform(0.3, 1.2))
        self.places, self.trying, self.given_up, self.outcome = None, None, [], None
        site.after(self.due_s - site.now, lambda: self.finish(MISSED))
        self.ask()

    def ask(self):
        site = self.site
        if self.places is None and not self.outcome and site.now < self.due_s - 1e-6:
            fields = {"work_cycles": self.work, "deadline_s": self.due_s - site.now}
            asked = request(self.id, can_run_locally=False, **fields)
            site.call("camera", lambda c: site.decide(c, asked), self.decided)
            site.after(0.15, self.ask)

    def decided(self, reply):
        if self.places is None and not self.outcome and reply.placement != DEFERRED:
            named = [reply, *reply.fallbacks] if reply.placement == EDGE else []
            self.places = [place.node for place in named]
            self.try_next()

    def try_next(self):
        if not self.places:
            self.trying = None
            return self.finish(REFUSED)
        site, name = self.site, self.places.pop(0)
        self.trying, node = name, site.nodes[name]

        def answer(outcome):
            site.after(site.delay_s(), lambda: self.answered(name, outcome))

        if site.loses(name):
            return answer(FAILED)
        site.after(site.delay_s(), lambda: node.take(self, answer))
        if not self.long and site.random.random() < 0.2:
            answer(FAILED)  # the connection breaks, but the node runs the task all the same

    def answered(self, name, outcome):
        if self.outcome or name != self.trying:
            return
        if outcome in (ON_TIME, MISSED):
            return self.finish(outcome)
        self.given_up.append(terminal_pb2.GivenUp(node=name, outcome=outcome))
        self.try_next()

    def finish(self, outcome):
        if not self.outcome:
            self.outcome = outcome
            report = terminal_pb2.Report(
                sequence=next(self.site.sequences),
                key=key(self.id),
                service="detect",
                outcome=outcome,
                node=self.trying,
                given_up=self.given_up,
            )
            self.acknowledged = False
            self.report(terminal_pb2.Reports(sender="camera", reports=[report]))

    def report(self, reports):
        site = self.site
        if not self.acknowledged:
            site.call(
                "camera",
                lambda c: site.report(c, reports),
                lambda _: setattr(self, "acknowledged", True),
            )
            site.after(0.3, lambda: self.report(reports))


class FaultySite:
    def __init__(self, seed):
        self.random = chance = random.Random(seed)
        self.now, self.sequences = 0.0, itertools.count(1)
        self._events, self._order = [], itertools.count()
        self._loss, self._repeats = chance.uniform(0, 0.3), chance.uniform(0, 0.3)
        self._policy = load_policy(chance.choice(["least-loaded", "greedy", "softmax"]))
        self._cut_until_s = {}
        self.restart_controller()
        self.nodes, self.tasks = {}, []
        for name in "abc":
            self.nodes[name] = Node(self, name)
        for index in range(SHORT_TASKS + LONG_TASKS):
            self._some_time(lambda i=index: self.tasks.append(Task(self, i, i < LONG_TASKS)))
        for _ in range(chance.randrange(3)):
            self._some_time(lambda: self.restart_node(chance.choice("abc")))
        for _ in range(chance.randrange(3)):
            self._some_time(self.restart_controller)
        for _ in range(chance.randrange(4)):
            self._some_time(self._partition)

    def after(self, delay_s, action):
        heapq.heappush(self._events, (self.now + max(delay_s, 0.0), next(self._order), action))

    def _some_time(self, action):
        self.after(self.random.uniform(INTERVAL_S, FAULTY_S), action)

    def steps(self):
        """Plays the run, and yields whenever the controller has taken a message."""
        while self._events[0][0] < QUIET_S:
            self.now, _, action = heapq.heappop(self._events)
            self._stepped = False
            action()
            if self._stepped:
                yield

    # Faults

    def _partition(self):
        party = self.random.choice(["a", "b", "c", "camera", "controller"])
        self._cut_until_s[party] = self.now + self.random.uniform(0.2, FAULTY_S)

    def restart_node(self, name):
        old, self.nodes[name] = self.nodes[name], Node(self, name)
        for answer in old.callers.values():
            answer(FAILED)

    def restart_controller(self):
        settings = Settings(heartbeat_interval_s=INTERVAL_S, grace_s=GRACE_S, window_s=0.05)
        self.controller = Calls.new(settings, self._policy, epoch=self.random.getrandbits(32))
        self.heard_of = set()  # the tasks that this controller was asked or told about

    def loses(self, *parties):
        cut = any(self.now < self._cut_until_s.get(party, 0.0) for party in parties)
        return self.now < FAULTY_S and (cut or self.random.random() < self._loss)

    def delay_s(self):
        slow = self.now < FAULTY_S and self.random.random() < 0.2
        return self.random.uniform(0.0, LONGEST_DELAY_S if slow else 0.01)

    def _send(self, party, arrive):
        for _ in range(1 + (self.now < FAULTY_S and self.random.random() < self._repeats)):
            if not self.loses(party, "controller"):
                self.after(self.delay_s(), arrive)

    # Calls to the controller

    def call(self, party, handle, answered):
        controller = self.controller

        def arrive():
            if controller is self.controller:
                self._stepped = True
                try:
                    reply = handle(controller)
                except (UnknownNode, WrongState) as refusal:
                    reply = refusal
                self._send(party, lambda: answered(reply))

        self._send(party, arrive)

    def decide(self, controller, asked):
        self.heard_of.add(asked.task_id)
        return controller.decide(asked, self.now)

    def report(self, controller, reports):
        self.heard_of.add(reports.reports[0].key.task_id)
        return controller.report(reports, self.now)
