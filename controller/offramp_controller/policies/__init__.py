"""Policies: the built-in rules, bundles, and users' own."""

from typing import NamedTuple

from offramp.errors import OfframpError, UsageError, described, suggest
from offramp.imports import import_object, names_object
from offramp_controller.core.decision.context import Chooser
from offramp_controller.policies.bundle import SHIPPED, Bundle, Provider, bundle_path, revision_of
from offramp_controller.policies.learned import chooser_for
from offramp_controller.policies.rules import RECORDED, RECORDED_NEEDS_A_TRACE, RULES, Rule
from offramp_controller.policies.view import Choice, Policy, UserPolicy, View
from offramp_controller.settings import Weights

__all__ = ["Choice", "Policy", "View"]


class NamedPolicy(NamedTuple):
    policy: Chooser
    name: str
    revision: str
    weights: Weights | None = None  # those that it was trained with
    rule: Rule | None = None  # if it is a built-in rule


def named_rule(rule: Rule) -> NamedPolicy:
    return NamedPolicy(rule.chooser(), rule.spec, revision_of(rule.spec.encode()), rule=rule)


def named_bundle(bundle: Bundle, name: str) -> NamedPolicy:
    """The bundle's policy, once its model has been seen to run."""
    try:
        policy = chooser_for(bundle)
        policy.try_out()
    except Exception as error:  # ONNX Runtime's errors share no base class
        raise OfframpError(f"{name} does not run as {bundle.metadata.kind}: {error}") from None
    return NamedPolicy(policy, name, bundle.revision, bundle.metadata.weights)


def _users_policy(spec: str) -> Policy:
    found = import_object(spec)
    try:
        policy = found() if isinstance(found, type) else found
    except Exception as error:
        raise OfframpError(f"cannot make a {spec} with no arguments: {described(error)}") from None
    if not isinstance(policy, Policy):
        raise UsageError(f"{spec} is not a policy: it needs a method choose(view)")
    return policy


def load_policy(spec: str, *, provider: Provider = "cpu", allow_code: bool = True) -> NamedPolicy:
    """From a rule's name, a shipped bundle's name, a bundle's path, or `module:object`."""
    if spec == RECORDED:
        raise UsageError(RECORDED_NEEDS_A_TRACE)
    if spec.partition(",")[0] in RULES:
        return named_rule(Rule.parse(spec))
    if names_object(spec):
        if not allow_code:
            raise UsageError(f"{spec} names code, which is loaded only when the daemon starts")
        return NamedPolicy(UserPolicy(_users_policy(spec)), spec, revision_of(spec.encode()))
    if spec in SHIPPED or spec.endswith(".onnx") or "/" in spec:
        return named_bundle(Bundle.read(bundle_path(spec), provider), spec)
    raise UsageError(f"unknown policy {spec!r}; {suggest(spec, [*SHIPPED, *RULES])}")
