"""Runs jobs on all cores or on a cluster, and keeps each result so that a stopped run resumes.

Only the calling process touches the cache. A worker is sent all that its job reads.
"""

import hashlib
import heapq
import json
import pickle
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from graphlib import TopologicalSorter
from pathlib import Path

from offramp.errors import OfframpError
from offramp.output import note
from offramp_trainer.jobs.cluster import ClusterPool
from offramp_trainer.jobs.local_pool import LocalPool
from offramp_trainer.jobs.store import Store


@dataclass(frozen=True, eq=False)
class Job:
    title: str  # for progress lines and errors
    key: str  # everything that determines the result, apart from `needs`
    function: Callable[..., bytes] = field(repr=False)  # picklable; takes the results of `needs`
    needs: tuple["Job", ...] = field(default=(), repr=False)
    cached: bool = True  # False if the key does not determine the result; inherited from `needs`
    keep: bool = True  # False: its file is deleted once the jobs that need it are stored
    digest: str = field(init=False)  # jobs with equal digests are one job

    def __post_init__(self) -> None:
        keys = json.dumps([self.key, *(need.digest for need in self.needs)])
        object.__setattr__(self, "digest", hashlib.sha256(keys.encode()).hexdigest()[:32])
        object.__setattr__(self, "cached", self.cached and all(n.cached for n in self.needs))


def _run_order(jobs: Sequence[Job], is_done: Callable[[Job], bool]) -> list[Job]:
    """The jobs that are not done, each once and after the jobs that it needs."""
    seen: set[str] = set()
    order: list[Job] = []
    stack = [(job, False) for job in reversed(jobs)]
    while stack:
        job, needs_listed = stack.pop()
        if needs_listed:
            order.append(job)
        elif job.digest not in seen:
            seen.add(job.digest)
            if not is_done(job):
                stack += [(job, True), *((need, False) for need in reversed(job.needs))]
    return order


class _JobQueue:
    """Which of `jobs` may start, earliest first, and which results are still to be read."""

    def __init__(self, jobs: list[Job]) -> None:
        self._jobs = jobs
        self._readers = Counter(need.digest for job in jobs for need in job.needs)
        indices = {job.digest: index for index, job in enumerate(jobs)}
        self._graph = TopologicalSorter[int]()
        for index, job in enumerate(jobs):
            self._graph.add(index, *(indices[n.digest] for n in job.needs if n.digest in indices))
        self._graph.prepare()
        self._ready: list[int] = []

    def take(self) -> int | None:
        for index in self._graph.get_ready():
            heapq.heappush(self._ready, index)
        return heapq.heappop(self._ready) if self._ready else None

    def finish(self, index: int) -> set[str]:
        """The digests of the results that this job was the last to need."""
        self._graph.done(index)
        needs = [need.digest for need in self._jobs[index].needs]
        self._readers.subtract(needs)
        return {digest for digest in needs if not self._readers[digest]}


def _disposable(jobs: Sequence[Job]) -> set[str]:
    """The digests of the intermediate results that can be deleted once they have been used."""
    everything = _run_order(jobs, lambda _: False)
    kept = [*jobs, *(need for job in everything if not job.cached for need in job.needs)]
    kept += [need for job in everything for need in job.needs if need.keep]
    return {job.digest for job in everything} - {job.digest for job in kept}


class Workers:
    """All local cores, or the Dask cluster at the address `scheduler`. `cache` keeps results."""

    def __init__(self, cache: Path, scheduler: str | None = None) -> None:
        self._store = Store(cache)
        self._scheduler = scheduler

    def missing(self, jobs: Sequence[Job]) -> list[Job]:
        """What `run` would compute, dependencies included, in its preferred order."""
        return _run_order(jobs, lambda job: job.cached and self._store.read(job.digest) is not None)

    def run(self, jobs: Sequence[Job]) -> list[bytes]:
        """The result of each job. The first failure stops the others."""
        disposable = _disposable(jobs)
        uncached: dict[str, bytes] = {}
        try:
            if todo := self.missing(jobs):
                self._compute(todo, {job.digest for job in jobs}, disposable, uncached)
        except KeyboardInterrupt:
            note(f"Stopped. The same command resumes from the results in {self._store.folder}")
            raise
        self._store.clean_up(disposable)  # what a killed run left behind
        return [self._result(job, uncached) for job in jobs]

    def _compute(
        self, todo: list[Job], wanted: set[str], disposable: set[str], uncached: dict[str, bytes]
    ) -> None:
        self._store.prepare()
        pool = LocalPool() if self._scheduler is None else ClusterPool(self._scheduler)
        queue, finished = _JobQueue(todo), 0
        with closing(pool):
            while finished < len(todo):
                while pool.has_room() and (index := queue.take()) is not None:
                    job = todo[index]
                    arguments = [self._result(need, uncached) for need in job.needs]
                    pool.start(index, pickle.dumps((job.function, arguments)))
                if (ended := pool.next_ended()) is None:
                    continue
                index, result = ended
                job = todo[index]
                if isinstance(result, Exception):
                    raise type(result)(f"{job.title}: {result}")
                if job.cached:
                    self._store.write(job.digest, result)
                else:
                    uncached[job.digest] = result
                for digest in queue.finish(index) - wanted:
                    uncached.pop(digest, None)
                    if digest in disposable:
                        self._store.delete(digest)
                finished += 1
                note(f"{finished} of {len(todo)}: {job.title}")

    def _result(self, job: Job, uncached: dict[str, bytes]) -> bytes:
        result = uncached[job.digest] if job.digest in uncached else self._store.read(job.digest)
        if result is None:
            raise OfframpError(
                f"the result of {job.title} has gone from {self._store.folder}; "
                "the same command computes it again"
            )
        return result
