"""`offramp.Node`. Worker processes import it, so only `start` loads the agent, and with it gRPC."""

from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar, overload

from offramp.errors import UsageError
from offramp.node.hangups import on_hangup
from offramp.node.settings import Handler, NodeSettings

if TYPE_CHECKING:
    from offramp.node.agent import Agent

H = TypeVar("H", bound=Handler)


class Node(NodeSettings):
    """Functions from bytes to bytes, offered as services. Every setting is optional."""

    @overload
    def service(self, name: str, /) -> Callable[[H], H]: ...
    @overload
    def service(self, handler: H, /) -> H: ...
    def service(self, given: str | H, /) -> Callable[[H], H] | H:
        """Offer a function, as `@app.service` under its own name or as `@app.service("name")`."""
        name = given if isinstance(given, str) else getattr(given, "__name__", "")

        def register(handler: H) -> H:
            self._check_service(name, handler)
            if name in self.handlers:
                raise UsageError(f"service: {name!r} is registered twice")
            self.handlers[name] = handler
            return handler

        return register if isinstance(given, str) else register(given)

    def start(self) -> "Agent":
        """Serve in the background until the agent is closed. It returns once workers are set up."""
        from offramp.node.agent import Agent

        return Agent(self)

    def serve(self) -> None:
        """Serve until SIGTERM or SIGINT, then finish the tasks held. SIGHUP reloads."""
        with on_hangup():
            self.start().run_until_signalled()
