"""`offramp status --watch`: a site's nodes and its recent drop rate, refreshed in place."""

import os
import signal
import sys
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from time import monotonic, sleep, strftime
from typing import NamedTuple

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Column, Table
from rich.text import Text

from offramp import words
from offramp.errors import AccessDenied, OfframpError, UsageError
from offramp.output import printable
from offramp.v1.operator_pb2 import NodeStatus, StatusResponse

_RECENT_S = 30.0


class _Sample(NamedTuple):
    at_s: float
    outcomes: Counter[str]


@dataclass(frozen=True)
class _Reading:
    status: StatusResponse
    recent: Counter[str]  # outcomes
    span_s: float  # that `recent` covers


def _outcomes(status: StatusResponse) -> Counter[str]:
    return Counter({field.name: count for field, count in status.outcomes.ListFields()})


class _History:
    """Turns a daemon's totals into recent counts. A restart of the daemon clears the history."""

    def __init__(self) -> None:
        self._epoch = ""
        self._samples: deque[_Sample] = deque()

    def add(self, status: StatusResponse, now_s: float) -> _Reading:
        if status.epoch != self._epoch:
            self._epoch = status.epoch
            self._samples.clear()
        self._samples.append(_Sample(now_s, _outcomes(status)))
        while len(self._samples) > 2 and self._samples[1].at_s <= now_s - _RECENT_S:
            self._samples.popleft()
        first, last = self._samples[0], self._samples[-1]
        return _Reading(status, last.outcomes - first.outcomes, last.at_s - first.at_s)


def _readings(fetch: Callable[[], StatusResponse], interval_s: float) -> Iterator[_Reading | str]:
    """Yields a reading at each interval, or the error message if the daemon gives none."""
    history = _History()
    while True:
        try:
            yield history.add(fetch(), monotonic())
        except (AccessDenied, UsageError):
            raise  # retrying cannot fix these
        except OfframpError as error:
            yield printable(str(error))
        sleep(interval_s)


def _rates_text(outcomes: Counter[str]) -> str:
    def share(part: int, whole: int) -> str:
        return f"{part / whole:.3f}" if whole else "-"

    reported = outcomes.total() - outcomes["unreported"]
    return (
        f"drop rate {share(reported - outcomes['on_time'], reported)}, "
        f"unreported share {share(outcomes['unreported'], outcomes.total())}, "
        f"of {outcomes.total():,} tasks"
    )


def _recent_text(reading: _Reading) -> str:
    return f"Last {reading.span_s:.0f} s: {_rates_text(reading.recent)}"


def node_state(node: NodeStatus) -> str:
    """`ready`, or why it takes no tasks; and the services for which it is set aside."""
    state = [words.MASK_REASONS.get(node.masked, "masked")] if node.masked else []
    if node.set_aside:
        state.append(f"set aside for {' '.join(node.set_aside)}")
    return "; ".join(state) or "ready"


def spending_text(status: StatusResponse) -> str:
    """Empty for a site with no price and no budget."""
    spent = f"Spent {status.spent:,.6g} since the start"
    if status.HasField("budget_left"):
        return f"{spent}, with {status.budget_left:,.6g} of the budget left"
    if status.spent or any(node.node.price_per_s for node in status.nodes):
        return f"{spent}, with no budget"
    return ""


def _round_trip(node: NodeStatus) -> str:
    return f"{node.latency_s * 1e3:,.1f} ms" if node.latency_s else ""


def _price(node: NodeStatus) -> str:
    return f"{node.node.price_per_s:g}/s" if node.node.price_per_s else ""


def distance_and_price(nodes: Sequence[NodeStatus]) -> dict[str, Callable[[NodeStatus], str]]:
    """The columns, by heading, that apply to some node."""
    columns = {"round trip": _round_trip, "price": _price}
    return {heading: cell for heading, cell in columns.items() if any(map(cell, nodes))}


def _is_ready(node: NodeStatus) -> bool:
    return not (node.masked or node.set_aside)


def _as_line(reading: _Reading | str) -> str:
    if isinstance(reading, str):
        return reading
    nodes = ", ".join(
        f"{node.node.name} {node.load_ratio:.2f}"
        + ("" if _is_ready(node) else f" ({node_state(node)})")
        for node in reading.status.nodes
    )
    load = f"load CV {reading.status.load_cv:.2f}; {nodes or 'no nodes'}"
    parts = _recent_text(reading), load, spending_text(reading.status)
    return printable("; ".join(filter(None, parts)))


def _line(text: str, style: str = "") -> Text:
    return Text(printable(text), style, no_wrap=True, overflow="ellipsis")


def _node_table(nodes: list[NodeStatus], console: Console) -> Table:
    block, full = "#" if console.options.ascii_only else "█", console.width // 5
    extra = distance_and_price(nodes)
    table = Table(
        Column("node", max_width=console.width // 3),
        Column("state", max_width=console.width // 3),
        *(Column(heading, justify="right") for heading in extra),
        Column("tasks", justify="right"),
        Column("load", justify="right"),
        Column(""),
        box=None,
        pad_edge=False,
    )
    for node in nodes:
        table.add_row(
            _line(node.node.name),
            _line(node_state(node), "" if _is_ready(node) else "red"),
            *(cell(node) for cell in extra.values()),
            f"{node.tasks:,}",
            f"{node.load_ratio:.2f}",
            _line(block * round(full * min(node.load_ratio, 1.0)), "cyan"),
        )
    return table


def _as_screen(reading: _Reading | str, target: str, console: Console) -> RenderableType:
    title = _line(f"{target} at {strftime('%H:%M:%S')}. Ctrl-C ends.", "dim")
    if isinstance(reading, str):
        return Group(title, Text(f"Still trying: {reading}", "red"))
    status, nodes = reading.status, list(reading.status.nodes)
    parts: list[RenderableType] = [
        title,
        _line(f"Policy {status.policy}, revision {status.policy_revision}"),
        _line(_recent_text(reading), "bold"),
        _line(f"In all: {_rates_text(_outcomes(status))}; {status.fallbacks:,} fallbacks"),
        _line(f"Load CV {status.load_cv:.2f}, {status.open_tasks:,} open tasks"),
        *([_line(spending)] if (spending := spending_text(status)) else []),
        "",
    ]
    room = max(console.height - len(parts) - 2, 1)  # less the table's header and a last line
    if len(nodes) > room:
        nodes.sort(key=lambda node: (_is_ready(node), -node.load_ratio))
    parts.append(_node_table(nodes[:room], console) if nodes else "No nodes.")
    if len(nodes) > room:
        parts.append(_line(f"and {len(nodes) - room:,} more; masked and busy ones are first"))
    return Group(*parts)


def _show(readings: Iterator[_Reading | str], target: str) -> None:
    console = Console()
    if sys.stdout.isatty() and not console.is_dumb_terminal:
        with Live(console=console, screen=True, auto_refresh=False) as live:
            for reading in readings:
                live.update(_as_screen(reading, target, console), refresh=True)
    else:
        for reading in readings:
            print(strftime("%Y-%m-%dT%H:%M:%S%z"), _as_line(reading), flush=True)


def watch_status(fetch: Callable[[], StatusResponse], target: str, interval_s: float) -> None:
    """Runs until Ctrl-C, SIGTERM or a closed pipe. Without a TTY, each reading is one line."""
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)  # to restore the screen
    try:
        _show(_readings(fetch, interval_s), target)
    except KeyboardInterrupt:
        pass
    except BrokenPipeError:  # or Python would complain as it flushes on the way out
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    finally:
        signal.signal(signal.SIGTERM, before)
