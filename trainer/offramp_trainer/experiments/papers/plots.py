"""The papers' figures, with the mean and the standard deviation of the seeds."""

from collections.abc import Callable, Mapping, Sequence
from itertools import cycle
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from offramp_controller.arrays import Array
from offramp_trainer.experiments.papers.labels import LABELS
from offramp_trainer.experiments.papers.plans import FIFO_GREEDY, PER_SLOT
from offramp_trainer.experiments.papers.series import Part

Style = dict[str, Any]
Draw = Callable[[Axes, str], None]  # one panel, from a figure's key

_STYLES: dict[str, Style] = {
    "dqn": {"color": "#e69f00", "marker": "v"},
    "ddqn": {"color": "#cc79a7", "marker": "^"},
    "ca-rl": {"color": "#009e73", "marker": "s"},
    "ps-rl": {"color": "#56b4e9", "marker": "D"},
    "rosco": {"color": "#d52b00", "marker": "o"},
    "bilevel-paper": {"color": "#d52b00"},
    "bilevel": {"color": "#009e73"},
    FIFO_GREEDY: {"color": "#8a8f98", "linestyle": "-."},
    "greedy": {"color": "#8a8f98", "linestyle": "--"},
    "lookahead": {"color": "#222222", "linestyle": ":"},
    "d3qn": {"color": "#0050b0", "linestyle": "--"},
}
_OTHERS = ("#7b3fbf", "#8c564b", "#9a9a00", "#00a0a0")


def _styles(part: Part, **changes: str) -> dict[str, Style]:
    others = ({"color": colour, "marker": "x"} for colour in cycle(_OTHERS))
    return {
        name: (_STYLES.get(name.removesuffix(PER_SLOT)) or next(others)) | changes for name in part
    }


def _band(axes: Axes, x: Sequence[float] | Array, values: Array, style: Style) -> None:
    """`values` is (seeds, len(x))."""
    mean, spread = values.mean(axis=0), values.std(axis=0, ddof=1)
    axes.plot(x, mean, markersize=4, **style)
    axes.fill_between(
        x, mean - spread, mean + spread, color=style["color"], alpha=0.15, linewidth=0
    )


def title(key: str, among: Sequence[str]) -> str:
    plain = key.removeprefix("printed_")
    form = ", as printed" if key != plain else ", realised" if f"printed_{key}" in among else ""
    text, unit, *_ = LABELS[plain]
    return f"{text} ({unit}){form}" if unit else text + form


def _shown(key: str, values: Array) -> Array:
    return LABELS[key.removeprefix("printed_")].factor * values


def _grid(
    rows: Sequence[tuple[str, str]], draw: Draw, x_label: str, height: float, share_y: bool
) -> Figure:
    figure = Figure(figsize=(10, 0.7 + height * len(rows)), layout="constrained")
    for pair, row in zip(rows, figure.subplots(len(rows), 2, squeeze=False), strict=True):
        if share_y and pair[0] == f"printed_{pair[1]}":
            row[1].sharey(row[0])
        for key, axes in zip(pair, row, strict=True):
            axes.set_title(title(key, pair), loc="left", fontsize=11)
            axes.set_xlabel(x_label)
            axes.spines[["top", "right"]].set_visible(False)
            draw(axes, key)
    return figure


def _legend(figure: Figure, styles: Mapping[str, Style]) -> Figure:
    handles = [Line2D([], [], markersize=4, **style) for style in styles.values()]
    figure.legend(handles, list(styles), loc="outside upper center", ncols=5, frameon=False)
    return figure


def paired(*keys: str) -> list[tuple[str, str]]:
    """Rows of panels, each with a figure by the paper's formula beside the realised one."""
    return [(f"printed_{key}", key) for key in keys]


def sweep(part: Part, rows: Sequence[tuple[str, str]], x_label: str) -> Figure:
    styles = _styles(part)

    def draw(axes: Axes, key: str) -> None:
        for name, series in part.items():
            if key in series.rows[0]:
                _band(axes, series.points, _shown(key, series.values(key).T), styles[name])
                axes.set_xticks(series.points)

    return _legend(_grid(rows, draw, x_label, 2.8, share_y=True), styles)


def bars(part: Part, rows: Sequence[tuple[str, str]]) -> Figure:
    styles = _styles(part)
    colours = [styles[name]["color"] if name in _STYLES else "#e8967f" for name in part]

    def draw(axes: Axes, key: str) -> None:
        values = _shown(key, np.array([series.values(key)[0] for series in part.values()]))
        spread = values.std(axis=1, ddof=1)
        drawn = axes.barh(list(part), values.mean(axis=1), xerr=spread, color=colours)
        axes.bar_label(drawn, fmt="%.3g", padding=3)
        axes.margins(x=0.15)
        axes.invert_yaxis()

    return _grid(rows, draw, "", 0.6 + 0.22 * len(part), share_y=False)


def running_mean(curve: Array, window: int) -> Array:
    """Over the last `window` episodes of (seeds, episodes), or as many as there are."""
    sums = np.cumsum(curve, axis=1)
    sums[:, window:] -= sums[:, :-window].copy()
    means: Array = sums / np.minimum(np.arange(1, curve.shape[1] + 1), window)
    return means


def _curve(axes: Axes, curve: Array, window: int, style: Style) -> None:
    _band(axes, np.arange(1, curve.shape[1] + 1), running_mean(curve, window), style)


def returns(part: Part, window: int) -> Figure:
    """Training curves for both discounts, with a horizontal line for each untrained policy."""
    styles = _styles(part, marker="")
    figure = Figure(figsize=(10, 4.6), layout="constrained")
    for per, axes in zip(("decision", "slot"), figure.subplots(1, 2, sharey=True), strict=True):
        axes.set_title(f"return a task as printed, discounted per {per}", loc="left", fontsize=11)
        axes.set_xlabel("episode")
        axes.spines[["top", "right"]].set_visible(False)
        for name, series in part.items():
            if not series.returns:
                axes.axhline(series.values("printed_return").mean(), **styles[name])
            elif name.endswith(PER_SLOT) == (per == "slot"):
                _curve(axes, np.array(series.returns), window, styles[name])
    return _legend(figure, {k: v for k, v in styles.items() if not k.endswith(PER_SLOT)})


def episodes(part: Part, rows: Sequence[tuple[str, str]], window: int) -> Figure:
    styles = _styles(part, marker="")

    def draw(axes: Axes, key: str) -> None:
        for name, series in part.items():
            if series.episodes:
                _curve(axes, series.curve(key), window, styles[name])
            else:
                axes.axhline(series.values(key).mean(), **styles[name])

    return _legend(_grid(rows, draw, "episode", 2.8, share_y=False), styles)
