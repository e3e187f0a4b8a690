"""The two decision problems as Gymnasium and PettingZoo environments. Importing registers them.

The policies that wrap a trained agent need neither library.
"""

import importlib
from contextlib import suppress
from typing import TYPE_CHECKING

from offramp.errors import OfframpError
from offramp_sim.envs.policies import LocalSharePolicy, NodeChoicePolicy

if TYPE_CHECKING:
    from offramp_sim.envs.parallel import LocalShareParallelEnv
    from offramp_sim.envs.single import LocalShareEnv, NodeChoiceEnv

__all__ = [
    "LocalShareEnv",
    "LocalShareParallelEnv",
    "LocalSharePolicy",
    "NodeChoiceEnv",
    "NodeChoicePolicy",
]

_MODULES = {
    "NodeChoiceEnv": "single",
    "LocalShareEnv": "single",
    "LocalShareParallelEnv": "parallel",
}


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        module = importlib.import_module(f"{__name__}.{_MODULES[name]}")
    except ModuleNotFoundError as error:
        raise OfframpError(
            f"{name} needs {error.name}: install the `train` extra, as in "
            "pip install 'offramp[train]'"
        ) from None
    return getattr(module, name)


with suppress(ModuleNotFoundError):
    import gymnasium

    gymnasium.register("offramp/NodeChoice-v0", f"{__name__}:NodeChoiceEnv")
    gymnasium.register("offramp/LocalShare-v0", f"{__name__}:LocalShareEnv")
