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
    with daemon.locked() as (frontend, _):
        return frontend.site.nodes.drained(), frontend.site.spending.total


def content(daemon: Daemon) -> Content:
    with daemon.locked() as (frontend, _):
        drained, charges = frontend.site.nodes.drained(), frontend.site.spending.charges()
    origin_s = daemon.origin_s()
    spending = [(max(origin_s + at_s, 0.0), spent) for at_s, spent in charges if spent > 0.0]
    return {"drained": drained, "spending": spending}


def restore(daemon: Daemon, file: File) -> None:
    """If the clock has been put back, what seems to be in the future counts from now."""
    origin_s = daemon.origin_s()
    with daemon.locked() as (frontend, now_s):
        frontend.site.nodes.restore_drains(file.drained)
        charges = [(min(at_s - origin_s, now_s), spent) for at_s, spent in file.spending]
        frontend.site.spending.restore(charges)
