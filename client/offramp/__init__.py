"""What terminal and node programs import."""

from importlib import import_module
from typing import TYPE_CHECKING

from offramp.errors import (
    AccessDenied,
    ControllerUnavailable,
    DeadlineMissed,
    OfframpError,
    TaskError,
    TaskFailed,
    TaskRefused,
    UsageError,
)
from offramp.node.app import Node
from offramp.node.current_task import current_task
from offramp.terminal.timing import Timing

__all__ = [
    "AccessDenied",
    "Agent",
    "AsyncTerminal",
    "ControllerUnavailable",
    "DeadlineMissed",
    "Decision",
    "Node",
    "OfframpError",
    "Pipeline",
    "PipelineResult",
    "Place",
    "Result",
    "Step",
    "StepResult",
    "TaskError",
    "TaskFailed",
    "TaskRefused",
    "Terminal",
    "Timing",
    "UsageError",
    "current_task",
]

if TYPE_CHECKING:
    from offramp.node.agent import Agent
    from offramp.terminal.asynchronous import AsyncTerminal
    from offramp.terminal.blocking import Terminal
    from offramp.terminal.pipeline import Pipeline, Step
    from offramp.terminal.results import Decision, PipelineResult, Place, Result, StepResult
else:
    # These load gRPC, which a node's workers do without: they start sooner and take less memory.
    _MODULES = {
        "Agent": "offramp.node.agent",
        "AsyncTerminal": "offramp.terminal.asynchronous",
        "Terminal": "offramp.terminal.blocking",
        **dict.fromkeys(("Pipeline", "Step"), "offramp.terminal.pipeline"),
        **dict.fromkeys(("Decision", "Place", "Result"), "offramp.terminal.results"),
        **dict.fromkeys(("PipelineResult", "StepResult"), "offramp.terminal.results"),
    }

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module 'offramp' has no attribute {name!r}")
        return getattr(import_module(_MODULES[name]), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
