"""What the columns mean in the logs of well-known programs, by their manuals."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from offramp_sim.traces.tables.table import column_key


class Program(NamedTuple):
    name: str
    signs: Sequence[str]  # it is known by all the columns in any one of these
    columns: Mapping[str, str]  # by field, the best first; `-` forbids any other
    units: Mapping[str, str] = {}  # by column
    unanswered: Mapping[str, str] = {}  # by column, a pattern of requests that no server answered
    lists_attempts: bool = False  # a cell has a value for each server that was tried
    whole_time: str = ""  # the column that runs to the reply's end, if the best one does not
    is_server: bool = True  # its log is an access log

    def specs(self, field: str) -> list[str]:
        return [spec.strip("-") for spec in self.columns.get(field, "").split()]

    def unit(self, column: str) -> str:
        return {column_key(name): u for name, u in self.units.items()}.get(column_key(column), "")


_PATHS = "request_uri:path uri:path path:path request:path"

_PROGRAMS = [
    Program(
        "JMeter",
        ["timeStamp elapsed label"],
        {"time": "timeStamp", "size": "sentBytes -", "run_time": "elapsed", "service": "label"},
        {"elapsed": "ms", "Latency": "ms", "sentBytes": "B"},
        {"responseCode": "Non HTTP.*"},
        is_server=False,
    ),
    Program(
        "HAProxy",
        ["request_date backend_server Tr"],
        {
            "time": "request_date",
            "run_time": "Tr",
            "service": "request:path",
            "terminal": "client_ip",
            "node": "backend_server",
        },
        {"Tw": "ms", "Tr": "ms", "Ta": "ms"},
        {"Tr": "-1", "server": "<.*>"},
        whole_time="Ta",
    ),
    Program(
        "Envoy",
        ["start_time bytes_received upstream_host", "start_time duration response_flags"],
        {
            "time": "start_time",
            "size": "bytes_received",
            "run_time": "upstream_service_time x_envoy_upstream_service_time duration",
            "service": _PATHS,
            "node": "upstream_host",
        },
        dict.fromkeys(["duration", "upstream_service_time", "x_envoy_upstream_service_time"], "ms")
        | {"bytes_received": "B"},
        dict.fromkeys(["upstream_service_time", "x_envoy_upstream_service_time"], "-?"),
        whole_time="duration",
    ),
    Program(
        "Caddy",
        ["ts request.uri duration"],
        {
            "end": "ts",
            "size": "bytes_read -",
            "run_time": "duration",
            "service": "request.uri:path",
            "terminal": "request.client_ip request.remote_ip",
        },
        {"duration": "s", "bytes_read": "B"},
        {"status": "0|499|502|504"},
    ),
    Program(
        "nginx",
        [
            *("upstream_response_time", "upstream_addr", "remote_addr request_time"),
            *("time_local rt", "time_local urt"),
        ],
        {
            "end": "msec time_iso8601 time_local",
            "size": "request_length",
            "run_time": "upstream_response_time urt request_time rt",
            "service": _PATHS,
            "terminal": "remote_addr",
            "node": "upstream_addr ua upstream",
        },
        dict.fromkeys(["upstream_response_time", "urt", "request_time", "rt"], "s")
        | {"request_length": "B"},
        {"upstream_response_time": "(.* )?-?", "urt": "(.* )?-?", "status": "499|502|504"},
        lists_attempts=True,
    ),
    Program(
        "nginx or Apache",
        ["time_local remote_addr"],
        {"time": "time_local", "service": _PATHS, "terminal": "remote_addr"},
        lists_attempts=True,
    ),
]


def find_program(header: Sequence[str]) -> Program | None:
    keys = set(map(column_key, header))
    for program in _PROGRAMS:
        if any(keys >= set(map(column_key, sign.split())) for sign in program.signs):
            return program
    return None
