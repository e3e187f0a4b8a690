"""The servers that the configuration lists. An agent may take one's name, until it leaves."""

from offramp_controller.core.events import NodeSpec
from offramp_controller.core.holding.held_task import HeldTask
from offramp_controller.core.holding.room import WaitingRoom
from offramp_controller.core.nodes.node import NodeState
from offramp_controller.core.site import SiteState


def _has_lost_a_server(held: HeldTask) -> bool:
    task = held.context.task
    return task.node is None and not all(
        each.node.current and each.node.is_held_for and task.service in each.node.offers
        for each in held.servers
    )


class ConfiguredServers:
    def __init__(self, site: SiteState, room: WaitingRoom) -> None:
        self._site = site
        self._room = room
        self._specs: dict[str, NodeSpec] = {}

    def add(self, spec: NodeSpec, now_s: float) -> None:
        self._specs[spec.name] = spec
        self._site.add_node(spec, 0, now_s)

    def remove_agent(self, node: NodeState, now_s: float) -> None:
        """The server of that name, if there is one, takes its place again."""
        if node.name in self._specs:
            self.add(self._specs[node.name], now_s)
        else:
            self._site.remove_node(node)

    def check_room(self, specs: list[NodeSpec]) -> None:
        """Whether there is room for these servers, in place of those that are configured."""
        site = self._site
        agents = [name for name in site.nodes.by_name if name not in site.servers]
        site.nodes.check_room_for_all(agents, specs)

    def replace(self, specs: list[NodeSpec], now_s: float) -> list[HeldTask]:
        """Returns the tasks that it took from the waiting room, since they have lost a server."""
        site, self._specs = self._site, {spec.name: spec for spec in specs}
        for name, server in list(site.servers.items()):
            if name not in self._specs:
                site.remove_node(server.node)
        edited: list[str] = []
        for spec in specs:
            node = site.nodes.by_name.get(spec.name)
            if node is None or not (node.incarnation or node.spec.address == spec.address):
                site.add_node(spec, 0, now_s)
            elif not node.incarnation and node.spec.message != spec.message:
                site.edit_node(node, spec, now_s)
                edited.append(spec.name)
        displaced = [held for held in self._room.tasks.values() if _has_lost_a_server(held)]
        for held in displaced:
            self._room.remove(held)
        self._room.settle()
        for name in edited:
            self._room.look_at(name, now_s)
        return displaced

    def redescribe(self, spec: NodeSpec, now_s: float, trial_slots: int) -> None:
        self._site.nodes.check_room(spec)
        self._specs[spec.name] = spec
        if (server := self._site.servers.get(spec.name)) is not None:
            self._site.describe(server.node, spec)
            server.trial_slots = trial_slots
            server.start_waiting()
            self._room.look_at(spec.name, now_s)
