"""A simulated server behind a gateway that keeps as many requests on it as a SlotFinder says."""

import math
import random
from collections import Counter

from offramp_controller.gateway.discovery.slots import SlotFinder

# Each draws a request's service and its work in seconds, of which the mean is about 1.
WORK = {
    "steady": lambda rng: ("a", rng.uniform(0.95, 1.05)),
    "noisy": lambda rng: ("a", rng.lognormvariate(-0.125, 0.5)),
    "exponential": lambda rng: ("a", rng.expovariate(1)),
    "stalls": lambda rng: ("a", rng.uniform(0.5, 0.6) * (20 if rng.random() < 0.04 else 1)),
    "mixed": lambda rng: rng.choice([("a", rng.uniform(0.1, 0.2)), ("b", rng.uniform(1.5, 2.2))]),
}


class SlotWorld:
    """Past its `slots` the server `queues` requests, `shares` its time, or `refuses` them."""

    def __init__(self, slots, work="steady", surplus="queues", arrivals_per_s=math.inf, seed=0):
        self.slots, self.speed, self.arrivals_per_s = slots, 1.0, arrivals_per_s
        self.finder, self.refused, self.failing_share = SlotFinder(), 0, 0.0
        self._work, self._surplus, self._rng = WORK[work], surplus, random.Random(seed)
        self._now_s = self._arrival_s = 0.0
        self._left_s = []  # a request and its work, for each on the server

    def run(self, requests):
        """Counts the requests by the number of slots in use as they ended."""
        used = Counter()
        while used.total() < requests:
            if self._step():
                used[self.finder.slots] += 1
        return used

    def _step(self):
        """Whether a request ended."""
        has_room = len(self._left_s) < self.finder.slots
        if has_room and self._arrival_s <= self._now_s:
            return self._send()
        shared = self._surplus == "shares"
        running = self._left_s if shared else self._left_s[: self.slots]
        speed = self.speed * min(self.slots / max(len(running), 1), 1)
        first = min(running, key=lambda entry: entry[1], default=[None, math.inf])
        ends_s, comes_s = first[1] / speed, self._arrival_s - self._now_s if has_room else math.inf
        self._now_s = self._arrival_s if comes_s < ends_s else self._now_s + ends_s
        for entry in running:
            entry[1] -= min(ends_s, comes_s) * speed
        if comes_s < ends_s:
            return False
        self._left_s = [entry for entry in self._left_s if entry is not first]
        fails = self.failing_share and self._rng.random() < self.failing_share
        self.finder.ended(first[0], not fails, self._now_s)
        return True

    def _send(self):
        self._arrival_s += self._rng.expovariate(self.arrivals_per_s)
        service, work_s = self._work(self._rng)
        request = self.finder.sent(service, 1000, self._now_s)
        if refused := self._surplus == "refuses" and len(self._left_s) >= self.slots:
            self.refused += 1
            self.finder.ended(request, False, self._now_s)
        else:
            self._left_s.append([request, work_s])
        return refused
