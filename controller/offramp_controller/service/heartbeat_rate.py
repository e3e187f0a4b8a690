"""How many heartbeats a second a daemon asks of its site. The more each costs, the fewer."""

from offramp_controller.core import limits

# So many tasks cost as much as a heartbeat with none: if it lists them, and if it omits them.
_LISTED_TASKS = 150
_OMITTED_TASKS = 2500


class HeartbeatRate:
    def __init__(self) -> None:
        self._mean_cost = 1.0  # in empty heartbeats

    def after(self, listed: int, held: int, nodes: int) -> float:
        """Count a heartbeat into a mean over about one from each node. Returns the new rate."""
        cost = 1.0 + listed / _LISTED_TASKS + max(held - listed, 0) / _OMITTED_TASKS
        self._mean_cost += (cost - self._mean_cost) / nodes
        return limits.HEARTBEATS_PER_S / self._mean_cost
