"""What is to be trained, and the learner that does it."""

from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any, Literal

import numpy as np
import torch

from offramp.errors import OfframpError
from offramp_sim.run import Run
from offramp_sim.scenario import Scenario, load_scenario
from offramp_trainer import mixture
from offramp_trainer.bilevel.learner import Bilevel, BilevelSettings
from offramp_trainer.d3qn.learner import D3qn, D3qnSettings
from offramp_trainer.learner import Learner, Sites, validation_runs

Kind = Literal["d3qn", "bilevel"]

_HOME_SCENARIOS = {"d3qn": "reference", "bilevel": "iot-busy"}
_VALIDATION_RUNS = 12
_VALIDATION_EPISODES = 2  # how many episodes long each of those is
_FINE_TUNING = 0.2  # of the updates and of the learning rates


@dataclass(frozen=True)
class Plan:
    settings: D3qnSettings | BilevelSettings
    seed: int = 0
    scenario: Scenario | None = None  # None: the built-in mixture of sites
    start: str | None = None  # the bundle that it starts from

    @property
    def kind(self) -> Kind:
        return "d3qn" if isinstance(self.settings, D3qnSettings) else "bilevel"

    @property
    def home(self) -> Scenario:
        """Where the result is evaluated, and whose cost weights the bundle carries."""
        return self.scenario or load_scenario(_HOME_SCENARIOS[self.kind])

    def sites(self, tasks: int) -> Sites:
        if self.scenario:
            return partial(mixture.own_site, scenario=self.scenario, tasks=tasks)
        draw = mixture.d3qn_site if self.kind == "d3qn" else mixture.bilevel_site
        return partial(draw, tasks=tasks)

    def validation(self) -> list[Run]:
        sites = self.sites(_VALIDATION_EPISODES * self.settings.episode_tasks)
        return validation_runs(sites, _VALIDATION_RUNS)

    def learner(self, device: str = "cpu", update: int = 0) -> Learner:
        """A run that resumes at `update` meets new worlds, not its first ones again."""
        if device == "cuda" and not torch.cuda.is_available():
            raise OfframpError("--device cuda: torch finds no usable GPU here")
        torch.manual_seed(self.seed)
        random = np.random.default_rng([self.seed, update])
        sites = self.sites(self.settings.episode_tasks)
        if isinstance(self.settings, D3qnSettings):
            return D3qn(self.settings, sites, random, device)
        return Bilevel(self.settings, sites, random, device)

    def as_dict(self) -> dict[str, Any]:
        return {
            "kind": self.kind,
            "settings": asdict(self.settings),
            "seed": self.seed,
            "scenario": self.scenario and self.scenario.model_dump(mode="json"),
            "start": self.start,
        }

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Plan":
        kind = D3qnSettings if stored["kind"] == "d3qn" else BilevelSettings
        scenario = Scenario.model_validate(stored["scenario"]) if stored["scenario"] else None
        return cls(kind(**stored["settings"]), stored["seed"], scenario, stored["start"])


def default_settings(kind: Kind, fine_tuning: bool) -> D3qnSettings | BilevelSettings:
    if kind == "bilevel":
        return BilevelSettings()
    settings = D3qnSettings()
    if not fine_tuning:
        return settings
    return replace(
        settings,
        updates=int(_FINE_TUNING * settings.updates),
        learning_rate=_FINE_TUNING * settings.learning_rate,
        first_epsilon=settings.last_epsilon,
    )
