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


def tenant(grant: Grant | None) -> str:
    """A token's first name. Without tokens it is empty, and each terminal is a tenant."""
    return grant.names[0] if grant and grant.names else ""


def check_node(grant: Grant | None, name: str) -> None:
    if grant:
        grant.check_name("node", name)
