"""A server's access control: TLS, and a token with the right role."""

import ipaddress
import socket
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import grpc

from offramp.access.certificate import Certificate
from offramp.access.credentials import File
from offramp.access.grants import AccessFile, Grant, Role
from offramp.errors import OfframpError, UsageError
from offramp.wire import split_address

_ROLES: Mapping[str, Role] = {
    "offramp.v1.TerminalService": "terminal",
    "offramp.v1.AgentService": "terminal",
    "offramp.v1.NodeService": "node",
}  # Offramp's other services need the role operator
_HEALTH_CHECK = "/grpc.health.v1.Health/Check"  # probes carry no token

_caller: ContextVar[Grant | None] = ContextVar("caller", default=None)


def caller() -> Grant | None:
    """The grant of the call that this thread serves; None on a server that asks for no tokens."""
    return _caller.get()


def refusal(code: grpc.StatusCode, message: str) -> "grpc.RpcMethodHandler[Any, Any]":
    """A handler that aborts any call, unary or streaming, without waiting for its request."""
    return grpc.stream_stream_rpc_method_handler(lambda _, context: context.abort(code, message))


class _CheckToken(grpc.ServerInterceptor):
    def __init__(self, access: AccessFile) -> None:
        self._access = access

    def intercept_service(self, continuation: Callable[[Any], Any], details: Any) -> Any:
        if details.method == _HEALTH_CHECK:
            return continuation(details)
        header = dict(details.invocation_metadata).get("authorization", "")
        if (grant := self._access.grant_of(header)) is None:
            problem = "the token is not in the access file" if header else "a token is needed"
            return refusal(grpc.StatusCode.UNAUTHENTICATED, problem)
        service = details.method.lstrip("/").partition("/")[0]
        role = _ROLES.get(service, "operator")
        if role not in grant.roles and not service.startswith("grpc."):
            return refusal(grpc.StatusCode.PERMISSION_DENIED, f"this needs the role {role}")
        _caller.set(grant)  # gRPC gives each call a context of its own
        return continuation(details)


def _is_loopback(address: str) -> bool:
    try:
        found = socket.getaddrinfo(*split_address(address), type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", error)
        raise OfframpError(f"cannot listen on {address}: {cause}") from None
    return all(ipaddress.ip_address(entry[4][0]).is_loopback for entry in found)


class Guard:
    """A server's credentials, read and checked."""

    def __init__(
        self,
        tls_cert: File | None = None,
        tls_key: File | None = None,
        access_file: File | None = None,
        insecure: bool = False,
    ) -> None:
        if (tls_cert is None) != (tls_key is None):
            raise UsageError("give --tls-cert and --tls-key together")
        if access_file is not None and tls_cert is None:
            raise UsageError("--access-file needs --tls-cert and --tls-key, to keep tokens secret")
        self._insecure = insecure
        self._files = tls_cert, tls_key, access_file
        self.certificate = (
            None
            if tls_cert is None or tls_key is None
            else Certificate(Path(tls_cert), Path(tls_key))
        )
        self.https = self.certificate.https if self.certificate else None
        self.access = None if access_file is None else AccessFile(Path(access_file))
        self.interceptors: list[grpc.ServerInterceptor] = (
            [_CheckToken(self.access)] if self.access else []
        )

    def check_replacement(self, new: "Guard") -> None:
        """Call it before `adopt`."""
        if self.certificate and new.certificate:
            self.certificate.check_replacement(new.certificate)

    def adopt(self, new: "Guard") -> list[str]:
        """Serve another guard's certificate and tokens, where both have them. It cannot fail.

        Returns a line for each that differed. Open connections keep the certificate that they had.
        """
        changes, self._files = [], new._files
        if self.certificate and new.certificate and self.certificate.adopt(new.certificate):
            changes.append("the certificate is new")
        if self.access and new.access and self.access.adopt(new.access):
            changes.append("the access file is new")
        return changes

    def reload(self) -> list[str]:
        """`adopt` what its files now hold. If any is bad it raises, and nothing changes."""
        self.check_replacement(new := Guard(*self._files))
        return self.adopt(new)

    def check_address(self, address: str) -> None:
        if not (self.access or self._insecure or _is_loopback(address)):
            raise UsageError(
                f"{address} is beyond loopback, where anyone could call it: give --tls-cert, "
                "--tls-key and --access-file, or else --insecure"
            )


NO_GUARD = Guard()
