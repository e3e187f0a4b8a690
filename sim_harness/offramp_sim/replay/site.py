"""A simulated world whose terminals speak the protocol."""

import secrets

from librt.vecs import vec
from mypy_extensions import i64

from offramp.errors import OfframpError
from offramp.v1 import task_pb2
from offramp.v1.terminal_pb2 import DecideRequest, DecideResponse, Fallback
from offramp_controller.core.decision.context import LOCAL, REJECT
from offramp_sim.engine.world import World
from offramp_sim.replay import wire
from offramp_sim.run import Run


class Site:
    """`speed` is scenario seconds per second on the wire."""

    def __init__(self, run: Run, speed: float = 1.0) -> None:
        # A random incarnation, so that no replay is taken for a retry of another.
        self.world = World(run, None, secrets.randbits(62))
        self.speed = speed
        self._indexes = {name: index for index, name in enumerate(self.world.names)}

    def request(self) -> DecideRequest:
        """Let the next task arrive, and ask about it."""
        wire.write_request(message := DecideRequest(), self.world.arrive()[1], self.speed)
        return message

    def _place(self, message: DecideResponse | Fallback) -> int:
        if message.placement != task_pb2.PLACEMENT_EDGE:
            return LOCAL if message.placement == task_pb2.PLACEMENT_LOCAL else REJECT
        if (node := message.node) not in self._indexes:
            raise OfframpError(f"the daemon chose {node!r}, which no terminal can reach")
        return self._indexes[node]

    def act(self, response: DecideResponse, now_s: float) -> None:
        task = self.world.attempts.task(int(response.key.task_id))
        task.fallbacks = vec[i64]([self._place(each) for each in response.fallbacks[:]])
        task.window, task.node_priority = response.window, response.priority
        task.due_s -= response.reserved_s * self.speed
        self.world.attempts.dispatch(task, self._place(response), response.cpu_share or 1.0, now_s)
