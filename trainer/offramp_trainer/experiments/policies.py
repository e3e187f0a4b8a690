"""A policy as the user named it, in a form that can be sent to a worker, and its job."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np

from offramp.files import read_bytes
from offramp.imports import ModuleSource, names_object
from offramp_controller.arrays import Array
from offramp_controller.policies import NamedPolicy, load_policy, named_bundle
from offramp_controller.policies.bundle import Bundle, bundle_path, revision_of
from offramp_sim.engine.figures import Figures, PrintedFigures
from offramp_sim.engine.simulation import simulate
from offramp_sim.evaluation.tuning import tuned
from offramp_sim.run import Run
from offramp_trainer.jobs.runner import Job


@dataclass(frozen=True)
class PolicySpec:
    name: str
    bundle: bytes | None = field(default=None, repr=False)
    module: ModuleSource | None = field(default=None, repr=False)

    @classmethod
    def of(cls, spec: str) -> "PolicySpec":
        """From anything that `--policy` takes. What cannot be loaded fails here."""
        loaded = load_policy(spec)
        if names_object(spec):
            return cls(spec, module=ModuleSource.of(spec.partition(":")[0]))
        if loaded.rule:
            return cls(spec)
        return cls(spec, bundle=read_bytes(bundle_path(spec)))

    @property
    def key(self) -> str:
        content = self.bundle or (self.module.source if self.module else b"")
        return f"{self.name} {revision_of(content)}"

    @property
    def cached(self) -> bool:
        """False for a user's code, which may read files and modules that change."""
        return self.bundle is not None or not names_object(self.name)

    def tuned(self, run: Run) -> "PolicySpec":
        """With the parameters that suit `run`, if it is a rule that was given none."""
        if self.bundle is not None or not self.cached:
            return self
        return PolicySpec(tuned(self.load(), run, quiet=True).name)

    def simulate(self, run: Run) -> tuple[Figures, Array]:
        """The figures of a run, and the record of each task."""
        chunks: list[Array] = []
        return simulate(run, self.load().policy, chunks.append), np.concatenate(chunks)

    def load(self) -> NamedPolicy:
        """A new instance of the policy, with no state from an earlier run."""
        if self.bundle is not None:
            return named_bundle(Bundle(self.bundle, self.name), self.name)
        if self.module is None:
            return load_policy(self.name)
        with self.module.imported():
            return load_policy(self.name)


class Evaluation(NamedTuple):
    policy: str  # with its tuned parameters
    figures: list[Figures]  # by seed


def _evaluate(run: Run, policy: PolicySpec, seeds: Sequence[int], tune: bool) -> bytes:
    policy = policy.tuned(run) if tune else policy
    figures = [simulate(run.with_seed(seed), policy.load().policy) for seed in seeds]
    return json.dumps([policy.name, [asdict(each) for each in figures]]).encode()


def eval_job(run: Run, policy: PolicySpec, seeds: Sequence[int], tune: bool, case: str = "") -> Job:
    """The job whose result `read_eval` reads. `case` names the run in progress lines."""
    return Job(
        title=f"{policy.name} on {case or run.scenario.name}",
        key=json.dumps(["simulated", run.digest, policy.key, list(seeds), tune]),
        function=partial(_evaluate, run, policy, list(seeds), tune),
        cached=policy.cached,
    )


def read_eval(result: bytes) -> Evaluation:
    name, rows = json.loads(result)
    return Evaluation(
        name, [Figures(**row | {"printed": PrintedFigures(**row["printed"])}) for row in rows]
    )
