"""What a viewer is sent: the site's figures, and one page of each list. Its form is not public."""

import math
import re
from collections.abc import Callable, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple, Self, TypeVar
from urllib.parse import parse_qsl

from offramp.installs import VERSION
from offramp.output import printable
from offramp_controller.core.estimation.run_times import RunTimeEstimator
from offramp_controller.core.nodes.load import NodeLoad
from offramp_controller.core.nodes.node import NodeState
from offramp_controller.core.tasks.totals import OUTCOME_WORDS
from offramp_controller.service.daemon import Daemon
from offramp_controller.service.ending import Ending
from offramp_controller.service.recorder import KEPT_DROPS, NO_COUNTS
from offramp_controller.service.ui import causes, verdict
from offramp_controller.service.ui.history import CHARTED_S
from offramp_controller.service.ui.reading import PAGE_ROWS, Reading, state_of

_SERVICES_OF_A_NODE = 4
_DROPS = 5  # of each outcome
_LONGEST_SEARCH = 1000
# As a terminal's error ends; or as a field of the gateway's error, of its headers or of a log.
_ID_IN_AN_ERROR = re.compile(
    r"""\[request (?P<in_brackets>.+)\]|request[_-]id['"]?:\s*['"]?(?P<as_field>[^\s'"]+)""",
    re.IGNORECASE,
)

Json = dict[str, Any]
Row = TypeVar("Row")


class Query(NamedTuple):
    """What to search each list for, and which of its pages to show."""

    nodes: str
    services: str
    drops: str
    nodes_page: int
    services_page: int

    @classmethod
    def parse(cls, text: str) -> Self:
        """Raises ValueError."""
        fields = dict(parse_qsl(text, max_num_fields=20))

        def search(key: str) -> str:
            text = fields.get(key, "")[-_LONGEST_SEARCH:]
            if key == "drops" and (found := _ID_IN_AN_ERROR.search(text)):
                text = found["in_brackets"] or found["as_field"]
            return text.strip(" \t'\"“”").casefold()

        def page(key: str) -> int:
            if not (number := fields.get(key, "0")).isdecimal() or len(number) > 6:
                raise ValueError(f"{key}: expected a page's number")
            return int(number)

        searches = search("nodes"), search("services"), search("drops")
        return cls(*searches, page("nodes_page"), page("services_page"))


def _listing(found: Sequence[Row], page: int, describe: Callable[[Row], Json]) -> Json:
    pages = math.ceil(len(found) / PAGE_ROWS)
    page = max(min(page, pages - 1), 0)
    rows = list(map(describe, found[page * PAGE_ROWS : (page + 1) * PAGE_ROWS]))
    return {"found": len(found), "page": page, "pages": pages, "rows": rows}


def _learned_run_times(estimator: RunTimeEstimator, node: NodeState) -> dict[str, float]:
    """Of a typical task of each service that has run there, as the controller now predicts it."""
    run_times_s = {}
    for service, offer in node.offers.items():
        for declared in (True, False):
            if offer.speed(declared).has_run and (known := estimator.estimate(service, declared)):
                cycles = known.work.curve.cycles(known.work.curve.typical_size_bytes)
                run_times_s[service] = cycles * offer.work_factor(declared) / node.queue.speed_hz
    return run_times_s


def _nodes(daemon: Daemon, site: Reading, query: Query) -> Json:
    def describe(load: NodeLoad) -> Json:
        name = load.spec.name
        node, own = frontend.site.nodes.by_name.get(name), counts.get(name, NO_COUNTS)
        learned = _learned_run_times(frontend.site.run_times, node) if node else {}
        listed = islice(learned.items(), _SERVICES_OF_A_NODE)
        return {
            "name": printable(name),
            "state": state_of(load),
            "load": round(load.load_ratio, 3),
            "tasks": load.tasks,
            "misses": site.recent.node_misses[name],
            "misses_in_all": site.in_all.node_misses[name],
            "mean_run_s": own.run_s / own.runs if own.runs else None,
            "learned": [(printable(service), run_s) for service, run_s in listed],
            "unlisted": max(len(learned) - _SERVICES_OF_A_NODE, 0),
        }

    found = site.nodes
    if query.nodes:
        found = [node for node in found if query.nodes in node.spec.name.casefold()]
    with daemon.locked() as (frontend, _):
        counts = daemon.node_counts()
        listing = _listing(found, query.nodes_page, describe)
    return listing | {"states": {state: len(n) for state, n in site.by_state.items() if n}}


def _services(site: Reading, query: Query) -> Json:
    def describe(name: str) -> Json:
        return {
            "name": printable(name),
            "nodes": site.offers[name],
            "ready": site.ready_offers[name],
            "tasks": site.recent.service_tasks[name],
            "drops": site.recent.service_drops[name],
            "tasks_in_all": site.in_all.service_tasks[name],
        }

    found = [name for name in site.services if query.services in name.casefold()]
    return _listing(found, query.services_page, describe) | {"in_all": len(site.services)}


def _drop(ending: Ending, now_s: float) -> Json:
    task, report, delay_s, split = ending.task, ending.report, ending.delay_s, ending.split()
    # The gateway asks with what is left of the deadline after the upload, or an earlier attempt.
    used_s = delay_s - report.delay_s - (split.deciding_s or 0.0) if delay_s and report else 0.0
    return {
        "id": printable(ending.request_id),
        "outcome": OUTCOME_WORDS[ending.outcome],
        "service": printable(task.service),
        "terminal": printable(task.key.terminal),
        "node": printable(ending.node),
        "is_step": task.is_step,
        "age_s": now_s - ending.ended_s,
        "deadline_s": task.deadline_s and task.deadline_s + max(used_s, 0.0),
        "delay_s": delay_s,
        "split": split,
        "cause": causes.cause(ending),
    }


def _drops(daemon: Daemon, search: str) -> Json:
    with daemon.locked() as (_, now_s):
        kept = [list(endings) for endings in daemon.drops.values()]
    if search:
        kept = [[e for e in endings if search in e.request_id.casefold()] for endings in kept]
        whole = [e for e in chain(*kept) if search == e.request_id.casefold()]
        kept = [whole] if whole else kept
    latest = sorted(chain(*[endings[-_DROPS:] for endings in kept]), key=lambda e: e.ended_s)
    return {"kept": KEPT_DROPS, "rows": [_drop(ending, now_s) for ending in reversed(latest)]}


def view(daemon: Daemon, site: Reading, query: Query) -> Json:
    recent, wall_s = site.recent, site.in_all.span_s
    return {
        "version": VERSION,
        "policy": printable(site.policy.name),
        "revision": printable(site.policy.revision),
        "verdict": verdict.verdict(site)._asdict(),
        "recent_s": recent.span_s,
        "outcomes": recent.outcomes,
        "outcomes_in_all": site.in_all.outcomes,
        "drop_rate": recent.drop_rate,
        "high_drop_rate": verdict.HIGH_SHARE,
        "load_cv": recent.load_cv,
        "charted_s": CHARTED_S,
        "points": [(round(wall_s - at_s, 1), drops, cv) for at_s, drops, cv in site.points],
        "refusals": [(word, n, causes.refusal(word)) for word, n in recent.refusals.most_common()],
        "open_tasks": site.open_tasks,
        "held_tasks": site.held_tasks,
        "spent": site.spent,
        "budget_left": max(site.budget_left, 0.0) if site.budget_left < math.inf else None,
        "nodes": _nodes(daemon, site, query),
        "services": _services(site, query),
        "drops": _drops(daemon, query.drops),
    }
