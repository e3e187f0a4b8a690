"""`offramp simulate`."""

from dataclasses import asdict
from typing import Annotated, Any

import typer

from offramp.cli.flags import JsonFlag
from offramp.output import print_json, print_table, printable
from offramp_controller.policies import load_policy
from offramp_controller.policies.bundle import revision_of
from offramp_controller.policies.rules import RECORDED
from offramp_sim.commands.options import POLICY_HELP, takes_run
from offramp_sim.engine import simulation
from offramp_sim.engine.figures import Figures
from offramp_sim.evaluation import recorded
from offramp_sim.evaluation.tuning import tuned
from offramp_sim.run import Run

_LABELS = {
    "drop_rate": "drop rate",
    "load_cv": "load CV",
    "mean_delay_s": "mean delay (s)",
    "p99_delay_s": "p99 delay (s)",
    "high_priority_delay_s": "high-priority delay (s)",
    "energy_j_per_task": "energy per task (J)",
    "terminal_energy_j_per_task": "  on terminals",
    "node_energy_j_per_task": "  on nodes",
    "cost": "cost",
    "local_share": "local share",
    "price_per_task": "price per task",
    "priced_share": "share with a price",
    "tasks_per_window": "tasks per window",
    "share_fairness": "fairness of shares",
    "refusals": "refusals",
    "fallbacks": "fallbacks",
    "violations": "violations",
}


def result(run: Run, policy: str, revision: str, figures: Figures) -> dict[str, Any]:
    about = {"scenario": run.scenario.name, "seed": run.seed}
    return about | {"policy": policy, "policy_revision": revision} | asdict(figures)


def print_result(values: dict[str, Any]) -> None:
    def cell(value: float | None) -> str:
        return "" if value is None else f"{value:,}" if isinstance(value, int) else f"{value:.4g}"

    title = "{policy} on {scenario}, seed {seed}: {tasks:,} tasks"
    print(printable(title.format_map(values)))
    print_table(
        ["", "realised", "printed"],
        (
            [label, cell(values[key]), cell(values["printed"].get(key))]
            for key, label in _LABELS.items()
            if values[key] is not None and (values["priced_share"] or not key.startswith("price"))
        ),
    )
    if RECORDED in values:
        print(recorded.summary(values[RECORDED]))
    print(f"decisions_sha256 {values['decisions_sha256']}")


@takes_run
def simulate(
    run: Run,
    policy: Annotated[str, typer.Option(help=POLICY_HELP)] = "d3qn",
    json: JsonFlag = False,
) -> None:
    """Run one policy in the simulator."""
    if policy == RECORDED:
        figures, counts = recorded.simulate_recorded(run)
        values = result(run, policy, revision_of(policy.encode()), figures) | {RECORDED: counts}
    else:
        named = tuned(load_policy(policy), run)
        values = result(run, named.name, named.revision, simulation.simulate(run, named.policy))
    (print_json if json else print_result)(values)
