"""Runs a long queue in n log n time, by keeping its jobs in heaps.

A job's work is brought up to date only when its rate changes, and at the end of the run.
"""

import math

from mypy_extensions import mypyc_attr

from offramp_controller.core.enums import Discipline
from offramp_controller.core.heap import Heap, Item
from offramp_controller.core.queues.queue import Job, Queue


@mypyc_attr(acyclic=True)
class _Entry:
    """A job's state during one run. The heaps' items hold the entry's index."""

    def __init__(self, job: Job, index: int) -> None:
        self.job = job
        self.event = Item(index)  # by when it is next ready, finished or cancelled
        self.claim = Item(index)  # by its claim to a core
        self.finish = Item(index)  # by when it would finish, in virtual time
        self.ready = False
        self.on_core = False  # it has a whole core
        self.since = 0.0  # when its rate last changed; in virtual time if it shares cores


class EventRun:
    """What both kinds of run do: take the events in order, and keep the jobs with whole cores."""

    def __init__(self, queue: Queue, until_s: float) -> None:
        self.queue = queue
        self.now_s, self.until_s = queue.clock_s, until_s
        self.begun = False
        self.events = Heap()
        self.on_cores = Heap()  # the first to give up its core comes first
        self.others = Heap()  # the ready jobs without one; the next to get it first
        self.entries = [_Entry(job, index) for index, job in enumerate(queue.jobs)]

    def run_to(self, pause_s: float) -> float:
        """Go part of the way, and return the queue's `busy_s`."""
        events = self.events.items
        if not self.begun:
            self.begun = True
            for entry in self.entries:
                if not entry.job.ended:
                    self._handle(entry)
        while True:
            while events and events[0].rank <= self.now_s:
                self._handle(self.entries[events[0].value])
            if self.now_s >= pause_s:
                return self.queue.busy_s
            self.allot()
            self.move_to(min(events[0].rank, pause_s) if events else pause_s)

    def complete(self) -> None:
        self.run_to(self.until_s)
        for entry in self.entries:
            if entry.ready and not entry.job.ended:
                self.leave(entry)

    def _handle(self, entry: _Entry) -> None:
        job = entry.job
        if entry.on_core and job.end_s <= self.now_s:
            self.end(entry, True)
        elif job.cancel_s <= self.now_s:
            self.end(entry, False)
        elif job.ready_s > self.now_s:
            self.events.put(entry.event, min(job.ready_s, job.cancel_s))
        elif self.now_s < self.until_s:
            entry.ready = True
            self.join(entry)
        else:
            self.events.remove(entry.event)

    def end(self, entry: _Entry, finished: bool) -> None:
        if entry.ready:
            self.leave(entry)
        if finished:
            entry.job.serve(math.inf)
        self.events.remove(entry.event)
        entry.job.end(self.now_s, finished)

    def give_core(self, entry: _Entry) -> None:
        """To the first of `others`. The order of `on_cores` is the reverse of theirs."""
        job, claim = entry.job, entry.claim
        self.leave(entry)
        self.queue.start(job)
        entry.on_core, entry.since = True, self.now_s
        job.end_s = self.now_s + job.left_cycles / self.queue.speed_hz
        self.events.put(entry.event, min(job.end_s, job.cancel_s))
        claim.tie, claim.order = -claim.tie, -claim.order
        self.on_cores.put(claim, -claim.rank)

    def leave(self, entry: _Entry) -> None:
        """Take a job off its core or out of `others`, and count the work that it has done."""
        if entry.on_core:
            entry.on_core = False
            self.on_cores.remove(entry.claim)
            entry.job.serve((self.now_s - entry.since) * self.queue.speed_hz)
        else:
            self.others.remove(entry.claim)

    def move_to(self, at_s: float) -> None:
        if self.on_cores.items:
            used = float(len(self.on_cores.items)) / self.queue.cores
            self.queue.busy_s += used * (at_s - self.now_s)
        self.now_s = at_s

    def join(self, entry: _Entry) -> None:
        """Add a ready job to `others`."""
        raise NotImplementedError

    def allot(self) -> None:
        """Give out the cores, and take back those that their jobs may not keep."""
        raise NotImplementedError


class OrderedRun(EventRun):
    """Each core serves one job at a time, by rank."""

    def join(self, entry: _Entry) -> None:
        job, claim = entry.job, entry.claim
        claim.tie, claim.order = job.ready_s, claim.value
        self.others.put(claim, self.queue.claim(job))
        self.events.put(entry.event, job.cancel_s)

    def allot(self) -> None:
        waiting, running = self.others.items, self.on_cores.items
        while waiting:
            first = waiting[0]
            if float(len(running)) >= self.queue.cores:
                # A job that has just become ready loses any tie, so the ranks alone decide.
                last = running[0]
                if self.queue.discipline is not Discipline.PREEMPTIVE or first.rank >= -last.rank:
                    return
                self.leave(self.entries[last.value])
                self.join(self.entries[last.value])
            self.give_core(self.entries[first.value])


class SharedRun(EventRun):
    """The heaviest jobs may each have a core, and `others` share the rest by weight.

    Virtual time counts the cycles that a sharing job of weight 1 would have had, so a job's
    finishing time in it stays the same as others come and go.
    """

    def __init__(self, queue: Queue, until_s: float) -> None:
        super().__init__(queue, until_s)
        self.finishing = Heap()
        self.virtual_time = 0.0
        self.weight = 0.0  # of all the jobs that share

    def _shared_cores(self) -> float:
        return self.queue.cores - float(len(self.on_cores.items))

    def join(self, entry: _Entry) -> None:
        job = entry.job
        self.queue.start(job)
        self.weight += job.share
        entry.since = self.virtual_time
        self.others.put(entry.claim, -job.share)
        self.finishing.put(entry.finish, self.virtual_time + job.left_cycles / job.share)
        self.events.put(entry.event, job.cancel_s)

    def leave(self, entry: _Entry) -> None:
        shared = not entry.on_core
        super().leave(entry)
        if shared:
            self.finishing.remove(entry.finish)
            entry.job.serve((self.virtual_time - entry.since) * entry.job.share)
            if self.others.items:  # rounding must not leave less than the heaviest's weight
                self.weight = max(self.weight - entry.job.share, -self.others.items[0].rank)
            else:
                self.weight = self.virtual_time = 0.0

    def allot(self) -> None:
        sharing, running = self.others.items, self.on_cores.items
        while running and running[0].rank * self._shared_cores() <= self.weight:
            lightest = self.entries[running[0].value]
            self.leave(lightest)
            self.join(lightest)
        while sharing and -sharing[0].rank * self._shared_cores() > self.weight:
            self.give_core(self.entries[sharing[0].value])

    def move_to(self, at_s: float) -> None:
        """Or only as far as the next sharing job's finish."""
        finishing = self.finishing.items
        if not finishing:
            super().move_to(at_s)
            return
        rate = self.queue.speed_hz * self._shared_cores() / self.weight
        finish_s = self.now_s + max(finishing[0].rank - self.virtual_time, 0.0) / rate
        self.queue.busy_s += min(finish_s, at_s) - self.now_s
        if finish_s <= at_s:
            self.now_s, self.virtual_time = finish_s, finishing[0].rank
        else:
            self.now_s, self.virtual_time = at_s, self.virtual_time + (at_s - self.now_s) * rate
        while finishing and finishing[0].rank <= self.virtual_time:
            self.end(self.entries[finishing[0].value], True)
