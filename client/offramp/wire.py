"""What the protocol allows, so that terminals and agents never send what would be refused."""

import ipaddress
import re
from collections.abc import Sequence

from offramp.errors import UsageError

DEFAULT_TARGET = "127.0.0.1:50051"
MAX_MESSAGE_BYTES = 32 * 2**20
MAX_PAYLOAD_BYTES = MAX_MESSAGE_BYTES - 2**12  # leaves room for the rest of its message
MAX_NAME_CHARACTERS = 128
MAX_CORES = 4096
MAX_TASKS_PER_NODE = 1024
MAX_DEADLINE_S = 86_400.0
MAX_STEPS = 64  # of a pipeline
MAX_PARAMETERS = 16  # of a task
MAX_PARAMETER_CHARACTERS = 4096  # of one that is text
MAX_REACHED_NODES = 512  # that a terminal names; each request of a batch lists them
NO_NODE = "(none)"  # a link to it, with a rate of 0, says that a terminal reaches no node
MIN_AMOUNT, MAX_AMOUNT = 1e-9, 1e18  # the range of any amount that must be above zero
TURNAROUND_S = 0.004  # allowed from the end of a reply until the next task reaches its server
REQUEST_ID_HEADER = "Offramp-Request-Id"

_TRACEPARENT = re.compile(
    r"(?!ff)(?!00.{53}-)[0-9a-f]{2}-(?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}"
    r"(-[!-~]{0,256})?"
)


def request_id(incarnation: int, task_id: str) -> str:
    """What names a task to people: in results, errors, servers' logs and the decision log."""
    return f"{incarnation:016x}-{task_id}"


def is_traceparent(value: str) -> bool:
    """Whether it is valid by W3C Trace Context. Only versions after 00 may have more fields."""
    return _TRACEPARENT.fullmatch(value) is not None


def is_utf8(text: str) -> bool:
    return text.encode(errors="replace").decode() == text


def is_ip_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host.strip("[]"))
    except ValueError:
        return False
    return True


def check_brackets(address: str) -> None:
    """In HOST:PORT or a URL, an IPv6 host without brackets cannot be told from its port."""
    both = address.split("://")[-1].partition("/")[0]
    for host in (both, both.rpartition(":")[0]):
        if ":" in host and not host.startswith("[") and is_ip_address(host):
            raise ValueError("an IPv6 address needs brackets, as in [::1]:8000")


def split_address(address: str) -> tuple[str, int]:
    check_brackets(address)
    host, _, port = address.rpartition(":")
    if not host or not port.isdecimal() or int(port) > 65535:
        raise ValueError("expected HOST:PORT")
    return host.strip("[]"), int(port)


def check_address(field: str, value: str) -> None:
    try:
        split_address(value if isinstance(value, str) else "")
    except ValueError as error:
        raise UsageError(f"{field}: {error}, found {value!r}") from None


def split_targets(target: str | Sequence[str]) -> list[str]:
    """A site's controllers in order, from a list of addresses or from one string with commas."""
    addresses = []
    for entry in target if isinstance(target, list | tuple) and target else [target]:
        if not isinstance(entry, str):
            raise UsageError(f"target: expected HOST:PORT, found {entry!r:.60}")
        addresses += [address.strip() for address in entry.split(",")]
    for address in addresses:
        check_address("target", address)
    return list(dict.fromkeys(addresses))


def check_name(field: str, value: str) -> None:
    if not isinstance(value, str) or not 0 < len(value) <= MAX_NAME_CHARACTERS:
        problem = f"expected 1 to {MAX_NAME_CHARACTERS} characters"
    elif not is_utf8(value):
        problem = "expected text that UTF-8 can hold"
    else:
        return
    raise UsageError(f"{field}: {problem}, found {value!r:.60}")


def check_number(
    field: str, value: float | None, low: float = MIN_AMOUNT, high: float = MAX_AMOUNT
) -> None:
    """None passes: it leaves an optional field unset."""
    try:
        if value is None or low <= value <= high:
            return
    except TypeError:
        pass
    raise UsageError(f"{field}: expected a number from {low:g} to {high:g}, found {value!r:.60}")


def check_count(field: str, value: int | None, high: int) -> None:
    if value is not None and not (isinstance(value, int) and 1 <= value <= high):
        raise UsageError(f"{field}: expected a whole number from 1 to {high}, found {value!r:.60}")


def as_payload(what: str, value: object) -> bytes:
    if not isinstance(value, bytes | bytearray | memoryview):
        raise UsageError(f"{what} must be bytes, found {type(value).__name__}")
    payload = bytes(value)
    if len(payload) > MAX_PAYLOAD_BYTES:
        raise UsageError(f"{what} has {len(payload):,} bytes; the limit is {MAX_PAYLOAD_BYTES:,}")
    return payload
