"""Gehan's test of whether one group's times are longer, where some have not yet ended.

It uses only their order, so that a few very long times cannot sway it.
"""

import math
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import NamedTuple


class Time(NamedTuple):
    kind: Hashable  # only times of one kind are compared
    seconds: float
    ended: bool  # if not, it will be longer than this


def how_much_longer(these: Iterable[Time], those: Iterable[Time], factor: float) -> float:
    """The evidence, in standard deviations, that `these` are over `factor` times `those`."""
    kinds: dict[Hashable, list[tuple[float, bool, bool]]] = defaultdict(list)
    for time in these:
        kinds[time.kind].append((time.seconds, time.ended, True))
    for time in those:
        kinds[time.kind].append((time.seconds * factor, time.ended, False))
    total = variance = 0.0
    for times in kinds.values():
        count, of_these = len(times), sum(is_these for _, _, is_these in times)
        if of_these in (0, count):
            continue
        every = sorted(seconds for seconds, _, _ in times)
        ended = sorted(seconds for seconds, has_ended, _ in times if has_ended)
        squares = 0.0
        for seconds, has_ended, is_these in times:
            longer = count - bisect_right(every, seconds) if has_ended else 0
            score = (bisect_left(ended, seconds) - longer) / (count + 1)
            total += score * is_these
            squares += score * score
        variance += squares * of_these * (count - of_these) / (count * (count - 1))
    return total / math.sqrt(variance) if variance else 0.0
