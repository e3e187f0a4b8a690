"""Where a task's time went."""

import re
from dataclasses import dataclass

_QUOTED = re.compile(r'"(?:[^"\\]|\\.)*"')
_DURATION = re.compile(r";\s*dur\s*=\s*(\d+\.?\d*(?:e[-+]?\d+)?)\s*(?:;|$)")
_LONGEST_HEADER = 4096


def _sum(first_s: float | None, second_s: float | None) -> float | None:
    return second_s if first_s is None else first_s + (second_s or 0.0)


@dataclass(frozen=True, slots=True)
class Timing:
    """A part is None if the terminal knows nothing of it."""

    deciding_s: float | None = None  # asking the controller
    waiting_s: float | None = None  # in the controller, in a queue, and at places given up
    transfer_s: float | None = None  # on the link, both ways
    running_s: float | None = None

    def __add__(self, other: "Timing") -> "Timing":
        return Timing(
            _sum(self.deciding_s, other.deciding_s),
            _sum(self.waiting_s, other.waiting_s),
            _sum(self.transfer_s, other.transfer_s),
            _sum(self.running_s, other.running_s),
        )


UNKNOWN = Timing()


def of_http_call(took_s: float, server_timing: str = "") -> Timing:
    """By the reply's Server-Timing header, if any. What the server does not claim is transfer.

    `waiting` or `queue` is the wait. The run is `running`, or the rest of `total`, or the sum of
    the other metrics.
    """
    metrics_s: dict[str, float] = {}
    for metric in _QUOTED.sub("", server_timing[:_LONGEST_HEADER].lower()).split(","):
        if duration := _DURATION.search(metric):
            name = metric.partition(";")[0].strip()
            metrics_s[name] = metrics_s.get(name, 0.0) + float(duration[1]) / 1e3
    if not metrics_s:
        return Timing(running_s=took_s)
    waiting_s = min(metrics_s.pop("waiting", metrics_s.pop("queue", 0.0)), took_s)
    left_s = took_s - waiting_s
    if not metrics_s:
        return Timing(waiting_s=waiting_s, running_s=left_s)
    others_s = metrics_s["total"] - waiting_s if "total" in metrics_s else sum(metrics_s.values())
    running_s = min(max(metrics_s.get("running", others_s), 0.0), left_s)
    return Timing(None, waiting_s, left_s - running_s, running_s)
