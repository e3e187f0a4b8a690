"""Which headers cross the gateway, and which it adds (RFC 9110, section 7.6)."""

from aiohttp import ClientResponse, web
from multidict import CIMultiDict, MultiMapping

_HOP_BY_HOP = frozenset(
    {"connection", "keep-alive", "proxy-connection", "te", "transfer-encoding", "upgrade"}
    | {"proxy-authenticate", "proxy-authentication-info", "proxy-authorization"}
    | {"trailer"}  # since trailers are not passed on
)
_NOT_FOR_SERVERS = (
    _HOP_BY_HOP
    | {"host", "content-length", "expect", "x-forwarded-host", "x-forwarded-proto"}
    | {"offramp-deadline", "offramp-service"}
)
_NOR_THE_TOKEN = _NOT_FOR_SERVERS | {"authorization"}


def is_set_by_the_gateway(name: str) -> bool:
    return name.lower() in _NOT_FOR_SERVERS


def _writable(value: str) -> str:
    """aiohttp writes only UTF-8, and would drop other bytes. They are taken for Latin-1."""
    raw = value.encode(errors="surrogateescape")
    try:
        return raw.decode()
    except UnicodeError:
        return raw.decode("latin-1")


def _end_to_end(headers: MultiMapping[str], dropped: frozenset[str]) -> CIMultiDict[str]:
    for options in headers.getall("Connection", ()):
        dropped = dropped.union([option.strip() for option in options.lower().split(",")])
    kept: CIMultiDict[str] = CIMultiDict()
    spellings: dict[str, str] = {}  # of two spellings of a name, aiohttp would send only the last
    for name, value in headers.items():
        if (lower := name.lower()) not in dropped:
            name = spellings.setdefault(lower, name)
            kept.add(name, value if value.isascii() else _writable(value))
    return kept


def _append(headers: CIMultiDict[str], name: str, value: str) -> None:
    headers[name] = ", ".join([*headers.getall(name), value]) if name in headers else value


def for_server(request: web.BaseRequest, has_our_token: bool) -> CIMultiDict[str]:
    headers = _end_to_end(request.headers, _NOR_THE_TOKEN if has_our_token else _NOT_FOR_SERVERS)
    _append(headers, "Via", f"1.{request.version.minor} offramp")
    _append(headers, "X-Forwarded-For", request.remote or "unknown")
    headers["X-Forwarded-Proto"] = request.scheme
    if host := request.headers.get("Host"):
        headers["X-Forwarded-Host"] = host if host.isascii() else _writable(host)
    return headers


def for_caller(
    reply: ClientResponse, node: str, queue_s: float, server_s: float
) -> CIMultiDict[str]:
    headers = _end_to_end(reply.headers, _HOP_BY_HOP)
    _append(headers, "Via", f"1.{reply.version.minor if reply.version else 1} offramp")
    timing = f"queue;dur={1e3 * queue_s:.1f}, server;dur={1e3 * server_s:.1f}"
    _append(headers, "Server-Timing", timing)
    headers["Offramp-Node"] = node
    return headers
