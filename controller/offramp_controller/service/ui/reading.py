"""The whole site at one moment, copied under the daemon's lock and put in order outside it."""

import functools
import re
from collections import Counter
from itertools import chain

from offramp.words import MASK_REASONS
from offramp_controller.core import limits
from offramp_controller.core.enums import MaskReason
from offramp_controller.core.nodes.load import NodeLoad
from offramp_controller.service.daemon import Daemon
from offramp_controller.service.ui.history import Counts, History

PAGE_ROWS = 25
_WORST_FIRST = "silent", "unhealthy", "set aside", "draining", "ready"


def state_of(node: NodeLoad) -> str:
    return MASK_REASONS.get(node.masked) or ("set aside" if node.set_aside else "ready")


@functools.lru_cache(maxsize=2 * (limits.NODES + limits.SERVICES))
def _natural(name: str) -> str:
    """A key by which node-9 comes before node-10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(12), name)


class Reading:
    """Nodes and services are listed with those in trouble first, and otherwise by name."""

    def __init__(self, daemon: Daemon, history: History, wall_s: float) -> None:
        with daemon.locked() as (frontend, now_s):
            self.nodes = frontend.controller.snapshot(now_s)
            self.in_all = Counts.read(daemon, wall_s)
            self.policy = frontend.policy
            self.open_tasks = frontend.site.totals.open_tasks
            self.held_tasks = frontend.controller.held_tasks
            self.spent = frontend.site.spending.total
            self.budget_left = frontend.site.spending.left(now_s)
            services = set(frontend.site.nodes.services)
        self.points = list(history.points)
        self.recent = recent = history.recent(self.in_all)
        self.by_state: dict[str, list[NodeLoad]] = {state: [] for state in _WORST_FIRST}
        self.nodes.sort(key=lambda node: _natural(node.spec.name))
        for node in self.nodes:
            self.by_state[state_of(node)].append(node)
        if len(self.nodes) > PAGE_ROWS:  # else all are in sight, and had better keep their places
            self.by_state["ready"].sort(key=lambda node: node.spec.name not in recent.node_misses)
        self.nodes = list(chain.from_iterable(self.by_state.values()))
        self.offers = Counter(chain.from_iterable(node.spec.speeds_hz for node in self.nodes))
        self.available = [node for node in self.nodes if node.masked is MaskReason.ELIGIBLE]
        self.ready_offers = Counter(chain.from_iterable(n.spec.speeds_hz for n in self.available))
        self.ready_offers -= Counter(chain.from_iterable(n.set_aside for n in self.available))
        self.services = sorted(
            services | recent.service_tasks.keys(),
            key=lambda name: (self.ready_offers[name] > 0, _natural(name)),
        )
