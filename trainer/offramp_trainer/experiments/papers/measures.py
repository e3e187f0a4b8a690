"""The figures that an experiment keeps of each run, as one flat row."""

from typing import Any

import numpy as np
import torch

from offramp.fingerprint import code_digest
from offramp_controller.arrays import Array
from offramp_sim.engine.figures import Figures, Tally
from offramp_sim.evaluation.comparison import COMPARED
from offramp_sim.run import Run

Row = dict[str, Any]


def trainer_code() -> str:
    """The versions of the code and of torch, for each job's cache key."""
    return f"{code_digest()} {torch.__version__}"


def rosco_row(run: Run, figures: Figures, tasks: Array) -> Row:
    printed = figures.printed
    high = tasks[np.argsort(-tasks["priority"], kind="stable")[: max(len(tasks) // 4, 1)]]
    high_delays_s = Tally(run.scenario).printed(high)["printed delay"]
    return {key: getattr(figures, key) for key in ("tasks", *COMPARED, "violations")} | {
        "fallback_share": figures.fallbacks / figures.tasks,
        "printed_drop_rate": printed.drop_rate,
        "printed_mean_delay_s": printed.mean_delay_s,
        "printed_high_priority_delay_s": float(high_delays_s.mean()),
        "printed_energy_j_per_task": printed.energy_j_per_task,
        "printed_cost": printed.cost,
        "return": run.scenario.weights.drop - figures.cost,
        "printed_return": run.scenario.weights.drop - printed.cost,  # the paper's reward, R29
    }


def bilevel_row(figures: Figures, printed_reward: float, duration_s: float) -> Row:
    per_s, printed = figures.tasks / duration_s, figures.printed
    return {
        "printed_reward": printed_reward,
        "fallback_share": figures.fallbacks / figures.tasks,
        "printed_device_power_w": printed.terminal_energy_j_per_task * per_s,
        "device_power_w": figures.terminal_energy_j_per_task * per_s,
        "printed_server_power_w": printed.node_energy_j_per_task * per_s,
        "server_power_w": figures.node_energy_j_per_task * per_s,
        "printed_drop_rate": printed.drop_rate,
        "printed_mean_delay_s": printed.mean_delay_s,
    } | {key: getattr(figures, key) for key in ("tasks", *COMPARED, "violations")}
