"""A server's credentials, as the headers to send it. No error quotes the file."""

import re
from pathlib import Path

from offramp.errors import OfframpError
from offramp.files import read_bytes, text_encoding
from offramp_controller.gateway import limits
from offramp_controller.gateway.headers import is_set_by_the_gateway
from offramp_controller.service.config import Config

_HEADER = re.compile(r"([A-Za-z0-9_-]+):[ \t]+([!-~][ -~]*)")


def _read(path: Path) -> dict[str, str]:
    content = read_bytes(path)
    text = content.decode(text_encoding(content), errors="replace").strip()
    if re.fullmatch(r"[!-~]+", text):
        text = f"Authorization: Bearer {text}"
    headers = {}
    for number, line in enumerate(text.splitlines() or [""], 1):
        found = _HEADER.fullmatch(line.strip())
        if not found or len(line) > limits.LINE_BYTES or is_set_by_the_gateway(found[1]):
            raise OfframpError(
                f"{path}, line {number}: expected a bearer token alone in the file, "
                "or a header on each line, as in `X-Api-Key: SECRET`"
            )
        headers[found[1]] = found[2]
    return headers


def headers_by_node(config: Config) -> dict[str, dict[str, str]]:
    return {
        node.name: _read(node.credentials_file) if node.credentials_file else {}
        for node in config.nodes
    }
