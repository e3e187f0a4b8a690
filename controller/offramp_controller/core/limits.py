"""The bounds on what callers can make the controller hold."""

from offramp import wire

NAME_CHARACTERS = wire.MAX_NAME_CHARACTERS
ADDRESS_CHARACTERS = 512
NODES = 8192
SERVICES = 1024
CORES = wire.MAX_CORES
TASKS_PER_NODE = wire.MAX_TASKS_PER_NODE
ENTRIES_PER_NODE = 2 * TASKS_PER_NODE  # its bookings, and what it lists beside them
STEPS = wire.MAX_STEPS
TASKS_PER_BATCH = 8192
EXPLAINED_TASKS = 64  # in a batch, and kept for retries; an explanation names every node
TASKS_PER_WINDOW = 8192
REPORTS_PER_CALL = 16_384
REMEMBERED_TASKS = 1_000_000
SENDERS = 65_536  # whose numbering is remembered; the longest unheard is forgotten first
REPORT_SPREAD = REPORTS_PER_CALL  # how far a sender's reports may overtake one another
DRAINED_NAMES = NODES
HEARTBEATS_PER_S = 500.0  # from all nodes together; a larger site gets a longer interval
ASKED_HEARTBEAT_INTERVAL_S = 60.0
DEADLINE_S = wire.MAX_DEADLINE_S
LEARNED_SPEEDS = 32_768  # one for each service on each node or terminal
