"""A queue and its jobs. A job is one task's entry in one queue.

Every way of running a queue keeps these rules:

- A job counts towards the backlog from its booking, and runs only once it is ready.
- A job that has not ended at `cancel_s` is cancelled. Finishing exactly then is on time.
- On a node that cannot cancel, a job that has started runs to its end.
- A plain server that cannot cancel also runs the jobs that are late before they start.
- A held job goes after the others, by its `held_rank`. Until it starts, it can be cancelled.
- Ties go to the job that was ready first, then to the one booked first.
"""

import math

from librt.vecs import append, pop, vec
from mypy_extensions import i64, mypyc_attr

from offramp_controller.core import limits
from offramp_controller.core.enums import Discipline
from offramp_controller.core.events import NodeSpec


@mypyc_attr(acyclic=True)
class Job:
    def __init__(
        self,
        work_cycles: float,
        ready_s: float,
        due_s: float,
        deadline_s: float,
        priority: float,
        share: float,
    ) -> None:
        self.work_cycles = work_cycles
        self.left_cycles = work_cycles
        self.done_cycles = 0.0
        self.ready_s = ready_s  # the end of its upload
        self.due_s = due_s
        self.cancel_s = due_s  # infinite once nothing can stop it
        self.deadline_s = deadline_s  # the whole time that it was given
        self.priority = priority
        self.share = share
        self.held_rank = 0.0  # above 0 while its task waits in the controller
        self.rate_hz = 0.0
        self.end_s = 0.0
        self.started = False
        self.ended = False
        self.finished = False  # it ended by running to its end
        self.tag: i64 = 0  # for the queue's owner to use

    def copy(self) -> "Job":
        job = Job(
            self.work_cycles, self.ready_s, self.due_s, self.deadline_s, self.priority, self.share
        )
        job.left_cycles, job.cancel_s, job.started = self.left_cycles, self.cancel_s, self.started
        job.held_rank = self.held_rank
        return job

    def serve(self, cycles: float) -> float:
        """Returns how many of the cycles it needed."""
        cycles = min(cycles, self.left_cycles)
        self.left_cycles -= cycles
        self.done_cycles += cycles
        return cycles

    def end(self, at_s: float, finished: bool) -> None:
        self.ended, self.finished, self.end_s = True, finished, at_s


@mypyc_attr(acyclic=True)
class Queue:
    def __init__(self, speed_hz: float, discipline: Discipline, clock_s: float) -> None:
        self.speed_hz = speed_hz  # of one core
        self.cores = 1.0
        self.discipline = discipline
        self.cancels = True  # whether a running job is stopped at its deadline
        self.keeps_late = False  # whether a waiting job outlasts its deadline
        self.limit_cycles = math.inf
        self.limit_jobs = 0
        self.full_cycles = speed_hz  # the backlog at which the load ratio is 1
        self.clock_s = clock_s  # how far it has been run
        self.backlog_cycles = 0.0  # the work left of all its jobs
        self.busy_s = 0.0  # time served so far, per core
        self.jobs = vec[Job]()  # in the order of booking
        # Before this time nothing starts or ends, and `serving` has the only core, if any job does.
        self.steady_until_s = -math.inf
        self.serving: Job | None = None
        self.by_priority = self.by_deadline = 0.0  # the weights of a job's rank: 0 or 1

    def configure(self, spec: NodeSpec, speed_hz: float, has_agent: bool) -> None:
        by_priority = spec.discipline in (Discipline.PREEMPTIVE, Discipline.PRIORITY)
        self.by_priority = float(by_priority)
        self.by_deadline = float(spec.discipline is Discipline.DEADLINE)
        self.steady_until_s = -math.inf
        self.speed_hz, self.cores = speed_hz, float(spec.cores)
        self.discipline, self.cancels = spec.discipline, spec.cancels_running
        self.keeps_late = not (has_agent or spec.cancels_running)
        self.limit_cycles = spec.queue_limit_cycles
        self.limit_jobs = min(spec.queue_limit_tasks, limits.TASKS_PER_NODE)
        self.full_cycles = spec.full_load_cycles or self.capacity_hz

    def copy(self) -> "Queue":
        """One that can be run forward freely. Its work done and time served start from 0."""
        queue = Queue(self.speed_hz, self.discipline, self.clock_s)
        queue.cores, queue.cancels, queue.full_cycles = self.cores, self.cancels, self.full_cycles
        queue.limit_cycles, queue.limit_jobs = self.limit_cycles, self.limit_jobs
        queue.by_priority, queue.by_deadline = self.by_priority, self.by_deadline
        queue.backlog_cycles, queue.keeps_late = self.backlog_cycles, self.keeps_late
        jobs = vec[Job](capacity=len(self.jobs) + 1)  # with room for one more
        for job in self.jobs:
            jobs = append(jobs, job.copy())
        queue.jobs = jobs
        return queue

    @property
    def capacity_hz(self) -> float:
        return self.speed_hz * self.cores

    @property
    def backlog_s(self) -> float:
        return self.backlog_cycles / self.capacity_hz

    @property
    def load_ratio(self) -> float:
        """The backlog over the full load (R19)."""
        return self.backlog_cycles / self.full_cycles

    def has_room(self, work_cycles: float) -> bool:
        within_work = self.backlog_cycles + work_cycles <= self.limit_cycles
        return within_work and len(self.jobs) < self.limit_jobs

    def add(self, job: Job) -> None:
        if self.keeps_late and not job.held_rank:
            job.cancel_s = math.inf
        self.jobs = append(self.jobs, job)
        self.backlog_cycles += job.left_cycles
        self.steady_until_s = min(self.steady_until_s, min(job.ready_s, job.cancel_s))

    def start(self, job: Job) -> None:
        job.started = True
        job.cancel_s = max(job.cancel_s, job.due_s) if self.cancels else math.inf

    def after_edit(self) -> None:
        """Call it after changing its speed, or changing or ending a job other than by a run."""
        self.steady_until_s = -math.inf
        self.remove_ended()

    def remove_ended(self) -> None:
        jobs, backlog_cycles = self.jobs, 0.0
        kept: i64 = 0
        for index, job in enumerate(jobs):
            if not job.ended:
                backlog_cycles += job.left_cycles
                if kept < index:
                    jobs[kept] = job
                kept += 1
        while len(jobs) > kept:
            jobs, _ = pop(jobs)
        self.jobs, self.backlog_cycles = jobs, backlog_cycles

    def rank(self, priority: float, due_s: float) -> float:
        """A job's place in the order of service: the lowest goes first."""
        return self.by_deadline * due_s - self.by_priority * priority

    def claim(self, job: Job) -> float:
        """Its rank, unless it has started and cannot be interrupted."""
        keeps_core = job.started and self.discipline is not Discipline.PREEMPTIVE
        return -math.inf if keeps_core else self.rank(job.priority, job.due_s) + job.held_rank

    def wait_s(self, priority: float, due_s: float) -> float:
        """The paper's wait: the work that would be served first, over the capacity (R8, R11)."""
        rank, ahead_cycles = self.rank(priority, due_s), 0.0
        for job in self.jobs:
            if self.rank(job.priority, job.due_s) <= rank:
                ahead_cycles += job.left_cycles
        return ahead_cycles / self.capacity_hz
