"""Tries again, by the clock, a place that looks bad. Only new runs can show that it has recovered.

A place looks bad if the task would be late or too large there even with no wait, or would take
over twice as long as at the best place. A trial shows it to the policy as the best, for one task.
Its cost is bounded: the place must be idle, and must have had no task for some multiple of the time
that this one would take; and while there is another place to go, trials are a small share of the
tasks. Both bounds double with each run or trial that confirms the estimate.

Terminals are many, and most are slow for good. So where a node could do the task, a terminal is
first tried with one that has time to spare: see `_waits_for_a_fit` and `is_risky_locally`.
"""

import math
from typing import Final

from offramp_controller.core.decision.context import Candidate, Context
from offramp_controller.core.enums import MaskReason
from offramp_controller.core.estimation.host_speed import HostSpeed

_SLOW: Final = 2.0  # times the best place's run time
_MOST_DOUBLINGS: Final = 6
_DECLARED_DOUBLINGS: Final = 4  # a declaration that no run has tested counts as so many runs
_LONGEST_WAIT_S: Final = 60.0
_FEWEST_RUN_TIMES: Final = 16.0  # that the wait may grow to, however long that is
_FEWEST_TASKS: Final = 8  # between a service's trials
_TASKS_AFTER_LONGEST_WAIT: Final = 32
_MOST_PASSED_OVER: Final = 16  # tasks that would be late, before a terminal is tried with one
# Times the guess at an untried terminal's delay, with other terminals to go by and without:
_MARGIN: Final = 1.5
_FIRST_MARGIN: Final = 3.0
_RISKY_TASKS_PER_GAMBLE: Final = 64  # or a terminal whose deadlines are all tight is never tried


def _is_declared(context: Context, speed: HostSpeed) -> bool:
    return context.work_declared and speed.declared_hz > 0.0


def _is_borne_out(context: Context, speed: HostSpeed) -> bool:
    """Whether the estimate is just as declared, and runs agree. A lone run may be a cold one."""
    corrected = context.work_cycles != context.request.work_cycles
    return speed.has_run and not (corrected or speed.seems_faster or len(speed.recent) == 1)


def _looks_bad(context: Context, speed: HostSpeed, run_s: float, best_s: float) -> bool:
    late = run_s > context.deadline_s and not context.best_effort
    if _is_declared(context, speed) and not speed.learned:
        return late and not _is_borne_out(context, speed)
    return late or run_s > _SLOW * best_s


def _cost_s(context: Context, speed: HostSpeed, run_s: float) -> float:
    """The estimate may be absurd, so the prior, the last run and the deadline bound it."""
    cycles = min(context.request.work_cycles or math.inf, context.work_cycles)
    prior_s = cycles / (speed.declared_hz or context.site.nodes.default_speed_hz)
    last_s, most_s = speed.recent[-1].run_s if speed.recent else 0.0, _SLOW * context.deadline_s
    if not context.work_declared or speed.seems_faster:
        prior_s = min(prior_s, most_s)
    return min(run_s, max(prior_s, min(last_s, most_s)))


def _is_due(context: Context, speed: HostSpeed, run_s: float, has_other_place: bool) -> bool:
    """Call it for a place that looks bad. The first call starts the place's clock."""
    speed.tried_s = min(speed.tried_s, context.arrival_s)
    doublings, cost_s = speed.confirmations, _cost_s(context, speed, run_s)
    if _is_declared(context, speed) and not speed.has_run:
        doublings += _DECLARED_DOUBLINGS
    multiple, idle_s = 1 << min(doublings, _MOST_DOUBLINGS), context.arrival_s - speed.tried_s
    if idle_s < min(cost_s * multiple, max(_LONGEST_WAIT_S, _FEWEST_RUN_TIMES * cost_s)):
        return False
    tasks = _TASKS_AFTER_LONGEST_WAIT if idle_s > _LONGEST_WAIT_S else _FEWEST_TASKS * multiple
    return not has_other_place or context.service.tasks_since_trial >= tasks


def _wants_trial(context: Context, candidate: Candidate, best_s: float) -> bool:
    if len(candidate.node.queue.jobs) > 0:
        return False
    if candidate.reason is MaskReason.FULL:  # by this task alone, whose work may be overestimated
        corrected = context.work_cycles != context.request.work_cycles
        return candidate.speed.has_run and (corrected or not candidate.speed.declared_hz)
    return _looks_bad(context, candidate.speed, candidate.run_s, best_s)


def _waits_for_a_fit(context: Context, speed: HostSpeed, run_s: float) -> bool:
    """Call it for a terminal whose trial is due."""
    if run_s > context.deadline_s and speed.passed_over < _MOST_PASSED_OVER:
        speed.passed_over += 1
        return True
    speed.passed_over = 0
    return False


def is_risky_locally(context: Context) -> bool:
    """Whether an untried terminal might be late, while a node should be sooner and on time."""
    if context.terminal.speed_hz or context.terminal_speed is not None:
        return False
    # Nodes with a price have been masked on the assumption that the terminal is a choice.
    if context.best_effort or context.work_is_guessed or context.any_priced:
        return False
    known = context.site.run_times.estimate(context.request.service, context.work_declared)
    margin = _MARGIN if known is not None and known.usual_terminal_hz else _FIRST_MARGIN
    delay_s, deadline_s = context.local_delay_s(1.0), context.deadline_s
    if margin * delay_s <= deadline_s or all(
        each.trial or each.delay_s > min(delay_s, deadline_s) for each in context.candidates
    ):
        return False
    context.service.risky_tasks += 1
    return context.service.risky_tasks % _RISKY_TASKS_PER_GAMBLE > 0


def _start(context: Context, speed: HostSpeed, best_s: float) -> float:
    """Returns the run time that the policy is shown."""
    speed.tried_s, context.service.tasks_since_trial = context.arrival_s, 0
    speed.confirmations += 1
    return min(best_s, context.deadline_s) / _SLOW


def choose(context: Context) -> tuple[Candidate | None, float]:
    """The node to try and its hopeful run time, if any. A trial of the terminal is set up here."""
    context.service.tasks_since_trial += 1
    local_s = context.work_cycles / context.terminal_hz
    is_local_choice = context.local_allowed and not context.request.local_is_last_resort
    best_s, has_place = local_s if is_local_choice else math.inf, context.local_allowed
    for candidate in context.capable:
        best_s = best_s if candidate.price else min(best_s, candidate.run_s)
        has_place = has_place or candidate.reason is MaskReason.ELIGIBLE
    chosen: Candidate | None = None
    for each in context.capable:
        if each.price and has_place:  # it would be masked for its price
            continue
        if _wants_trial(context, each, best_s) and _is_due(
            context, each.speed, each.run_s, has_place
        ):
            chosen = each if chosen is None or each.speed.tried_s < chosen.speed.tried_s else chosen
    own = context.terminal_speed
    if (
        own is not None
        and is_local_choice
        and not context.queue_cycles
        and (chosen is None or own.tried_s < chosen.speed.tried_s)
        and _looks_bad(context, own, local_s, best_s)
        and _is_due(context, own, local_s, True)
        and not _waits_for_a_fit(context, own, local_s)
    ):
        context.terminal_hz = context.work_cycles / _start(context, own, best_s)
        context.local_trial = True
        return None, 0.0
    return chosen, 0.0 if chosen is None else _start(context, chosen.speed, best_s)
