"""A server's certificate, which can be replaced while its ports stay open."""

import ssl
from pathlib import Path

import grpc

from offramp.errors import OfframpError
from offramp.files import read_bytes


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

    def adopt(self, new: "Certificate") -> bool:
        """Returns whether it differs."""
        if new._pair == self._pair:
            return False
        self._pair, self._current = new._pair, new._current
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
