"""The suite: every policy on every case, against the best tuned rule."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from offramp.files import write_atomically
from offramp.output import print_table
from offramp_controller.policies.bundle import SHIPPED
from offramp_controller.policies.rules import RULES
from offramp_sim.evaluation.comparison import COMPARED, Comparison
from offramp_sim.evaluation.report import HtmlReport
from offramp_trainer.experiments.cases import suite_cases
from offramp_trainer.experiments.policies import Evaluation, PolicySpec, eval_job, read_eval
from offramp_trainer.experiments.tables import csv_text
from offramp_trainer.jobs.runner import Workers

BASELINE = "lookahead"


class SuiteBudget(NamedTuple):
    duration_s: float  # of the `reference` case
    seeds: range  # used for nothing else
    policies: tuple[str, ...]
    tune: bool


BUDGETS = {
    "smoke": SuiteBudget(0.1, range(1000, 1002), (BASELINE, "greedy", "d3qn"), tune=False),
    "standard": SuiteBudget(5.0, range(1000, 1005), (*RULES, *SHIPPED), tune=True),
}


def _per_seed(results: Mapping[str, Mapping[str, Evaluation]], seeds: range) -> str:
    return csv_text(
        {"case": case, "policy": result.policy, "seed": seed}
        | {key: getattr(figures, key) for key in ("tasks", *COMPARED, "violations")}
        for case, by_policy in results.items()
        for result in by_policy.values()
        for seed, figures in zip(seeds, result.figures, strict=True)
    )


def _summary(comparisons: Mapping[str, Comparison]) -> str:
    rows = []
    for case, comparison in comparisons.items():
        for policy in comparison.results:
            row: dict[str, object] = {"case": case, "policy": policy}
            for key in COMPARED:
                difference = comparison.difference(policy, key).as_dict()
                row[key] = comparison.interval(policy, key).mean
                row |= {f"{key}_difference_{end}": difference[end] for end in ("low", "high")}
            rows.append(row)
    return csv_text(rows)


def _best_rule(comparison: Comparison) -> str:
    rules = (name for name in comparison.results if name in RULES)
    return min(rules, key=lambda name: comparison.interval(name, "cost").mean)


def _headline(report: HtmlReport, comparisons: Mapping[str, Comparison], policy: str) -> None:
    best = {case: _best_rule(each) for case, each in comparisons.items()}
    changes = {
        case: each.difference(policy, "cost", best[case]).percent_of(
            each.interval(best[case], "cost").mean
        )
        for case, each in comparisons.items()
    }
    worst = max(changes, key=lambda case: changes[case].mean)
    wins = [case for case, change in changes.items() if change.mean < 0]
    clear = sum(change.mean + (change.half_width or 0.0) < 0 for change in changes.values())
    text = (
        f"{policy} costs less than each case's cheapest rule in {len(wins)} of {len(changes)} "
        f"cases, {clear} of them beyond the 95% interval. Its mean change is "
        f"{fmean(change.mean for change in changes.values()):+.1f}%, and its worst is {worst}, at "
        f"{changes[worst].mean:+.1f}%."
    )
    header = ["case", "cheapest rule", "cost change (%)", "cost", "drop rate", "the rule's"]
    rows = [
        [
            case,
            best[case],
            changes[case].text("+.1f"),
            f"{comparison.interval(policy, 'cost').mean:.3f}",
            *(f"{comparison.interval(p, 'drop_rate').mean:.3f}" for p in (policy, best[case])),
        ]
        for case, comparison in comparisons.items()
    ]
    print_table(header, rows)
    print(text)
    report.heading(f"{policy} against the cheapest rule")
    report.paragraph(text)
    report.bars(
        {"Change in cost (%); lower is better": {case: c.mean for case, c in changes.items()}},
        accented=wins,
        half_widths=[change.half_width or 0.0 for change in changes.values()],
    )
    report.table(header, rows)


def suite(
    budget: SuiteBudget, out: Path, data: Path, extra_policies: Sequence[str], workers: Workers
) -> None:
    policies = [PolicySpec.of(spec) for spec in dict.fromkeys([*budget.policies, *extra_policies])]
    cases = suite_cases(budget.duration_s, data)
    jobs = [
        eval_job(run, policy, budget.seeds, budget.tune, case)
        for case, run in cases.items()
        for policy in policies
    ]
    evaluations = map(read_eval, workers.run(jobs))
    results = {case: {policy.name: next(evaluations) for policy in policies} for case in cases}
    comparisons = {
        case: Comparison({spec: result.figures for spec, result in by_policy.items()}, BASELINE)
        for case, by_policy in results.items()
    }
    report = HtmlReport("Offramp suite")
    tuning = "are tuned for each case, on other seeds" if budget.tune else "are not tuned"
    method = f"Means of {len(budget.seeds)} seeds, ± paired 95% intervals. The rules {tuning}."
    print(method)
    report.paragraph(method)
    for policy in dict.fromkeys(["d3qn", *extra_policies]):
        _headline(report, comparisons, policy)
    for case, comparison in comparisons.items():
        report.heading(case)
        report.table(*comparison.table())
    write_atomically(out / "per-seed.csv", _per_seed(results, budget.seeds))
    write_atomically(out / "summary.csv", _summary(comparisons))
    report.write(out / "report.html")
