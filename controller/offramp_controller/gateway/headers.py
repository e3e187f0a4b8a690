"""Which headers cross the gateway, and which it adds (RFC 9110, section 7.6)."""

from aiohttp import ClientResponse, web
from multidict import CIMultiDict, MultiMapping
from yarl import URL

from offramp.wire import REQUEST_ID_HEADER
from offramp_controller.service.ending import Split

_HOP_BY_HOP = frozenset(
    {"connection", "keep-alive", "proxy-connection", "te", "transfer-encoding", "upgrade"}
    | {"proxy-authenticate", "proxy-authentication-info", "proxy-authorization"}
    | {"trailer"}  # since trailers are not passed on
)
_NOT_FOR_SERVERS = (
    _HOP_BY_HOP
    | {"host", "content-length", "expect", "x-forwarded-host", "x-forwarded-proto"}
    | {"offramp-deadline", "offramp-service", REQUEST_ID_HEADER.lower()}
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
    kept = CIMultiDict(headers)
    for name in dropped.intersection(map(str.lower, headers)):
        del kept[name]
    if "".join(kept.values()).isascii():
        return kept
    return CIMultiDict([(name, _writable(value)) for name, value in kept.items()])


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


def _through_the_gateway(location: str, server: URL) -> str:
    """A server builds redirects from the Host that it was sent, which is its own."""
    try:
        url = URL(location, encoded=True)
        if (url.scheme, url.host, url.port) != (server.scheme, server.host, server.port):
            return location
    except ValueError:
        return location
    path = url.raw_path_qs + (f"#{url.raw_fragment}" if url.raw_fragment else "")
    return f"/.{path}" if path.startswith(("//", "/\\")) else path  # else it would name a host


def server_timing(split: Split) -> str:
    """`queue` is the sum of the first three parts, and `server` is the last."""
    deciding, waiting, transfer, running = [1e3 * (part_s or 0.0) for part_s in split]
    return (
        f"queue;dur={deciding + waiting + transfer:.1f}, server;dur={running:.1f}, "
        f"deciding;dur={deciding:.1f}, waiting;dur={waiting:.1f}, "
        f"transfer;dur={transfer:.1f}, running;dur={running:.1f}"
    )


def for_caller(
    reply: ClientResponse, node: str, secrets: tuple[str, ...], request_id: str, split: Split
) -> CIMultiDict[str]:
    headers = _end_to_end(reply.headers, _HOP_BY_HOP)
    for secret in secrets:
        headers = CIMultiDict([item for item in headers.items() if secret not in item[1]])
    if (location := headers.get("Location")) is not None:
        headers["Location"] = _through_the_gateway(location, reply.url)
    _append(headers, "Via", f"1.{reply.version.minor if reply.version else 1} offramp")
    _append(headers, "Server-Timing", server_timing(split))
    headers["Offramp-Node"] = node
    if request_id:
        headers[REQUEST_ID_HEADER] = request_id
    return headers
