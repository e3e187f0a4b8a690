"""Scenarios, the simulator, and the harness that replays them against a daemon."""

from importlib import import_module
from typing import TYPE_CHECKING

import offramp_controller  # noqa: F401  (chooses the compiled modules or their sources)

__all__ = ["Figures", "simulate"]

if TYPE_CHECKING:
    from offramp_sim.api import simulate
    from offramp_sim.engine.figures import Figures
else:
    # These load the kernels, which reading a scenario or a table does without.
    _MODULES = {"Figures": "offramp_sim.engine.figures", "simulate": "offramp_sim.api"}

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module 'offramp_sim' has no attribute {name!r}")
        return getattr(import_module(_MODULES[name]), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
