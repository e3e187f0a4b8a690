"""Takes each request from its caller's token to its exchange with a server."""

from aiohttp import web

from offramp.access.grants import AccessFile
from offramp_controller.gateway import headers
from offramp_controller.gateway.bodies import Body, HeldBytes
from offramp_controller.gateway.connections import Connection
from offramp_controller.gateway.errors import GatewayError
from offramp_controller.gateway.exchange import Call, Exchange, Site
from offramp_controller.gateway.routes import Routes, checked_service
from offramp_controller.service import ownership

# A tunnel has no end to wait for, and TRACE would show the caller a server's credentials.
_UNSUPPORTED_METHODS = ("CONNECT", "TRACE")
_PREFLIGHT = "Access-Control-Request-Method"  # a browser's question, which any server can answer


def _target(request: web.BaseRequest) -> str:
    """The path and the query. A host in the request line is ignored."""
    if request.method in _UNSUPPORTED_METHODS:
        raise GatewayError("unsupported", f"the gateway does not pass on {request.method}")
    if request.headers.get("Transfer-Encoding", "chunked").lower() != "chunked":
        raise GatewayError("unsupported", "the only transfer coding understood is chunked")
    target = request.raw_path
    if not target.startswith("/"):
        target = request.rel_url.raw_path_qs or "/"
    if not (target.startswith("/") and target.isprintable()):
        raise GatewayError("bad_request", "expected a path that starts with /, in UTF-8")
    return target


class Proxy:
    def __init__(self, site: Site, routes: Routes, access: AccessFile | None) -> None:
        self.held = HeldBytes()
        self.site = site
        self.routes = routes
        self._access = access

    def _tenant(self, request: web.BaseRequest) -> str:
        if self._access is None:
            return request.remote or "unknown"
        header = request.headers.get("Authorization", "")
        if (grant := self._access.grant_of(header)) is None:
            problem = "the token is not in the access file" if header else "a token is needed"
            raise GatewayError("no_token", problem)
        if "terminal" not in grant.roles:
            raise GatewayError("wrong_role", "this needs a token with the role terminal")
        return ownership.tenant(grant)

    def _model(self, method: str, path: str, body: bytes) -> str:
        if (model := self.site.discovery.service_of(method, path, body)) is None:
            if method in ("GET", "HEAD") and self.site.discovery.is_awaiting_servers():
                raise GatewayError("unhealthy", "no model server has answered the gateway yet")
            raise GatewayError(
                "no_route",
                f"{method} {path:.200} names no model, and no route gives it a service; "
                "add one to the configuration, or send the header Offramp-Service",
            )
        return checked_service("model", model)

    async def handle(self, request: web.BaseRequest, connection: Connection) -> web.StreamResponse:
        site, arrived_s = self.site, self.site.tasks.loop.time()
        tenant, target, method = self._tenant(request), _target(request), request.method
        path = target.partition("?")[0]
        preflight = request.headers.get(_PREFLIGHT) if method == "OPTIONS" else None
        terms = self.routes.terms(preflight or method, path, request.headers)
        answer = site.discovery.answer(method, path)
        if answer is not None and terms.service is None:
            return web.Response(status=answer[0], body=answer[1], content_type="application/json")
        body, due_s = Body(self.held, tenant), arrived_s + terms.deadline_s
        try:
            await body.read(request, due_s)
            service = terms.service or ("" if preflight else self._model(method, path, body.data))
            fields = headers.for_server(request, has_our_token=self._access is not None)
            task = None
            if not (answer or method == "OPTIONS" or site.discovery.is_light(method, path)):
                task = site.tasks.new(tenant, service, len(body.data), due_s, terms.priority)
        except BaseException:
            body.release()
            raise
        call = Call(
            request, connection, target, fields, body, service, terms.resend, arrived_s, due_s
        )
        return await Exchange(site, call, task).serve()
