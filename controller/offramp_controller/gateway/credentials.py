"""A server's credentials, as the headers to send it. No error quotes the file."""

import re
from collections.abc import Mapping
from pathlib import Path

from offramp.errors import OfframpError
from offramp.files import read_bytes, text_encoding
from offramp_controller.gateway import limits
from offramp_controller.gateway.headers import is_set_by_the_gateway
from offramp_controller.service.config import Config

_TOKEN = re.compile(r"(?:Bearer +)?([A-Za-z0-9._~+/-]+=*)")  # RFC 6750, section 2.1
_HEADER = re.compile(r"([A-Za-z0-9_-]+):[ \t]*([!-~][ -~]*)")
_SHORTEST_SECRET = 8  # a shorter value could stand in a reply by chance


def _read(path: Path) -> dict[str, str]:
    content = read_bytes(path)
    text = content.decode(text_encoding(content), errors="replace")
    numbered = enumerate(map(str.strip, text.splitlines()), 1)
    lines = {number: line for number, line in numbered if line and not line.startswith("#")}
    headers: dict[str, str] = {}
    for number, line in (lines or {1: ""}).items():
        if len(lines) == 1 and (token := _TOKEN.fullmatch(line)):
            line = f"Authorization: Bearer {token[1]}"
        found = _HEADER.fullmatch(line)
        if not found or len(line) > limits.LINE_BYTES:
            problem = "expected a bearer token alone, or headers such as `X-Api-Key: SECRET`"
        elif is_set_by_the_gateway(found[1]):
            problem = "the gateway sets or drops this header itself"
        elif found[1].lower() in map(str.lower, headers):
            problem = "this header is given twice"
        else:
            headers[found[1]] = found[2]
            continue
        raise OfframpError(f"{path}, line {number}: {problem}")
    return headers


def headers_by_node(config: Config) -> dict[str, dict[str, str]]:
    return {
        node.name: _read(node.credentials_file) if node.credentials_file else {}
        for node in config.nodes
    }


def secrets_in(headers: Mapping[str, str]) -> tuple[str, ...]:
    """Each value, without a scheme such as Bearer."""
    values = [
        value.split(maxsplit=1)[-1] if name.lower() == "authorization" else value
        for name, value in headers.items()
    ]
    return tuple(value for value in values if len(value) >= _SHORTEST_SECRET)


class Redactor:
    """Overwrites secrets in a body that comes in parts. The body keeps its length."""

    def __init__(self, secrets: tuple[str, ...]) -> None:
        self._secrets = [secret.encode() for secret in secrets]
        self._kept = b""  # since it may be the start of one

    def redact(self, part: bytes, is_last: bool) -> bytes:
        data = self._kept + part
        for secret in self._secrets:
            data = data.replace(secret, b"*" * len(secret))
        end = len(data) if is_last else max(len(data) - max(map(len, self._secrets)), 0)
        self._kept = data[end:]
        return data[:end]
