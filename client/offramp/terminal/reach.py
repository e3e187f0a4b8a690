"""Which nodes a terminal reaches, as its program has said."""

from collections.abc import Iterable, Mapping

from offramp import wire
from offramp.errors import UsageError
from offramp.terminal.results import Place

Nodes = Iterable[str] | Mapping[str, float | None] | None


class Reach:
    """It may be changed from any thread, so `rates` is replaced and never edited."""

    def __init__(self) -> None:
        self.rates: Mapping[str, float | None] | None = None  # in bits a second; None: all nodes

    def change(self, nodes: Nodes) -> None:
        """Raises UsageError, and then changes nothing."""
        if nodes is None:
            self.rates = None
            return
        if isinstance(nodes, str | bytes) or not isinstance(nodes, Iterable):
            expected = "a list of names, a mapping of names to rates, or None"
            raise UsageError(f"reach: expected {expected}, found {nodes!r:.60}")
        rates = {}
        for count, name in enumerate(nodes):
            if count == wire.MAX_REACHED_NODES:
                raise UsageError(f"reach: expected at most {count} nodes; None stands for all")
            wire.check_name("reach", name)
            rate = nodes[name] if isinstance(nodes, Mapping) else None
            if rate != 0:
                wire.check_number(f"reach[{name!r}]", rate)
                rates[name] = rate
        self.rates = rates

    def __contains__(self, place: Place) -> bool:
        return (rates := self.rates) is None or place.node is None or place.node in rates
