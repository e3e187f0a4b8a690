"""The bounds on what callers can make the controller hold."""

from offramp import wire

NAME_CHARACTERS = wire.NAME_CHARACTERS
ADDRESS_CHARACTERS = 512
NODES = 8192
SERVICES = 1024
CORES = wire.CORES
TASKS_PER_NODE = wire.TASKS_PER_NODE  # a queue is run forward in time quadratic in its length
TASKS_PER_BATCH = 8192
TASKS_PER_WINDOW = 8192
REPORTS_PER_CALL = 16_384
REMEMBERED_TASKS = 1_000_000
DEADLINE_S = wire.DEADLINE_S
LEARNED_SPEEDS = 32_768  # one for each service on each node or terminal
