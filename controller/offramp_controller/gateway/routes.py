"""What a request asks for: by its own headers, else by its route, else by default."""

import functools
from typing import NamedTuple

from multidict import MultiMapping

from offramp import units, wire
from offramp.errors import UsageError
from offramp_controller.gateway.errors import GatewayError
from offramp_controller.service.config import Config, Route


class Terms(NamedTuple):
    service: str | None  # None: the model that the request names
    deadline_s: float
    priority: float | None
    resend: bool


@functools.lru_cache(maxsize=1024)
def _deadline_s(text: str) -> float:
    try:
        if wire.MIN_AMOUNT <= (value := units.quantity(text, units.TIME)) <= wire.MAX_DEADLINE_S:
            return value
    except ValueError:
        pass
    problem = f"expected a time above 0 and up to 24 h, such as 600ms, found {text!r}"
    raise GatewayError("bad_request", f"Offramp-Deadline: {problem}")


def checked_service(source: str, service: str) -> str:
    try:
        wire.check_name(source, service)
    except UsageError as error:
        raise GatewayError("bad_request", str(error)) from None
    return service


class Routes:
    def __init__(self, config: Config) -> None:
        self._default = Terms(None, config.default_deadline_s, None, False)
        in_order = sorted(config.routes, key=lambda r: (-len(r.path.rstrip("/")), not r.methods))
        self._routes = [(f"{r.path.rstrip('/')}/", r.methods, self._of(r)) for r in in_order]

    def _of(self, route: Route) -> Terms:
        deadline_s = route.deadline_s or self._default.deadline_s
        return Terms(route.service, deadline_s, route.priority, route.resend)

    def _by_route(self, method: str, path: str) -> Terms:
        """A route covers whole segments: /detect covers /detect/1, but not /detector."""
        path += "/"
        for prefix, methods, terms in self._routes:
            if path.startswith(prefix) and (not methods or method in methods):
                return terms
        return self._default

    def terms(self, method: str, path: str, headers: MultiMapping[str]) -> Terms:
        service, deadline_s, priority, resend = self._by_route(method, path)
        if (text := headers.get("Offramp-Service")) is not None:
            service = checked_service("Offramp-Service", text)
        if (text := headers.get("Offramp-Deadline")) is not None:
            deadline_s = _deadline_s(text if len(text) <= 60 else f"{text[:60]}...")
        return Terms(service, deadline_s, priority, resend)
