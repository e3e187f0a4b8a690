"""The text access logs of nginx, Apache, HAProxy and Envoy.

A line's parts become columns, named as the program's manual names them. What a site has appended
to the line follows: `KEY=VALUE` as the column KEY, and the rest as `extra_1`, `extra_2` and so on.
"""

import re
from collections.abc import Sequence
from pathlib import Path

from offramp_sim.traces.tables.database import Database, literal
from offramp_sim.traces.tables.table import Cell, Rows, Table, is_blank
from offramp_sim.traces.tables.text import Text

_QUOTED = r'(?:[^"\\]|\\.)*'
_REQUEST = rf'"(?P<request>[A-Z]+ (?:/|\w+://){_QUOTED})'
_ATTEMPTS = r"(?:, | : |\S)+"  # nginx lists a value for each server that it tried
_COMMON = (
    r"(?:.*? )??(?P<remote_addr>\S+) (?:-(?: \S+){1,4}?|\S+ \S+) "  # a user's name may have spaces
    r"\[(?P<time_local>(?:\d\d/\w{3}/\d{4}:|\d{4}-\d\d-\d\d[T ])[^\]]+)\] "
    rf'{_REQUEST}" (?P<status>\d{{3}}) (?P<bytes_sent>\S+)'
)
_AGENT = rf' "{_QUOTED}" "(?P<user_agent>{_QUOTED})"'
_REST = r"(?P<rest>(?:\s.*)?)"

# Python and DuckDB both run these, so they use only what RE2 has. The first that fits is taken.
_PATTERNS = [
    # ingress-nginx
    rf"{_COMMON}{_AGENT} (?P<request_length>\d+) (?P<request_time>[\d.]+) "
    rf"\[(?P<proxy_upstream_name>[^\]]*)\] \[[^\]]*\] (?P<upstream_addr>{_ATTEMPTS}) {_ATTEMPTS} "
    rf"(?P<upstream_response_time>{_ATTEMPTS}){_REST}",
    # The common and combined formats of nginx and Apache, after any virtual host or syslog prefix
    rf"{_COMMON}(?:{_AGENT})?{_REST}",
    # HAProxy's `option httplog`, after whatever syslog put first
    r"(?:.*? )??(?P<client_ip>\S+):\d+ \[(?P<request_date>\d\d/\w{3}/\d{4}:[^\]]+)\] "
    r"(?P<frontend>\S+) (?P<backend_server>(?P<backend>[^\s/]+)/(?P<server>\S+)) "
    r"-?\d+/(?P<Tw>-?\d+)/-?\d+/(?P<Tr>-?\d+)/\+?(?P<Ta>-?\d+) (?P<status>-?\d+) "
    rf'\+?(?P<bytes_sent>\d+) [^"]*{_REQUEST}"?{_REST}',
    # Envoy's default, and Istio's, which has three more values after the flags
    rf'\[(?P<start_time>\d{{4}}-[^\]]+)\] {_REQUEST}" (?P<response_code>\d+) \S+ '
    r'(?:\S+ \S+ "[^"]*" )?(?P<bytes_received>\d+) (?P<bytes_sent>\d+) (?P<duration>\d+|-) '
    r'(?P<upstream_service_time>\S+) "(?P<x_forwarded_for>[^"]*)" "(?P<user_agent>.*?)" "[^"]*" '
    rf'"(?P<authority>[^"]*)" "(?P<upstream_host>[^"]*)"{_REST}',
]
_VALUE = rf'(?:"{_QUOTED}"|, | : |\S)'
_KEY = r"[A-Za-z_][\w.-]*="
_LONGEST_LINE = 20_000  # of those that tell the format


def find_pattern(start: Sequence[str]) -> str | None:
    lines = [line[:_LONGEST_LINE].rstrip("\n") for line in start if "] " in line]
    fitting = (p for p in _PATTERNS if any(re.fullmatch(p, line) for line in lines))
    return next(fitting, None)


class AccessLog(Table):
    def __init__(self, path: Path, database: Database, text: Text, pattern: str) -> None:
        super().__init__(path, database)
        self._pattern, self._parts = pattern, list(re.compile(pattern).groupindex)
        self._cells = {name: f"parts.{name}" for name in self._parts[:-1]}
        for line in text.start:
            if parts := re.fullmatch(pattern, line[:_LONGEST_LINE].rstrip("\n")):
                self._add_extras(parts["rest"])
        self.header = list(self._cells)
        self._lines = self.read_lines(text.copy(database.folder / "log.txt"))

    def _add_extras(self, rest: str) -> None:
        values = f"regexp_extract_all(parts.rest, {literal(_VALUE + '+')})"
        plain = f"list_filter({values}, lambda v: NOT regexp_matches(v, {literal('^' + _KEY)}))"
        count = 0
        for value in re.findall(f"{_VALUE}+", rest):
            if key := re.match(_KEY, value):
                keyed = f"list_filter({values}, lambda v: prefix(v, {literal(key[0])}))"
                name, cell = key[0][:-1], f"{keyed}[1][{len(key[0]) + 1}:]"
            else:
                count += 1
                name, cell = f"extra_{count}", f"{plain}[{count}]"
            self._cells.setdefault(name, f"trim({cell}, '\"')")

    def rows(self, positions: Sequence[int]) -> Rows:
        pattern, names = literal(f"^{self._pattern}$"), ", ".join(map(literal, self._parts))
        parts = f"regexp_extract(line, {pattern}, [{names}])"
        return Rows(
            f"(SELECT line, {parts} AS parts FROM {self._lines})",
            [Cell(self._cells[self.header[position]]) for position in positions],
            holds_data="parts.request <> ''",
            is_noted=f"parts.request = '' AND NOT {is_blank('line')}",
            what="lines that are not HTTP requests in the log's format",
        )
