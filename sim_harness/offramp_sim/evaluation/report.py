"""A report as one self-contained HTML file. All text is escaped."""

import io
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING

from offramp.files import write_atomically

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
"""
_ACCENT, _PLAIN = "#1f6feb", "#9aa4b2"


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
