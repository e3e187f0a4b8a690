"""What every set of features has."""

from librt.vecs import vec

from offramp_controller.core.decision.context import Context


class FeatureSet:
    """Turns a decision's context into a model's input. `names` are stored in each bundle."""

    def __init__(self, names: tuple[str, ...]) -> None:
        self.names = names

    def write(self, context: Context, out: vec[float]) -> None:
        raise NotImplementedError


def squash(value: float) -> float:
    """Close to the value near 0 and within ±4, so that no request is far from those trained on."""
    value = min(max(value, -1e9), 1e9)
    return value / (1.0 + 0.25 * abs(value))


def indicator(condition: bool) -> float:
    return 1.0 if condition else 0.0
