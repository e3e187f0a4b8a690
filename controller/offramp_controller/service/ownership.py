"""Checks that a call names only its token's terminals and nodes. None means tokens are off."""

from offramp.access.grants import Grant
from offramp.v1.terminal_pb2 import DecideRequest, Reports


def check_reports(grant: Grant | None, reports: Reports) -> None:
    if grant and reports.reports:
        # A forged sender could use up the real one's sequence numbers, which drops its reports.
        grant.check_name("reports.sender", reports.sender)
        for terminal in {report.key.terminal for report in reports.reports}:
            grant.check_name("reports.key.terminal", terminal)


def check_requests(grant: Grant | None, *requests: DecideRequest) -> None:
    if grant:
        for request in requests:
            grant.check_name("terminal", request.terminal)
            check_reports(grant, request.reports)


def check_node(grant: Grant | None, name: str) -> None:
    if grant:
        grant.check_name("node", name)
