"""The training loop: progress, curves, validation, checkpoints and resuming."""

import copy
import math
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from statistics import fmean, geometric_mean
from typing import Any

import torch
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from torch.utils.tensorboard import SummaryWriter

from offramp.errors import OfframpError
from offramp.output import note
from offramp_trainer.checkpoint import FILE_NAME, Checkpoint
from offramp_trainer.export import load_weights
from offramp_trainer.plan import Plan

_VALIDATIONS = 4  # in a whole run, but no closer together than `_CHECKPOINT_EVERY`
_CHECKPOINT_EVERY = 1000  # updates
_CURVE_EVERY = 100
_VALIDATION_NOISE = 0.01  # a later model is preferred if within this fraction of the best cost
_SETTINGS_WITH_FLAGS = ("updates", "discount_per", "own_agents")


@contextmanager
def denormals_flushed() -> Iterator[None]:
    """Treat denormal floats as zero: they are slow, and far too small to matter."""
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)


def _choices(plan: Plan) -> dict[str, Any]:
    """What must match for a run to resume. It leaves out defaults that differ between releases."""
    fields = plan.as_dict()
    fields["settings"] = [fields["settings"].get(key) for key in _SETTINGS_WITH_FLAGS]
    if plan.scenario:
        del fields["scenario"]["control"]["admission"]
    return fields


def _checkpoint_to_resume(plan: Plan, folder: Path, resume: bool) -> Checkpoint | None:
    if not (folder / FILE_NAME).exists():
        return None
    if not resume:
        raise OfframpError(f"{folder} holds a run already; add --resume, or choose another --out")
    checkpoint = Checkpoint.load(folder)
    stored, wanted = _choices(checkpoint.plan), _choices(plan)
    if changed := [key for key in wanted if stored[key] != wanted[key]]:
        raise OfframpError(
            f"the run in {folder} differs in its {' and '.join(changed)}; "
            "resume it with the same flags, or choose another --out"
        )
    return checkpoint


class _TrainingLoop:
    def __init__(self, plan: Plan, folder: Path, device: str, resumed: Checkpoint | None) -> None:
        if resumed:
            plan = replace(plan, settings=resumed.plan.settings)
        self._folder, self._runs = folder, plan.validation()
        self.checkpoint = resumed or Checkpoint(plan, 0, {}, {}, math.inf, 0)
        self._learner = plan.learner(device, self.checkpoint.update)
        if resumed:
            if resumed.best_cost < math.inf:  # an earlier release may have validated on other sites
                self._learner.model.load_state_dict(resumed.best_model)
                resumed.best_cost, _ = self._cost_and_drop_rate()
            for name, part in self._learner.parts.items():
                part.load_state_dict(resumed.parts[name])
        else:
            if plan.start:
                load_weights(self._learner, plan.start)
            self.checkpoint.best_model = copy.deepcopy(self._learner.model.state_dict())
            self._save()  # so that a folder that cannot be written fails now
        self.curves = SummaryWriter(folder / "tensorboard", purge_step=self.checkpoint.update + 1)
        self._scalars: dict[str, list[float]] = defaultdict(list)
        if plan.start and not resumed:
            self._validate()

    def _save(self) -> None:
        parts = self._learner.parts
        self.checkpoint.parts = {name: part.state_dict() for name, part in parts.items()}
        self.checkpoint.save(self._folder)

    def _cost_and_drop_rate(self) -> tuple[float, float]:
        if not (results := self._learner.play(self._runs)):
            raise OfframpError("no task arrives in this scenario; raise its rate or its duration")
        # Among random sites, one costly site would outweigh all the others in a plain mean.
        mean = geometric_mean if self.checkpoint.plan.is_randomized else fmean
        return mean([r.cost for r in results]), fmean(r.drop_rate for r in results)

    def _validate(self) -> None:
        checkpoint, (cost, drop_rate) = self.checkpoint, self._cost_and_drop_rate()
        self._scalars["validation_cost"].append(cost)
        self._scalars["validation_drop_rate"].append(drop_rate)
        note(
            f"{checkpoint.plan.kind}, update {checkpoint.update:,} of "
            f"{checkpoint.plan.settings.updates:,}: validation cost {cost:.4f}, "
            f"drop rate {drop_rate:.4f}"
        )
        allowance = 0.0 if checkpoint.plan.start else _VALIDATION_NOISE * abs(cost)
        if cost - allowance < checkpoint.best_cost:
            checkpoint.best_cost = min(cost, checkpoint.best_cost)
            checkpoint.best_update = checkpoint.update
            checkpoint.best_model = copy.deepcopy(self._learner.model.state_dict())

    def step(self) -> None:
        checkpoint, total = self.checkpoint, self.checkpoint.plan.settings.updates
        for name, value in self._learner.step(checkpoint.update / total).items():
            if not math.isfinite(value):
                raise OfframpError(f"training diverged at update {checkpoint.update}: {name}")
            self._scalars[name].append(value)
        checkpoint.update += 1

        def due(every: int) -> bool:
            return checkpoint.update % every == 0 or checkpoint.update == total

        if due(max(total // _VALIDATIONS, _CHECKPOINT_EVERY)):
            self._validate()
        if due(_CURVE_EVERY):
            for name, values in self._scalars.items():
                self.curves.add_scalar(name, fmean(values), checkpoint.update)
            self._scalars.clear()
        if due(_CHECKPOINT_EVERY):
            self._save()


def train(plan: Plan, folder: Path, device: str = "cpu", resume: bool = False) -> Checkpoint:
    """Train into `folder`. A resumed run refills any replay memory that was too large to save."""
    torch.set_num_threads(1)  # networks this small gain nothing from more
    checkpoint, total = _checkpoint_to_resume(plan, folder, resume), plan.settings.updates
    if checkpoint and checkpoint.update >= total:
        note(f"The run in {folder} is finished already; delete it to train again.")
        return checkpoint
    training = _TrainingLoop(plan, folder, device, checkpoint)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    bar = Progress(*columns, console=Console(stderr=True), disable=not sys.stderr.isatty())
    with training.curves, denormals_flushed(), bar:
        task = bar.add_task(plan.kind, total=total, completed=training.checkpoint.update)
        while training.checkpoint.update < total:
            training.step()
            bar.advance(task)
    return training.checkpoint
