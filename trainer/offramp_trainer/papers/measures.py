"""What is kept of a run, as one flat row, and what names the code that made it."""

import hashlib
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch

from offramp_controller.core.kernels.records import Array
from offramp_sim.comparison import COMPARED
from offramp_sim.figures import Figures
from offramp_sim.run import Run
from offramp_sim.world import World

Row = dict[str, Any]

_TRAINER = Path(__file__).parents[1]
_DECIDING = (
    "bilevel/*.py",
    "kernels/*.py",
    "rosco/**/*.py",
    "papers/*_jobs.py",
    "papers/measures.py",
)
_SHARED = ("learner.py", "mixture.py", "plan.py", "seats.py", "experiments/entrants.py")


@cache
def trainer_code() -> str:
    """Part of each job's key. It leaves out the code that only draws and judges."""
    digest = hashlib.sha256(torch.__version__.encode())
    for source in sorted(path for name in (*_DECIDING, *_SHARED) for path in _TRAINER.glob(name)):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:16]


def rosco_row(run: Run, figures: Figures, tasks: Array) -> Row:
    printed = figures.printed
    high = tasks[np.argsort(-tasks["priority"], kind="stable")[: max(len(tasks) // 4, 1)]]
    high_delays_s = World(run).tally.printed(high)["printed delay"]
    return {key: getattr(figures, key) for key in ("tasks", *COMPARED, "violations")} | {
        "fallback_share": figures.fallbacks / figures.tasks,
        "printed_drop_rate": printed.drop_rate,
        "printed_mean_delay_s": printed.mean_delay_s,
        "printed_high_priority_delay_s": float(high_delays_s.mean()),
        "printed_energy_j_per_task": printed.energy_j_per_task,
        "printed_cost": printed.cost,
        "return": run.scenario.weights.drop - figures.cost,
        "printed_return": run.scenario.weights.drop - printed.cost,  # R29, a task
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
