"""The policy that each kind of bundle holds."""

from offramp.errors import OfframpError
from offramp_controller.core.kernels.paper_states import device_state
from offramp_controller.policies.bundle import Bundle
from offramp_controller.policies.learned import Bilevel, D3qn
from offramp_controller.policies.rosco import Rosco

Runner = D3qn | Bilevel | Rosco


def _runner(bundle: Bundle) -> Runner:
    match bundle.metadata.kind:
        case "d3qn":
            return D3qn(bundle)
        case "bilevel":
            return Bilevel(bundle)
        case "bilevel-paper":
            return Bilevel(bundle, device_state)
        case _:
            return Rosco(bundle)


def runner(bundle: Bundle, source: str) -> Runner:
    """The bundle's policy, once it has answered trial questions."""
    try:
        policy = _runner(bundle)
        policy.warm()
    except Exception as error:  # ONNX Runtime's errors share no base class
        raise OfframpError(f"{source} does not run as {bundle.metadata.kind}: {error}") from None
    return policy
