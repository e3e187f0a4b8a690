"""A run's checkpoint: tensors and plain values, so that loading one runs no code."""

import io
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from offramp.errors import OfframpError
from offramp.files import read_bytes, write_atomically
from offramp_controller.core.features.versions import VERSIONS
from offramp_trainer.plan import Plan

FORMAT_VERSION = 1
FILE_NAME = "checkpoint.pt"


@dataclass
class Checkpoint:
    plan: Plan
    update: int
    parts: dict[str, Any]  # the state of each of `Learner.parts`, for resuming
    best_model: dict[str, Any]  # the best in validation; this is what is exported
    best_cost: float
    best_update: int

    def save(self, folder: Path) -> None:
        about = {"version": FORMAT_VERSION, "features": self.plan.feature_names}
        content = io.BytesIO()
        torch.save(vars(self) | about | {"plan": self.plan.as_dict()}, content)
        write_atomically(folder / FILE_NAME, content.getvalue())

    @classmethod
    def load(cls, folder: Path) -> "Checkpoint":
        path = folder if folder.is_file() else folder / FILE_NAME
        if not path.exists():
            raise OfframpError(f"{folder} holds no {FILE_NAME}; make one with `offramp train`")
        content = io.BytesIO(read_bytes(path))
        try:
            stored = torch.load(content, map_location="cpu", weights_only=True)
            if (version := stored.pop("version")) > FORMAT_VERSION:
                raise OfframpError(f"{path} has format version {version}: it needs a newer Offramp")
            plan = Plan.from_dict(stored.pop("plan"))
            is_known = plan.feature_version <= len(VERSIONS[plan.kind])
            if not is_known or stored.pop("features") != plan.feature_names:
                raise OfframpError(f"{path} was trained on other features than this Offramp's")
            return cls(plan, **stored)
        except OfframpError:
            raise
        except Exception:  # a damaged archive fails in many ways
            raise OfframpError(f"{path} is damaged, or is not an Offramp checkpoint") from None
