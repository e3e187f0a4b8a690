"""Runs a queue forward, by whichever method is quickest for it.

They agree but for rounding, unless more jobs are said to have started than there are cores.
"""

import math
from typing import Final

from offramp_controller.core.enums import Discipline
from offramp_controller.core.queues import scan
from offramp_controller.core.queues.event_driven import EventRun, OrderedRun, SharedRun
from offramp_controller.core.queues.queue import Queue

_SHORT_QUEUE: Final = 24  # jobs
_FEW_CORES: Final = 8.0
_FEW_EVENTS: Final = 4
_ALL_EVENTS: Final = 1 << 60


def _scanned(queue: Queue, until_s: float) -> bool:
    """Scan a short queue. A long one may have few events, so it gets a try. False: unfinished."""
    sliced, most_events = queue.discipline is Discipline.SLICES, _ALL_EVENTS
    if len(queue.jobs) > _SHORT_QUEUE and not sliced:
        most_events = _FEW_EVENTS if queue.cores <= _FEW_CORES and until_s < math.inf else 0
    if sliced or queue.cores > 1.0 or queue.discipline is Discipline.SHARES:
        return scan.run_any(queue, until_s, most_events)
    return scan.run_one_core(queue, until_s, most_events)


def _event_run(queue: Queue, until_s: float) -> EventRun:
    shares = queue.discipline is Discipline.SHARES
    return SharedRun(queue, until_s) if shares else OrderedRun(queue, until_s)


def run(queue: Queue, until_s: float) -> bool:
    """`until_s` may be infinite. Ended jobs stay in the queue. False: no job can have ended."""
    if queue.clock_s <= until_s < queue.steady_until_s:
        if (job := queue.serving) is not None:
            queue.backlog_cycles -= job.serve((until_s - queue.clock_s) * queue.speed_hz)
            queue.busy_s += until_s - queue.clock_s
        queue.clock_s = until_s
        return False
    queue.steady_until_s = -math.inf
    if len(queue.jobs) == 0:
        queue.steady_until_s, queue.serving = math.inf, None
    elif not _scanned(queue, until_s):
        _event_run(queue, until_s).complete()
    if until_s < math.inf:
        queue.clock_s = max(queue.clock_s, until_s)
    return True


def _busy_by(queue: Queue, until_s: float) -> float:
    run(queue, until_s)
    return queue.busy_s


def run_out(queue: Queue, first: float, second: float, third: float) -> tuple[float, float, float]:
    """Run a node's queue to its end, and return its `busy_s` at three times on the way."""
    if len(queue.jobs) <= _SHORT_QUEUE:
        busy_s = _busy_by(queue, first), _busy_by(queue, second), _busy_by(queue, third)
        run(queue, math.inf)
    else:
        events = _event_run(queue, math.inf)
        busy_s = events.run_to(first), events.run_to(second), events.run_to(third)
        events.complete()
    return busy_s


def advance(queue: Queue, now_s: float) -> None:
    """Bring a queue up to now, and remove the jobs that have ended."""
    if now_s > queue.clock_s and run(queue, now_s):
        queue.remove_ended()
