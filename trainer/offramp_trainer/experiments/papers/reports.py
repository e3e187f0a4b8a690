"""Writes an experiment's folder: its report, its figures and its CSV files."""

import io
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from matplotlib.figure import Figure

from offramp.files import write_atomically
from offramp.output import note, print_table
from offramp_sim.evaluation.report import HtmlReport, plain_text
from offramp_trainer.experiments.papers import claims, plots
from offramp_trainer.experiments.papers.axes import ELIGIBILITY, FIXED, RATE, TERMINALS
from offramp_trainer.experiments.papers.budgets import Budget
from offramp_trainer.experiments.papers.claims import Parts
from offramp_trainer.experiments.papers.measures import Row
from offramp_trainer.experiments.papers.plots import both
from offramp_trainer.experiments.papers.series import Line
from offramp_trainer.experiments.papers.verdicts import Finding, convergence, late_change
from offramp_trainer.experiments.papers.words import NAMES
from offramp_trainer.experiments.tables import csv_text

Table = tuple[list[str], list[list[str]]]

_TITLES = {
    "arrival-rate": "RoSCo, Fig. 3: the arrival rate",
    "terminals": "RoSCo, Fig. 4: the number of terminals",
    "convergence": "RoSCo, Fig. 5: convergence",
    "mechanisms": "RoSCo, Fig. 6: the mask and priority service",
    "ablation": "RoSCo, Table 2: the ablations",
    "bilevel": "The bi-level paper, Figs. 2 to 4: training",
}
_AXES = {"arrival-rate": RATE, "terminals": TERMINALS, "mechanisms": ELIGIBILITY}
_MAIN = ("drop_rate", "mean_delay_s", "energy_j_per_task")
_HIGH = "high_priority_delay_s"
_POWERS = ("device_power_w", "server_power_w")
_SITE = ("load_cv", "local_share")
_BILEVEL_WINDOW = 100


def _figures(name: str, parts: Parts, budget: Budget) -> dict[str, Figure]:
    if name == "bilevel":
        rows = [("printed_reward", "cost"), *both(*_POWERS, "drop_rate"), _SITE]
        return {name: plots.episodes(parts["iot"], rows, _BILEVEL_WINDOW)}
    if name == "convergence":
        return {
            name: plots.returns(parts["fixed"], max(budget.episodes // 20, 1)),
            "after-training": plots.bars(parts["fixed"], both("return", "drop_rate")),
        }
    if name == "ablation":
        return {name: plots.bars(parts["fixed"], [*both(*_MAIN, _HIGH), _SITE])}
    if name == "mechanisms":
        rows = [("infeasible_share", "local_share"), *both("drop_rate")]
        return {
            "infeasible": plots.along(parts["axis"], rows, ELIGIBILITY.label),
            "high-priority": plots.bars(parts["fixed"], both(_HIGH)),
        }
    panels = {"drop-rate": both("drop_rate"), "other-figures": [*both(*_MAIN[1:]), _SITE]}
    return {k: plots.along(parts["axis"], rows, _AXES[name].label) for k, rows in panels.items()}


def _method(name: str, budget: Budget) -> str:
    if name == "bilevel":
        length = (
            f"Each learner trains for {budget.bilevel_episodes:,} episodes of 40 epochs on iot, "
            f"and its curves are running means of {_BILEVEL_WINDOW}. The table and the levels are "
            f"means of {budget.bilevel_test_episodes} other episodes a seed, without exploration."
        )
    else:
        length = (
            f"Each learner makes {budget.updates:,} updates, in {budget.episodes:,} episodes of "
            f"{budget.episode_slots} slots, where the paper has 1,000 of 200. It is then tested "
            f"for {budget.test_slots} slots at each point. Learners without priority service, and "
            "greedy (fifo), have fifo nodes; all other lines have preemptive ones."
        )
    return (
        f"Budget {budget.name}, {budget.seeds} seeds. {length} Figures as printed follow the "
        "paper's formulas at the moment of the decision; realised ones are what happened."
    )


def _finding(finding: Finding | None) -> list[str]:
    if not finding:
        return ["", ""]
    baseline = f" ({finding.baseline})" if finding.baseline else ""
    return [finding.change.text("+.1f") + baseline, finding.verdict]


def _claims(name: str, parts: Parts) -> Table:
    def claimed(change: float) -> str:
        return f"{change:+.1f}" if math.isfinite(change) else "higher" if change > 0 else "lower"

    header = ["comparison", "figure", "paper (%)", "as printed (%)", "verdict"]
    return [*header, "realised (%)", "realised verdict"], [
        [r.comparison, r.figure, claimed(r.claimed), *_finding(r.printed), *_finding(r.realised)]
        for r in claims.results(name, parts)
    ]


def _claim_rows(name: str, parts: Parts) -> Iterator[Row]:
    for result in claims.results(name, parts):
        row: Row = {"comparison": result.comparison, "figure": result.figure}
        row["claimed"] = "higher" if result.claimed > 0 else "lower"
        row["claimed_percent"] = result.claimed if math.isfinite(result.claimed) else None
        for form, finding in (("printed", result.printed), ("realised", result.realised)):
            if finding:
                row[f"{form}_percent"], row[f"{form}_half_width"] = finding.change
                row[f"{form}_verdict"], row[f"{form}_baseline"] = finding.verdict, finding.baseline
        yield row


def _summary(lines: Mapping[str, Line], keys: Sequence[str]) -> Table:
    columns = [column for pair in both(*keys) for column in pair] + ["load_cv"]

    def cell(line: Line, column: str) -> str:
        return NAMES[column.removeprefix("printed_")].spread(line.values(column).mean(axis=0))

    return ["line", *(plots.title(column, columns) for column in columns)], [
        [name, *(cell(line, column) for column in columns)] for name, line in lines.items()
    ]


def _training(lines: Mapping[str, Line]) -> Table:
    def row(name: str, line: Line) -> list[str]:
        settled = convergence(name, line)
        return [name, f"{line.updates:,}", late_change(name, line).text("+.1f"), settled]

    header = ["learner", "updates", "change in cost in the last quarter (%)", "converged"]
    return header, [row(name, line) for name, line in lines.items() if line.updates]


def _fallbacks(parts: Parts) -> Iterator[str]:
    """A policy that fails must not pass for the rule that answers in its place."""
    for lines in parts.values():
        for name, line in lines.items():
            if not line.updates and (share := line.values("fallback_share").mean()):
                yield f"{name} failed in {share:.1%} of its decisions, and a rule made those."


def _per_seed(name: str, parts: Parts) -> Iterator[Row]:
    for part, lines in parts.items():
        column = (_AXES[name] if part == "axis" else FIXED).column
        for title, line in lines.items():
            for row in line.rows:
                yield {"line": title} | {column if k == "point" else k: v for k, v in row.items()}


def _per_episode(parts: Parts) -> Iterator[Row]:
    for part, lines in parts.items():
        for title, line in lines.items():
            returns = [[{"printed_return": value} for value in own] for own in line.returns]
            for seed, rows in enumerate(line.episodes or returns):
                for episode, row in enumerate(rows, start=1):
                    yield {"part": part, "line": title, "seed": seed, "episode": episode} | row


def write(name: str, parts: Parts, budget: Budget, out: Path) -> None:
    report, (header, rows) = HtmlReport(_TITLES[name]), _claims(name, parts)
    write_atomically(out / "per-seed.csv", csv_text(list(_per_seed(name, parts))))
    write_atomically(out / "training.csv", csv_text(list(_per_episode(parts))))
    write_atomically(out / "claims.csv", csv_text(list(_claim_rows(name, parts))))
    report.paragraph(_method(name, budget))
    report.paragraph("Bands, bars and ± show the standard deviation over the seeds.")
    for warning in _fallbacks(parts):
        report.paragraph(warning)
        note(f"{name}: {warning}")
    with plain_text():
        for title, figure in _figures(name, parts, budget).items():
            report.figure(figure)
            picture = io.BytesIO()
            figure.savefig(picture, format="png", dpi=100, metadata={"Software": None})
            write_atomically(out / f"{title}.png", picture.getvalue())
    report.heading("The paper's claims")
    report.paragraph(
        "Changes are paired by seed, and here ± shows the 95% interval. A claim holds if its "
        "direction does. Only learners that have fully converged can refute one."
    )
    report.table(header, rows)
    keys = (*_POWERS, "drop_rate") if name == "bilevel" else (*_MAIN, _HIGH)
    for part, lines in parts.items():
        where = f"Means over the axis: {_AXES[name].label}" if part == "axis" else "After training"
        report.heading(where)
        report.table(*_summary(lines, keys))
        report.table(*_training(lines))
    report.write(out / "report.html")
    print(f"{_TITLES[name]} (budget {budget.name})")
    print_table(header, rows)
