"""The protocol's enums, with its numbers."""

from enum import IntEnum


class Placement(IntEnum):
    UNSPECIFIED = 0
    LOCAL = 1
    EDGE = 2
    REJECT = 3
    DEFERRED = 4


class Outcome(IntEnum):
    UNSPECIFIED = 0
    ON_TIME = 1
    MISSED = 2
    REFUSED = 3
    FAILED = 4


class MaskReason(IntEnum):
    ELIGIBLE = 0
    SERVICE = 1
    SILENT = 2
    DRAINING = 3
    UNREACHABLE = 4
    FULL = 5
    UNHEALTHY = 6
    LATE = 7
    CROWDING = 8
    PRICE = 9
    BUDGET = 10
    LAST_RESORT = 11


class Discipline(IntEnum):
    PREEMPTIVE = 1
    PRIORITY = 2
    DEADLINE = 3
    FIFO = 4
    SHARES = 5
    SLICES = -1  # not in the protocol: on a terminal, each task in turn takes a part of the CPU
