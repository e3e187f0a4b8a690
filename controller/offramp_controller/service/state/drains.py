"""`state.json`: the drained nodes, and what has been spent when."""

from typing import Annotated

from pydantic import Field

from offramp_controller.service.daemon import Daemon
from offramp_controller.service.state.folder import Content
from offramp_controller.settings import Model, Name, NonNegative

NAME = "state.json"


class File(Model):
    drained: list[Name]
    # Seconds since the epoch, and an amount:
    spending: Annotated[
        list[tuple[NonNegative, Annotated[float, Field(ge=0, le=1e60)]]], Field(max_length=1024)
    ]


def revision(daemon: Daemon) -> object:
    """It changes when the host's clock is set too, since the stored times are by that clock."""
    minute = daemon.origin_s() // 60
    with daemon.locked() as (frontend, _):
        return frontend.site.nodes.drained(), frontend.site.spending.total, minute


def content(daemon: Daemon) -> Content:
    with daemon.locked() as (frontend, _):
        drained, charges = frontend.site.nodes.drained(), frontend.site.spending.charges()
    origin_s = daemon.origin_s()
    spending = [(max(origin_s + at_s, 0.0), spent) for at_s, spent in charges if spent > 0.0]
    return {"drained": drained, "spending": spending}


def restore(daemon: Daemon, file: File) -> None:
    """If the clock has been put back, all charges move back until the latest is now."""
    origin_s, latest_s = daemon.origin_s(), max((at_s for at_s, _ in file.spending), default=0.0)
    with daemon.locked() as (frontend, now_s):
        frontend.site.nodes.restore_drains(file.drained)
        origin_s = max(origin_s, latest_s - now_s)
        charges = [(min(at_s - origin_s, now_s), spent) for at_s, spent in file.spending]
        frontend.site.spending.restore(charges)
