"""Every released version of each policy's features, oldest first.

A bundle records the version that it was trained on, and is always given that one. So a released
version never changes: to add or alter a feature, add a version. New runs use the latest.
"""

from typing import Final

from offramp_controller.core.features.base import FeatureSet
from offramp_controller.core.features.bilevel import TerminalFeatures
from offramp_controller.core.features.d3qn import NodeFeatures
from offramp_controller.core.features.papers import DeviceState, RoscoState

D3QN_VERSIONS: Final = [
    NodeFeatures(miss_factor=1.4, evenness=16.0),
    NodeFeatures(miss_factor=1.9, evenness=0.0),
]
VERSIONS: Final[dict[str, list[FeatureSet]]] = {
    "d3qn": list(D3QN_VERSIONS),
    "bilevel": [TerminalFeatures()],
    "bilevel-paper": [DeviceState()],
    **{kind: [RoscoState()] for kind in ("dqn", "ddqn", "ca-rl", "ps-rl", "rosco")},
}
