"""Draws the share of requests that each proxy lost, against the load."""

import io
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from offramp.files import write_atomically
from versus.gateway.cases import CASES, CLASSES, NGINX, OFFRAMP, PLAIN
from versus.gateway.results import Result

_PANELS = {"mixed": "Small and large requests", "uniform": "Requests all alike"}
_LINES = {  # label, colour, style
    NGINX: ("nginx", "#999999", ":s"),
    PLAIN: ("HAProxy, tuned", "#d55e00", "--^"),
    CLASSES: ("HAProxy, tuned with priority classes", "#e69f00", "-.v"),
    OFFRAMP: ("Offramp, default settings", "#0072b2", "-o"),
}


def draw(results: dict[str, Result], path: Path) -> Figure:
    figure = Figure(figsize=(8, 3.2), layout="constrained")
    row = figure.subplots(1, len(_PANELS), sharey=True)
    for axes, (work, title) in zip(row, _PANELS.items(), strict=True):
        by_load = {CASES[n].load_percent: r for n, r in results.items() if CASES[n].work == work}
        for kind, (label, colour, style) in _LINES.items():
            if loads := sorted(load for load, result in by_load.items() if kind in result):
                losses = [by_load[load][kind][0]["loss"] for load in loads]
                axes.plot(loads, losses, style, color=colour, label=label, clip_on=False)
        axes.set(title=title, xlabel="Load (% of the servers' capacity)", xticks=sorted(by_load))
        axes.spines[["top", "right"]].set_visible(False)
    row[0].set(ylabel="Requests lost", ylim=(0, None))
    row[0].yaxis.set_major_formatter(PercentFormatter(1.0, decimals=0))
    row[0].legend(frameon=False, fontsize="small", reverse=True)
    picture = io.BytesIO()
    figure.savefig(picture, dpi=110)
    write_atomically(path, picture.getvalue())
    return figure
