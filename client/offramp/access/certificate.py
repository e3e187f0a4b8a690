"""A server's certificate, which can be replaced while its ports stay open."""

import base64
import re
import ssl
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

import grpc

from offramp.errors import OfframpError
from offramp.files import read_bytes

_FIRST_CERTIFICATE = re.compile(rb"-----BEGIN [\w ]*CERTIFICATE-----([^-]+)")
# In DER, a sequence of two times (RFC 5280, 4.1.2.5). The standard library reads only a peer's.
_VALIDITY = re.compile(rb"\x30[\x1e-\x22][\x17\x18].\d{12,14}Z[\x17\x18].(\d{12}|\d{14})Z")


def _expiry(pem: bytes) -> datetime | None:
    """None if it cannot be found, which is no reason to refuse what OpenSSL has loaded."""
    with suppress(ValueError):
        first = _FIRST_CERTIFICATE.search(pem)
        if first and (validity := _VALIDITY.search(base64.b64decode(first[1]))):
            year = "%y" if len(validity[1]) == 12 else "%Y"
            return datetime.strptime(validity[1].decode(), f"{year}%m%d%H%M%S").replace(tzinfo=UTC)
    return None


def _tls_context(certificate: Path, key: Path) -> ssl.SSLContext:
    """Loading also validates the two files, for which gRPC gives no useful error."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(certificate, key, password="")
    except OSError:
        raise OfframpError(
            f"{certificate} and {key}: expected a certificate and its own private key, "
            "in PEM format and with no passphrase"
        ) from None
    return context


class Certificate:
    """Each handshake, by `https` or by `for_grpc`, shows the one that was last adopted."""

    def __init__(self, certificate: Path, key: Path) -> None:
        self._pair = read_bytes(key), read_bytes(certificate)
        self.https = self._current = _tls_context(certificate, key)
        if self._pair != (read_bytes(key), read_bytes(certificate)):
            raise OfframpError(f"{certificate} or {key} changed while it was read; try again")
        self.problem = ""  # that will make callers refuse it, as of when it was read
        if (expiry := _expiry(self._pair[1])) and expiry <= datetime.now(UTC):
            self.problem = f"the certificate {certificate} expired on {expiry:%Y-%m-%d %H:%M} UTC"

    def check_replacement(self, new: "Certificate") -> None:
        """One that is served already passes, so that it keeps no other change from applying."""
        if new.problem and new._pair != self._pair:
            raise OfframpError(new.problem)

    def adopt(self, new: "Certificate") -> bool:
        """Returns whether it differs."""
        if new._pair == self._pair:
            return False
        self._pair, self._current, self.problem = new._pair, new._current, new.problem
        self.https.sni_callback = self._use_current  # it runs even if the caller names no host
        return True

    def _use_current(self, connection: ssl.SSLSocket | ssl.SSLObject, *_: object) -> None:
        connection.context = self._current

    def for_grpc(self) -> grpc.ServerCredentials:
        """For one port."""
        served = self._pair

        def renewed() -> grpc.ServerCertificateConfiguration | None:
            nonlocal served
            if served is self._pair:
                return None
            served = self._pair
            return grpc.ssl_server_certificate_configuration([served])

        first = grpc.ssl_server_certificate_configuration([served])
        # None keeps the one in use, which the stubs do not know.
        return grpc.dynamic_ssl_server_credentials(first, renewed)  # type: ignore[arg-type]
