"""Says whether the site is healthy, and if not, why. Its thresholds are those of the alerts."""

import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from offramp_controller.core.tasks.totals import OTHER_SERVICE, UNREPORTED
from offramp_controller.service.ui.causes import quoted, refusal
from offramp_controller.service.ui.reading import Reading

HIGH_SHARE = 0.1
_FEW = 4  # tasks; a share of no more than these may be chance
_BUSY = 0.5  # a load ratio
_NAMED = 3
_NODE_TROUBLES = {
    "silent": "Silent, with no heartbeats",
    "unhealthy": "Unhealthy, by its probe or its tasks",
    "set aside": "Set aside for some tasks, after failures",
}
_FAULTS = {
    "shed_calls": "Calls that the daemon was too busy to answer",
    "fallbacks": "Decisions for which the policy failed, and a rule answered",
    "lost_lines": "Lines that the decision or outcome log lost to a slow or full disk",
    "failed_reloads": "Reloads that failed, for a reason that is in the daemon's log",
    "failed_writes": "Times that the state could not be saved",
}


class Verdict(NamedTuple):
    level: Literal["good", "idle", "warning", "bad"]
    headline: str
    reasons: list[str]


def _is_high(part: int, whole: int) -> bool:
    return part > _FEW and part > HIGH_SHARE * whole


def _some(names: Sequence[str]) -> str:
    more = f" and {len(names) - _NAMED:,} more" if len(names) > _NAMED else ""
    return ", ".join(map(quoted, names[:_NAMED])) + more


def _most(counts: Counter[str]) -> tuple[str, int]:
    return counts.most_common(1)[0] if counts else ("", 0)


def _why_dropped(site: Reading) -> Iterator[str]:
    """Each kind of drop that is over a tenth of them, the commonest first."""
    recent = site.recent
    for outcome, tasks in recent.outcomes.most_common():
        if tasks <= HIGH_SHARE * recent.drops:
            continue
        if outcome == "refused":
            reason, _ = _most(recent.refusals)
            why = f". The usual reason: {refusal(reason)}" if reason else " by nodes or terminals"
            yield f"{tasks:,} were refused{why}."
        elif outcome == "missed":
            node, misses = _most(recent.node_misses)
            stands_out = 2 * misses > tasks and len(site.nodes) > 1
            where = f", {min(misses, tasks):,} of them on {quoted(node)}" if stands_out else ""
            yield f"{tasks:,} missed their deadline{where}."
        elif outcome == "failed":
            yield f"{tasks:,} failed, by an error in a handler, a server or a link."
    loads = [node.load_ratio for node in site.available if not node.spec.price_per_s]
    if loads and (mean := statistics.fmean(loads)) >= _BUSY:
        yield f"The nodes are busy, at a mean load of {mean:.2f}. Add a node, or send less work."


def _warnings(site: Reading) -> Iterator[str]:
    recent = site.recent
    for state, trouble in _NODE_TROUBLES.items():
        if nodes := site.by_state[state]:
            yield f"{trouble}: {_some([node.spec.name for node in nodes])}."
    offered = [name for name in site.services if name != OTHER_SERVICE]
    wanted = [name for name in offered if site.offers[name] or recent.service_tasks[name]]
    if site.available and (lacking := [name for name in wanted if not site.ready_offers[name]]):
        yield f"No node is ready for {_some(lacking)}."
    dropping = [
        name
        for name, drops in recent.service_drops.most_common()
        if _is_high(drops, recent.service_tasks[name])
    ]
    if dropping and len(dropping) < len(recent.service_tasks):
        yield f"Over {HIGH_SHARE:.0%} of the tasks are dropped for {_some(dropping)}."
    if _is_high(unreported := recent.outcomes[UNREPORTED], recent.outcomes.total()):
        yield f"{unreported:,} tasks were never reported, and the drop rate leaves them out."
    if site.budget_left <= 0.0 or recent.refusals["budget"]:
        yield "The budget is spent, so nodes with a price take no tasks."
    for fault, text in _FAULTS.items():
        if count := recent.faults[fault]:
            yield f"{text}: {count:,}."


def verdict(site: Reading) -> Verdict:
    recent, warnings = site.recent, list(_warnings(site))
    if _is_high(recent.drops, recent.reported):
        headline = f"Dropping {recent.drops / recent.reported:.0%} of tasks"
        return Verdict("bad", headline, [*_why_dropped(site), *warnings])
    if not site.nodes:
        advice = "Start an agent with “offramp node”, or add a server to the configuration."
        return Verdict("idle", "No nodes yet", [advice, *warnings])
    if not site.available:
        draining = [node.spec.name for node in site.by_state["draining"]]
        drained = [f"Draining: {_some(draining)}."] if draining else []
        return Verdict("bad", "No node takes tasks", [*warnings, *drained])
    if recent.drops > HIGH_SHARE * recent.reported:
        dropped = f"Dropped in the last minute: {recent.drops} of {recent.reported} tasks."
        warnings.append(dropped)
    if warnings:
        return Verdict("warning", "Needs attention", warnings)
    ready = f"{len(site.available):,} of {len(site.nodes):,} nodes take tasks"
    if not recent.reported:
        return Verdict("good", "Ready", [f"{ready}. No task has ended in the last minute."])
    on_time = f"{recent.outcomes['on_time']:,} of {recent.reported:,} tasks were on time"
    return Verdict("good", "Healthy", [f"{on_time} in the last minute, and {ready}."])
