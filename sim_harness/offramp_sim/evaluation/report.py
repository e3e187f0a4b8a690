"""A report as one self-contained HTML file. All text is escaped."""

import io
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from html import escape
from itertools import cycle
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from offramp.files import write_atomically
from offramp_controller.arrays import Array

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1c2430; max-width: 72rem; margin: 2rem auto;
       padding: 0 1rem }
table { border-collapse: collapse; margin: 1rem 0; font-variant-numeric: tabular-nums }
th, td { padding: .3rem .7rem; border-bottom: 1px solid #d5dae1; text-align: right }
td { white-space: nowrap }
table { font-size: .875rem }
th:first-child, td:first-child { text-align: left }
svg { max-width: 100%; height: auto }
div { overflow-x: auto }
h2 { margin-top: 2.5rem }
p, li, aside { max-width: 48rem }
header, aside { padding: .25rem 1rem; border-left: 4px solid #1f6feb; background: #f1f6fe }
header > p { font-size: 1.3rem; font-weight: 600; line-height: 1.3; max-width: none }
header ul { padding-left: 1.2rem }
aside { border-color: #bf8700; background: #fff8e6 }
aside p { margin: .5rem 0 }
figure { display: flex; flex-wrap: wrap; gap: 1rem; margin: 0 }
figure svg { flex: 1 1 22rem; min-width: 0 }
dl { display: grid; grid-template-columns: max-content 1fr; gap: .2rem 1rem; font-size: .875rem }
dt { font-weight: 600 }
dd { margin: 0 }
"""
_ACCENT, _PLAIN = "#1f6feb", "#9aa4b2"
# They differ by their dashes too, for print and for readers who cannot tell the colours apart.
_OTHER_LINES = (
    *(("#8c96a3", ":"), ("#8250df", "-."), ("#1a7f37", "--")),
    *(("#d1700a", "-"), ("#a40e26", (0, (1, 1)))),
)


class LineChart(NamedTuple):
    title: str
    series: Mapping[str, Array]  # by label
    percent: bool = False


def plain_text() -> AbstractContextManager[None]:
    """Settings under which matplotlib parses no label as TeX, and writes reproducible SVG."""
    import matplotlib

    return matplotlib.rc_context({"text.parse_math": False, "svg.hashsalt": "offramp"})


class HtmlReport:
    def __init__(self, title: str) -> None:
        self._title = escape(title)
        self._parts = [f"<h1>{self._title}</h1>"]

    def heading(self, text: str) -> None:
        self._parts.append(f"<h2>{escape(text)}</h2>")

    def paragraph(self, text: str) -> None:
        self._parts.append(f"<p>{escape(text)}</p>")

    def conclusion(self, headline: str, findings: Iterable[str]) -> None:
        items = "".join(f"<li>{escape(finding)}</li>" for finding in findings)
        self._parts.append(f"<header><p>{escape(headline)}</p><ul>{items}</ul></header>")

    def aside(self, question: str, answer: str) -> None:
        self._parts.append(f"<aside><p><b>{escape(question)}</b> {escape(answer)}</p></aside>")

    def terms(self, meanings: Mapping[str, str]) -> None:
        pairs = (
            f"<dt>{escape(term)}</dt><dd>{escape(text)}</dd>" for term, text in meanings.items()
        )
        self._parts.append(f"<dl>{''.join(pairs)}</dl>")

    def table(self, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
        def line(cells: Sequence[str], tag: str) -> str:
            return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"

        body = "\n".join(line(row, "td") for row in rows)
        self._parts.append(f"<div><table>{line(header, 'th')}\n{body}</table></div>")

    def bars(
        self,
        panels: Mapping[str, Mapping[str, float]],
        accented: Iterable[str],
        half_widths: Sequence[float] | None = None,
    ) -> None:
        """Bar charts side by side, by title. Each has a value for the same labels."""
        from matplotlib.figure import Figure

        labels, accented = list(next(iter(panels.values()))), set(accented)
        colours = [_ACCENT if label in accented else _PLAIN for label in labels]
        with plain_text():
            figure = Figure(figsize=(9, 0.8 + 0.3 * len(labels)), layout="constrained")
            row = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
            for axes, (title, values) in zip(row, panels.items(), strict=True):
                bars = axes.barh(labels, list(values.values()), color=colours, xerr=half_widths)
                axes.bar_label(bars, fmt="%.3g", padding=3)
                axes.set_title(title, loc="left")
                axes.margins(x=0.18, y=0.02)
                axes.spines[["top", "right"]].set_visible(False)
            row[0].invert_yaxis()
            self.figure(figure)

    def lines(self, times_s: Array, charts: Iterable[LineChart], accented: str) -> None:
        """Charts over time: side by side, or on a narrow screen one above the other."""
        from matplotlib.figure import Figure
        from matplotlib.ticker import PercentFormatter

        self._parts.append("<figure>")
        for chart in charts:
            with plain_text():
                figure = Figure(figsize=(5.2, 3.3), layout="constrained")
                axes, styles = figure.subplots(), cycle(_OTHER_LINES)
                for label, values in chart.series.items():
                    colour, dashes = (_ACCENT, "-") if label == accented else next(styles)
                    width = 2.8 if label == accented else 1.4
                    axes.plot(times_s, values, ls=dashes, color=colour, lw=width, label=label)
                    axes.lines[-1].set(clip_on=False, zorder=3)  # or the axis hides a line at 0
                axes.set_title(chart.title, loc="left")
                axes.set_xlabel("time (s)")
                axes.set_xlim(left=0)
                axes.set_ylim(bottom=0)
                if chart.percent:
                    axes.yaxis.set_major_formatter(PercentFormatter(1.0))
                axes.grid(axis="y", color="#e6e9ee")
                axes.spines[["top", "right"]].set_visible(False)
                figure.legend(loc="outside lower center", ncols=3, frameon=False, reverse=True)
                self.figure(figure)
        self._parts.append("</figure>")

    def figure(self, figure: "Figure") -> None:
        """Add a figure that was drawn under `plain_text`."""
        svg = io.StringIO()
        with plain_text():
            figure.savefig(svg, format="svg", metadata={"Date": None})
        self._parts.append("<svg" + svg.getvalue().partition("<svg")[2])

    def write(self, path: Path) -> None:
        head = (
            '<meta charset="utf-8"><meta name="viewport" content="width=device-width">'
            f"<title>{self._title}</title><style>{_STYLE}</style>"
        )
        body = "\n".join(self._parts)
        write_atomically(path, f'<!doctype html>\n<html lang="en">{head}\n{body}\n</html>\n')
