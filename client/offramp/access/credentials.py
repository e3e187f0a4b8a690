"""A client's credentials: the certificate authority that it trusts, and its token."""

import functools
import re
import ssl
from os import PathLike
from pathlib import Path
from typing import Any

import grpc

from offramp.errors import OfframpError
from offramp.files import read_bytes, text_encoding

File = str | PathLike[str]


def _read_authority(path: Path) -> bytes:
    content = read_bytes(path)
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(path)
    except OSError:
        raise OfframpError(f"{path}: expected a certificate in PEM format") from None
    return content


def _read_token(path: Path) -> str:
    content = read_bytes(path)
    token = content.decode(text_encoding(content), errors="replace").strip()
    if not re.fullmatch(r"[A-Za-z0-9._~+/=-]{16,512}", token):
        raise OfframpError(
            f"{path}: expected only a token, of 16 to 512 letters, digits or ._~+/=-; "
            "make one with `offramp token`"
        )
    return token


class _AddToken(grpc.UnaryUnaryClientInterceptor, grpc.StreamStreamClientInterceptor):
    """Adds the token to each call. gRPC's call credentials would start a thread for each."""

    def __init__(self, token: str) -> None:
        self._header = "authorization", f"Bearer {token}"

    def _with_token(self, details: Any) -> Any:
        return details._replace(metadata=(*(details.metadata or ()), self._header))

    def intercept_unary_unary(self, continuation: Any, details: Any, request: Any) -> Any:
        return continuation(self._with_token(details), request)

    def intercept_stream_stream(self, continuation: Any, details: Any, requests: Any) -> Any:
        return continuation(self._with_token(details), requests)


class Credentials:
    """Either file turns TLS on, so a token never travels in the clear.

    With a token and no `tls_ca`, the public authorities are trusted.
    """

    def __init__(self, tls_ca: File | None = None, token_file: File | None = None) -> None:
        self.bearer = None if token_file is None else _AddToken(_read_token(Path(token_file)))
        authority = None if tls_ca is None else _read_authority(Path(tls_ca))
        self.tls = grpc.ssl_channel_credentials(authority) if authority or self.bearer else None
        self.authority = authority

    @functools.cached_property
    def https(self) -> ssl.SSLContext:
        """For `https://` servers, which may be signed by `tls_ca` or by a public authority.

        From Python 3.13, the authority's certificate must state its key usage.
        """
        context = ssl.create_default_context()
        context.set_alpn_protocols(["http/1.1"])
        if self.authority:
            context.load_verify_locations(cadata=self.authority.decode("ascii", errors="ignore"))
        return context


NO_CREDENTIALS = Credentials()
