"""The demo's report, for someone who has read nothing else. Its verdicts come from the figures."""

from collections.abc import Callable, Sequence
from statistics import fmean

from offramp.output import TextTable
from offramp_sim.demo.trials import FOR_DROPS, Share, Trial
from offramp_sim.evaluation.report import HtmlReport, LineChart
from offramp_sim.scenario.model import Scenario
from offramp_sim.scenario.site import site_terminals

_IMPLAUSIBLE_J = 1000.0  # for one task
_TERMS = {
    "Task": "One piece of work with a deadline, such as a frame to analyse.",
    "Terminal": "A phone, camera or sensor. It runs a task itself, or offloads it to a node.",
    "Node": "A nearby server. It may offer only some services, and its queue can fill.",
    "Site": "The terminals and nodes of one place. These are simulated, with the same tasks for "
    "every policy.",
    "Daemon": "Offramp's server, which terminals ask where to run each task.",
    "Policy": "What makes that choice: a network learnt in the simulator, or a fixed rule.",
    "Drop rate": "The share of tasks that were not finished by their deadline.",
    "Load CV": "How unevenly the nodes are loaded: the standard deviation of their loads over the "
    "mean. 0 is even.",
    "Delay": "From a task's arrival to its result. A dropped task counts as its deadline.",
    "p99": "The delay that 99% of tasks stay within. With over 1% dropped, it is near a deadline.",
    "Energy": "What a task uses on its terminal and its node together, in joules.",
    "Cost": "A task's delay, energy, load and any drop as one weighted sum. Policies are trained "
    "and tuned to lower it.",
    "Scheduler": "It gathers offloads for a moment, then gives each a node and a CPU share.",
    "Softmax": "Turns numbers into shares that sum to 1, and strongly favours the largest.",
    "CPU share": "The part of a node's processor that a task is given.",
}
_POLICIES = {
    "d3qn": "Learnt, and the default. It weighs what each choice will cost later tasks.",
    "bilevel": "Learnt. It picks a share of the terminal's CPU, or offloads to the scheduler.",
    "random": "Any place that is allowed.",
    "least-loaded": "The node with the emptiest queue.",
    "greedy": "The place that is cheapest for this task alone.",
    "lookahead": "The place that adds least to the cost of all queued tasks, plus a price on load.",
    "softmax": "Offloads every task to the scheduler.",
    "local": "Runs every task on its terminal.",
    "threshold": "Offloads when the terminal would be much slower than a node.",
}


def _drops(trial: Trial, policy: str) -> float:
    return trial.played[policy].figures.drop_rate


def _cost(trial: Trial, policy: str) -> float:
    return trial.played[policy].figures.cost


def _best_rule(trial: Trial, figure: Callable[[Trial, str], float]) -> str:
    return min(trial.rules, key=lambda rule: figure(trial, rule))


def headline(trials: Sequence[Trial]) -> str:
    drops, costs = (
        sum(figure(t, t.bundle) < figure(t, _best_rule(t, figure)) for t in trials)
        for figure in (_drops, _cost)
    )
    return (
        f"Offramp's learnt policies missed fewer deadlines than the best fixed rule on "
        f"{drops or 'none'} of {len(trials)} simulated sites, and had a lower overall cost on "
        f"{costs or 'none'} of {len(trials)}."
    )


def finding(trial: Trial) -> str:
    best, cheapest = _best_rule(trial, _drops), _best_rule(trial, _cost)
    worst = max(trial.rules, key=lambda rule: _drops(trial, rule))
    change = _cost(trial, trial.bundle) / _cost(trial, cheapest) - 1.0
    cost = f"{abs(change):.1%} {'above' if change > 0 else 'below'}" if change else "equal to"
    return (
        f"On the site “{trial.run.scenario.name}”, the learnt policy {trial.bundle} dropped "
        f"{_drops(trial, trial.bundle):.1%} of {trial.played[trial.bundle].figures.tasks:,} tasks. "
        f"The best rule ({best}) dropped {_drops(trial, best):.1%}, and the worst ({worst}) "
        f"{_drops(trial, worst):.1%}. The cost of {trial.bundle}, which weighs drops with delay "
        f"and energy, was {cost} that of the cheapest rule ({cheapest})."
    )


def title(trial: Trial) -> str:
    return f"{trial.bundle} on {trial.run.scenario.name}"


def table(trial: Trial) -> TextTable:
    header = ["policy", "drop rate", "load CV", "mean delay", "p99", "energy per task", "cost"]
    ranked = sorted(trial.played.items(), key=lambda pair: pair[1].figures.drop_rate)
    return header, [
        [
            name,
            f"{figures.drop_rate:.1%}",
            f"{figures.load_cv:.2f}",
            f"{1000 * figures.mean_delay_s:,.0f} ms",
            f"{1000 * figures.p99_delay_s:,.0f} ms",
            _joules(figures.energy_j_per_task),
            f"{figures.cost:.3f}",
        ]
        for name, (figures, *_) in ranked
    ]


def _joules(energy_j: float) -> str:
    return f"{energy_j:,.0f} J" if energy_j >= 100 else f"{energy_j:.2f} J"


def _method(trial: Trial) -> str:
    scenario, figures = trial.run.scenario, trial.played[trial.bundle].figures
    curves = (
        "The simulator made exactly the same decisions, and gave the curves."
        if trial.same_decisions
        else "The simulator, which gave the curves, decided differently: please report that."
    )
    return (
        f"{scenario.terminal_count} terminals send {scenario.arrivals.rate_per_s:,g} tasks a "
        f"second to {len(scenario.each_node)} nodes, for {trial.run.duration_s:g} s. "
        f"A live daemon decided for {trial.bundle}, over gRPC, and {figures.violations or 'none'} "
        f"of its choices broke a constraint. {curves} The rules met the same tasks there. "
        "A rule with parameters was tuned on this site twice: for the lowest cost, and for drops."
    )


def _energy_note(scenario: Scenario) -> str | None:
    """None: the scenario's energies need no excuse."""
    per_cycle_j = fmean(g.joules_per_declared_cycle(hz) for g, hz in site_terminals(scenario))
    local_j = per_cycle_j * scenario.mean_work_cycles
    if scenario.printed.paper != "bilevel" or local_j < _IMPLAUSIBLE_J:
        return None
    return (
        f"This site keeps the numbers of Gouaouri et al.'s paper. Its table gives a device's power "
        f"as {per_cycle_j:g} W, and its formula charges that for every CPU cycle. A mean task of "
        f"{scenario.mean_work_cycles / 1e6:,.0f} million cycles then takes {local_j / 1e6:.2g} "
        "million joules on its terminal at full speed, far more than any real device uses. Compare "
        "these energies only with each other. The cost is not distorted: it counts a task's energy "
        "as a fraction of that full-speed figure."
    )


def _add_trial(report: HtmlReport, trial: Trial) -> None:
    played = trial.played
    report.heading(title(trial))
    report.lines(
        played[trial.bundle].times_s,
        [
            LineChart("Drop rate", {name: each.drop_rates for name, each in played.items()}, True),
            LineChart("Load CV", {name: each.load_cvs for name, each in played.items()}),
        ],
        accented=trial.bundle,
    )
    report.table(*table(trial))
    if note := _energy_note(trial.run.scenario):
        report.aside("Why are the energies so large?", note)
    report.paragraph(_method(trial))
    names = (name.removesuffix(FOR_DROPS) for name in (trial.bundle, *reversed(trial.rules)))
    report.terms({name: _POLICIES[name] for name in names})


def _add_window(report: HtmlReport, shares: Sequence[Share]) -> None:
    report.heading("The scheduler divides a node")
    report.paragraph(
        f"The scheduler places offloads that arrive together. Here {len(shares)} go to one node, "
        "and are listed in the order that it placed them."
    )
    report.table(
        ["task", "priority", "size", "CPU share"],
        [
            [s.task, f"{s.priority:g}", f"{s.size_bytes / 1000:g} kB", f"{s.cpu_share:.1%}"]
            for s in shares
        ],
    )
    first, most = max(shares, key=lambda s: s.priority), max(shares, key=lambda s: s.cpu_share)
    if first is min(shares, key=lambda s: s.cpu_share):
        report.aside(
            "Why does the top-priority task get the smallest share?",
            f"In Gouaouri et al.'s algorithm, priority sets only the order: {first.task} "
            "has the first pick of nodes. Size sets the share: each task gets the softmax of its "
            "size among those still to be placed, times what is left of the node. Since "
            f"{first.task} is {first.size_bytes / 1000:g} kB beside the {most.size_bytes / 1000:g} "
            f"kB of {most.task}, it gets {first.cpu_share:.1%}. For urgent tasks to run first, "
            "give a node the discipline “priority” or “preemptive” in place of shares.",
        )


def build_report(trials: Sequence[Trial], shares: Sequence[Share]) -> HtmlReport:
    report = HtmlReport("Offramp demo")
    report.conclusion(headline(trials), [finding(trial) for trial in trials])
    report.paragraph(
        "Offramp tells each device at an edge site where to run a task: locally, or on which "
        "nearby server. A task is dropped if it misses its deadline, and load CV is how unevenly "
        "the servers are loaded. Lower is better, but the drop rate comes first: servers that are "
        "all overloaded are even too. Other terms are explained at the end. Each site ran once, so "
        "small differences may be chance; “offramp compare” gives confidence intervals."
    )
    for trial in trials:
        _add_trial(report, trial)
    _add_window(report, shares)
    report.heading("Terms")
    report.terms(_TERMS)
    report.paragraph("To watch a site as it runs, try “offramp demo --live”.")
    return report
