"""Scenarios, the simulator, and the harness that replays them against a daemon."""

import offramp_controller  # noqa: F401  (chooses the compiled modules or their sources)
from offramp_sim.api import simulate
from offramp_sim.engine.figures import Figures

__all__ = ["Figures", "simulate"]
