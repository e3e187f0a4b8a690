"""Builds the dashboards with Grafana's Foundation SDK, into `dashboards/` or the folder given.

The queries read raw metrics, so a dashboard works without the recording rules. Each keeps
sites apart, and allows for a site having several daemons.
"""

import json
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import common as options
from grafana_foundation_sdk.models import dashboard as model

from offramp.files import write_atomically

SOURCE = model.DataSourceRef(type_val="prometheus", uid="${datasource}")
DROPPED = 'outcome=~"missed|refused|failed"'

Queries = Mapping[str, str]  # by legend
Panel = timeseries.Panel | stat.Panel


def series(name: str, *matchers: str) -> str:
    return f"offramp_{name}{{" + ", ".join(['site=~"$site"', *matchers]) + "}"


def rate(name: str, *matchers: str, by: str = "site") -> str:
    """Draws at any scrape interval up to a minute, whatever the data source believes it to be.

    Where Grafana's window holds too few samples, a live series' last two give the rate.
    """
    each = series(name, *matchers)
    return f"sum by ({by}) (rate({each}[$__rate_interval]) or (irate({each}[3m]) and {each}))"


def drop_rate(tasks: str = "tasks_total", by: str = "site") -> str:
    reported = rate(tasks, 'outcome!="unreported"', by=by)
    return f"{rate(tasks, DROPPED, by=by)} / {reported}"


def share(name: str, matcher: str) -> str:
    return f"{rate(name, matcher)} / {rate(name)}"


def percentile(histogram: str, percent: int) -> str:
    return f"histogram_quantile({percent / 100}, {rate(f'{histogram}_bucket', by='site, le')})"


def percentiles(histogram: str, *percents: int) -> Queries:
    return {f"{{{{site}}}} p{percent}": percentile(histogram, percent) for percent in percents}


def energy_per_task(prefix: str = "") -> str:
    reported = rate(f"{prefix}tasks_total", 'outcome!="unreported"')
    return f"{rate(f'{prefix}energy_joules_total')} / {reported}"


def load_cv() -> str:
    """Of the running daemon that decides most. A standby sees no bookings, so its load differs."""
    each = "site, instance"
    mean = f"{rate('load_cv_sampled_sum', by=each)} / {rate('load_cv_sampled_count', by=each)}"
    running = f"{rate('decisions_total', by=each)} and on ({each}) {series('load_cv')}"
    return f"max by (site) (({mean}) and topk by (site) (1, {running}))"


def by_node(name: str) -> str:
    """Every daemon hears the same agents, so their rates must not be added."""
    return f"max by (site, node) ({rate(name, by='site, instance, node')})"


def targets(queries: Queries) -> list[prometheus.Dataquery]:
    return [
        prometheus.Dataquery()
        .datasource(SOURCE)
        .ref_id(chr(ord("A") + index))
        .expr(expression)
        .legend_format(legend)
        for index, (legend, expression) in enumerate(queries.items())
    ]


def chart(title: str, about: str, unit: str, queries: Queries) -> timeseries.Panel:
    legend = (
        common.VizLegendOptions()
        .show_legend(True)
        .display_mode(options.LegendDisplayMode.LIST)
        .placement(options.LegendPlacement.BOTTOM)
        .calcs(["lastNotNull"])
    )
    tooltip = (
        common.VizTooltipOptions()
        .mode(options.TooltipDisplayMode.MULTI)
        .sort(options.SortOrder.DESCENDING)
    )
    return (
        timeseries.Panel()
        .title(title)
        .description(about)
        .targets([query.range() for query in targets(queries)])
        .unit(unit)
        .min(0)
        .legend(legend)
        .tooltip(tooltip)
    )


def names(title: str, about: str, queries: Queries) -> stat.Panel:
    """Shows the legends of the series that there are now."""
    return (
        stat.Panel()
        .title(title)
        .description(about)
        .targets([query.instant() for query in targets(queries)])
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
        .text_mode(options.BigValueTextMode.NAME)
        .color_mode(options.BigValueColorMode.NONE)
        .graph_mode(options.BigValueGraphMode.NONE)
        .orientation(options.VizOrientation.HORIZONTAL)
    )


def board(uid: str, title: str, about: str, rows: Sequence[Sequence[Panel]]) -> dashboard.Dashboard:
    sites = (
        dashboard.QueryVariable("site")
        .label("Site")
        .datasource(SOURCE)
        .query("label_values(offramp_policy_info, site)")
        .refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(model.VariableSort.ALPHABETICAL_ASC)
        .multi(True)
        .include_all(True)
        .all_value(".*")  # which also matches a daemon that was given no site
        .current(model.VariableOption(text="All", value="$__all"))
    )
    built = (
        dashboard.Dashboard(title)
        .uid(uid)
        .description(about)
        .tags(["offramp"])
        .time("now-30m", "now")
        .refresh("10s")
        .tooltip(model.DashboardCursorSync.CROSSHAIR)
        .with_variable(
            dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus")
        )
        .with_variable(sites)
    )
    widths = [(panel, 24 // len(row)) for row in rows for panel in row]
    for number, (panel, width) in enumerate(widths, 1):
        built.with_panel(panel.id(number).datasource(SOURCE).span(width).height(8))
    return built


def site_dashboard() -> dashboard.Dashboard:
    first = [
        chart(
            "Drop rate",
            "Missed, refused and failed tasks, over those plus the ones on time. Unreported "
            "tasks are left out of it, so trust it only while their share is small.",
            "percentunit",
            {
                "{{site}} drop rate": drop_rate(),
                "{{site}} unreported share": share("tasks_total", 'outcome="unreported"'),
            },
        ),
        chart(
            "Load CV",
            "The standard deviation of the live nodes' load ratios over their mean. 0 is even.",
            "none",
            {"{{site}}": load_cv()},
        ),
    ]
    causes = [
        chart(
            "Refusals by reason",
            "Tasks given no place, each second. It is empty while there are none.",
            "short",
            {"{{site}} {{reason}}": f"{rate('refusals_total', by='site, reason')} > 0"},
        ),
        chart(
            "Misses per node",
            "Tasks that missed their deadline on it, each second.",
            "short",
            {"{{site}} {{node}}": rate("node_misses_total", by="site, node")},
        ),
        chart(
            "Run time per node",
            "The mean of its finished runs, over all services.",
            "s",
            {
                "{{site}} {{node}}": f"{by_node('node_run_seconds_sum')} "
                f"/ {by_node('node_run_seconds_count')}"
            },
        ),
    ]
    tasks = [
        chart(
            "Task delay",
            "As terminals report it.",
            "s",
            percentiles("task_delay_seconds", 50, 95, 99),
        ),
        chart(
            "Energy per task", "As terminals report it.", "joule", {"{{site}}": energy_per_task()}
        ),
        chart(
            "Load per node",
            "Queued work over the node's full load. Where daemons differ, the highest.",
            "percentunit",
            {"{{site}} {{node}}": f"max by (site, node) ({series('node_load_ratio')})"},
        ),
    ]
    decisions = [
        chart(
            "Local share",
            "Of decisions: those that keep a task on its terminal, and those that reject it.",
            "percentunit",
            {
                "{{site}} local": share("decisions_total", 'placement="local"'),
                "{{site}} rejected": share("decisions_total", 'placement="reject"'),
            },
        ),
        chart(
            "Masks by reason",
            "Nodes kept from a task, per decision.",
            "none",
            {
                "{{site}} {{reason}}": f"{rate('masks_total', by='site, reason')} "
                f"/ on (site) group_left {rate('decisions_total')}"
            },
        ),
        chart(
            "Decision latency",
            "In the daemon, without the transport or a wait for a window.",
            "s",
            percentiles("decision_latency_seconds", 50, 99),
        ),
    ]
    policy: list[Panel] = [
        chart(
            "Fallbacks",
            "The share of decisions that a rule made because the policy failed.",
            "percentunit",
            {"{{site}}": f"{rate('fallbacks_total')} / {rate('decisions_total')}"},
        ),
        names(
            "Policy revision",
            "A site with two entries has daemons that serve different policies.",
            {
                "{{site}} {{policy}} {{revision}}": "count by (site, policy, revision) "
                f"({series('policy_info')})"
            },
        ),
        chart(
            "Decisions by daemon",
            "Each second. A standby makes none until terminals fail over to it.",
            "short",
            {"{{site}} {{instance}}": rate("decisions_total", by="site, instance")},
        ),
    ]
    details = [
        chart(
            "Drop rate by service",
            "Services that no node has offered share the name (other).",
            "percentunit",
            {"{{site}} {{service}}": drop_rate(by="site, service")},
        ),
        chart(
            "Outcomes",
            "Tasks that end each second.",
            "short",
            {"{{site}} {{outcome}}": rate("tasks_total", by="site, outcome")},
        ),
        chart(
            "Available nodes",
            "Those that take tasks, as each daemon sees them.",
            "none",
            {"{{site}} {{instance}}": f"sum by (site, instance) ({series('node_available')})"},
        ),
    ]
    gateway = [
        chart(
            "Gateway errors",
            "Requests that the HTTP gateway itself refused or failed, each second. It is empty "
            "while there are none. The other panels count the gateway's requests as tasks.",
            "short",
            {"{{site}} {{reason}}": f"{rate('gateway_errors_total', by='site, reason')} > 0"},
        )
    ]
    money = [
        chart(
            "Spending",
            "On nodes with a price, each hour, in the unit of their prices.",
            "short",
            {"{{site}} {{instance}}": f"3600 * {rate('spent_total', by='site, instance')}"},
        ),
        chart(
            "Budget left",
            "What each daemon may still spend now. It is empty without a budget.",
            "short",
            {"{{site}} {{instance}}": series("budget_left")},
        ),
    ]
    upkeep = [
        chart(
            "Reloads",
            "Since each daemon started. A failed one changes nothing, and the log says why.",
            "none",
            {"{{site}} {{instance}} {{result}}": series("reloads_total")},
        ),
        chart(
            "Failed writes of state",
            "Since each daemon started. Decisions go on, but a restart would lose what is unsaved.",
            "none",
            {"{{site}} {{instance}}": series("state_write_failures_total")},
        ),
    ]
    cost = [
        chart(
            "Daemon CPU",
            "Of one core. A daemon decides on one, so near 100% it is at its limit.",
            "percentunit",
            {"{{site}} {{instance}}": rate("process_cpu_seconds_total", by="site, instance")},
        ),
        chart(
            "Daemon memory",
            "Resident.",
            "bytes",
            {"{{site}} {{instance}}": series("process_resident_memory_bytes")},
        ),
    ]
    rows: list[Sequence[Panel]] = [first, causes, tasks, decisions, policy, details]
    rows += [gateway, money, upkeep, cost]
    return board("offramp", "Offramp", "Outcomes, load and decisions at each site.", rows)


def replay_dashboard() -> dashboard.Dashboard:
    def beside(title: str, about: str, unit: str, harness: str, daemon: str) -> Panel:
        return chart(title, about, unit, {"{{site}} harness": harness, "{{site}} daemon": daemon})

    agree = "The two agree unless something else uses the daemon."
    first = [
        beside("Drop rate", agree, "percentunit", drop_rate("harness_tasks_total"), drop_rate()),
        beside(
            "Load CV",
            "The harness gives the truth, averaged since it began; the daemon its recent estimate.",
            "none",
            f"max by (site) ({series('harness_load_cv')})",
            load_cv(),
        ),
    ]
    second = [
        beside(
            "Task delay, p99",
            agree,
            "s",
            percentile("harness_task_delay_seconds", 99),
            percentile("task_delay_seconds", 99),
        ),
        beside("Energy per task", agree, "joule", energy_per_task("harness_"), energy_per_task()),
        beside(
            "Decision latency, p99",
            "The harness times the whole call, so the gap is the transport and any window.",
            "s",
            percentile("harness_decide_seconds", 99),
            percentile("decision_latency_seconds", 99),
        ),
    ]
    about = "What `offramp replay --metrics` sees, beside what the daemon counts."
    return board("offramp-replay", "Offramp replay", about, [first, second])


def main(folder: Path) -> None:
    for built in (site_dashboard().build(), replay_dashboard().build()):
        text = json.dumps(built, cls=JSONEncoder, indent=2)
        write_atomically(folder / f"{built.uid}.json", text + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).with_name("dashboards"))
