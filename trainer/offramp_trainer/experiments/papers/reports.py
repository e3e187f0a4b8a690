"""Writes an experiment's folder: its report, its figures and its CSV files."""

import io
import math
from collections.abc import Iterator, Sequence
from pathlib import Path

from matplotlib.figure import Figure

from offramp.files import write_atomically
from offramp.output import TextTable, note, print_table
from offramp_sim.evaluation.report import HtmlReport, plain_text
from offramp_trainer.experiments.papers import claims, plots
from offramp_trainer.experiments.papers.axes import ELIGIBILITY, FIXED, RATE, TERMINALS
from offramp_trainer.experiments.papers.budgets import Budget
from offramp_trainer.experiments.papers.claims import ClaimResult, Parts
from offramp_trainer.experiments.papers.labels import LABELS
from offramp_trainer.experiments.papers.measures import Row
from offramp_trainer.experiments.papers.plots import paired
from offramp_trainer.experiments.papers.series import Part, Series
from offramp_trainer.experiments.papers.verdicts import RULE, Finding
from offramp_trainer.experiments.tables import csv_text

_TITLES = {
    "arrival-rate": "RoSCo, Fig. 3: the arrival rate",
    "terminals": "RoSCo, Fig. 4: the number of terminals",
    "convergence": "RoSCo, Fig. 5: convergence",
    "mechanisms": "RoSCo, Fig. 6: the mask and priority service",
    "ablation": "RoSCo, Table 2: the ablations, and its two nearest baselines",
    "bilevel": "The bi-level paper, Figs. 2 to 4: training",
}
_AXES = {"arrival-rate": RATE, "terminals": TERMINALS, "mechanisms": ELIGIBILITY}
_MAIN = ("drop_rate", "mean_delay_s", "energy_j_per_task")
_HIGH = "high_priority_delay_s"
_POWERS = ("device_power_w", "server_power_w")
_LOAD = ("load_cv", "local_share")
_BILEVEL_WINDOW = 100


def _figures(name: str, parts: Parts, budget: Budget) -> dict[str, Figure]:
    if name == "bilevel":
        rows = [("printed_reward", "cost"), *paired(*_POWERS, "drop_rate"), _LOAD]
        return {name: plots.episodes(parts["iot"], rows, _BILEVEL_WINDOW)}
    if name == "convergence":
        return {
            name: plots.returns(parts["fixed"], max(budget.episodes // 20, 1)),
            "after-training": plots.bars(parts["fixed"], paired("return", "drop_rate")),
        }
    if name == "ablation":
        return {name: plots.bars(parts["fixed"], [*paired(*_MAIN, _HIGH), _LOAD])}
    if name == "mechanisms":
        rows = [("infeasible_share", "local_share"), *paired("drop_rate")]
        return {
            "infeasible": plots.sweep(parts["axis"], rows, ELIGIBILITY.label),
            "high-priority": plots.bars(parts["fixed"], paired(_HIGH)),
        }
    panels = {"drop-rate": paired("drop_rate"), "other-figures": [*paired(*_MAIN[1:]), _LOAD]}
    return {k: plots.sweep(parts["axis"], rows, _AXES[name].label) for k, rows in panels.items()}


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
            f"{budget.episode_slots} slots, where the paper has 1,000 of 200. Its figures are "
            f"means of snapshots from the last quarter of that: {budget.snapshots} for each seed, "
            f"tested for {budget.test_slots} slots at each point. Learners without priority "
            "service, and greedy (fifo), have fifo nodes; all other series have preemptive ones."
        )
    return (
        f"Budget {budget.name}, {budget.seeds} seeds. {length} Figures as printed follow the "
        "paper's formulas at the moment of the decision; realised ones are what happened."
    )


def _finding(finding: Finding | None) -> list[str]:
    if not finding:
        return ["", "", ""]
    baseline = f" ({finding.baseline})" if finding.baseline else ""
    return [finding.change.text("+.1f") + baseline, finding.trend.text("+.1f"), finding.verdict]


def _claims_table(results: Sequence[ClaimResult]) -> TextTable:
    def claimed(change: float) -> str:
        return f"{change:+.1f}" if math.isfinite(change) else "higher" if change > 0 else "lower"

    header = ["comparison", "figure", "paper (%)", "as printed (%)", "trend", "verdict"]
    return [*header, "realised (%)", "realised trend", "realised verdict"], [
        [r.comparison, r.figure, claimed(r.claimed), *_finding(r.printed), *_finding(r.realised)]
        for r in results
    ]


def _claim_rows(results: Sequence[ClaimResult]) -> Iterator[Row]:
    for result in results:
        row: Row = {"comparison": result.comparison, "figure": result.figure}
        row["claimed"] = "higher" if result.claimed > 0 else "lower"
        row["claimed_percent"] = result.claimed if math.isfinite(result.claimed) else None
        for form, finding in (("printed", result.printed), ("realised", result.realised)):
            if finding:
                row[f"{form}_percent"], row[f"{form}_half_width"] = finding.change
                row[f"{form}_verdict"], row[f"{form}_baseline"] = finding.verdict, finding.baseline
                row[f"{form}_trend"], row[f"{form}_trend_half_width"] = finding.trend
        yield row


def _summary(part: Part, keys: Sequence[str]) -> TextTable:
    columns = [column for pair in paired(*keys) for column in pair] + ["load_cv"]

    def cell(series: Series, column: str) -> str:
        label = LABELS[column.removeprefix("printed_")]
        by_seed = label.factor * series.values(column).mean(axis=0)
        return f"{by_seed.mean():{label.form}} ± {by_seed.std(ddof=1):{label.form}}"

    return ["series", *(plots.title(column, columns) for column in columns)], [
        [name, *(cell(series, column) for column in columns)] for name, series in part.items()
    ]


def _policy_failures(parts: Parts) -> Iterator[str]:
    """Warnings, so that a rule's results are not credited to the policy that it stood in for."""
    for part in parts.values():
        for name, series in part.items():
            if not series.updates and (share := series.values("fallback_share").mean()):
                yield f"{name} failed in {share:.1%} of its decisions, and a rule made those."


def _per_seed(name: str, parts: Parts) -> Iterator[Row]:
    for part_name, part in parts.items():
        column = (_AXES[name] if part_name == "axis" else FIXED).column
        for title, series in part.items():
            for row in series.rows:
                yield {"line": title} | {column if k == "point" else k: v for k, v in row.items()}


def _per_episode(parts: Parts) -> Iterator[Row]:
    for part_name, part in parts.items():
        for title, series in part.items():
            returns = [[{"printed_return": value} for value in own] for own in series.returns]
            for seed, rows in enumerate(series.episodes or returns):
                for episode, row in enumerate(rows, start=1):
                    yield {"part": part_name, "line": title, "seed": seed, "episode": episode} | row


def write(name: str, parts: Parts, budget: Budget, out: Path) -> None:
    report, results = HtmlReport(_TITLES[name]), list(claims.results(name, parts))
    header, rows = _claims_table(results)
    write_atomically(out / "per-seed.csv", csv_text(_per_seed(name, parts)))
    write_atomically(out / "training.csv", csv_text(_per_episode(parts)))
    write_atomically(out / "claims.csv", csv_text(_claim_rows(results)))
    report.paragraph(_method(name, budget))
    report.paragraph("Bands, bars and ± show the standard deviation over the seeds.")
    for warning in _policy_failures(parts):
        report.paragraph(warning)
        note(f"{name}: {warning}")
    with plain_text():
        for title, figure in _figures(name, parts, budget).items():
            report.figure(figure)
            picture = io.BytesIO()
            figure.savefig(picture, format="png", dpi=100, metadata={"Software": None})
            write_atomically(out / f"{title}.png", picture.getvalue())
    report.heading("The paper's claims")
    report.paragraph(f"Changes are paired by seed, and here ± shows the 95% interval. {RULE}")
    report.table(header, rows)
    if name == "ablation":
        report.paragraph(
            "Against ca-rl and ps-rl the paper gives no sizes for this one site. Those above are "
            "its nearest, from Figs. 3, 4 and 6."
        )
    keys = (*_POWERS, "drop_rate") if name == "bilevel" else (*_MAIN, _HIGH)
    for part_name, part in parts.items():
        on_axis = part_name == "axis"
        report.heading(f"Means over the axis: {_AXES[name].label}" if on_axis else "After training")
        report.table(*_summary(part, keys))
    report.write(out / "report.html")
    print(f"{_TITLES[name]} (budget {budget.name})")
    print_table(header, rows)
