"""The settings with which a replay starts."""

from offramp.v1.replay_pb2 import ResetRequest
from offramp_controller import toml_files
from offramp_controller.service.config import Config


def replay_config(config: Config, request: ResetRequest) -> Config:
    """The daemon's own, but for what the request sets."""
    changes: dict[str, object] = {"seed": request.seed, "nodes": ()}
    for field in ("window_s", "heartbeat_interval_s", "grace_s"):
        if request.HasField(field):
            changes[field] = getattr(request, field)
    if request.HasField("temperature_bytes"):
        changes["temperature_bytes"] = request.temperature_bytes or None
    if request.HasField("weights"):
        weights = request.weights
        changes["weights"] = {
            **{name: getattr(weights, name) for name in ("delay", "energy", "load", "drop")},
            "price": weights.price if weights.HasField("price") else None,
        }
    if request.HasField("budget"):
        changes["budget"] = {"amount": request.budget.amount, "period_s": request.budget.period_s}
    if request.tenant_weights or request.service_weights:
        tenants, services = dict(request.tenant_weights), dict(request.service_weights)
        changes["shares"] = {"tenants": tenants, "services": services}
    if request.HasField("priority"):
        changes["priority"] = {
            **{name: getattr(request.priority, name) for name in ("service", "size", "urgency")},
            "levels": dict(request.priority.levels),
            "size_range_bytes": request.priority.size_range_bytes[:] or None,
            "deadline_range_s": request.priority.deadline_range_s[:] or None,
        }
    return toml_files.validate(Config, config.model_dump() | changes, "reset")
