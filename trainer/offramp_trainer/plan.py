"""What is to be trained, and the learner that does it."""

from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any

import torch

from offramp.errors import OfframpError, UsageError
from offramp_controller.core.features.versions import VERSIONS
from offramp_controller.policies.bundle import Kind, Metadata
from offramp_sim.run import Run
from offramp_sim.scenario.model import Scenario, load_scenario
from offramp_sim.scenario.variations import changed
from offramp_trainer.learners import randomization
from offramp_trainer.learners.base import Learner, Sites, seeded, validation_runs
from offramp_trainer.learners.bilevel.learner import Bilevel, BilevelSettings
from offramp_trainer.learners.bilevel.paper import BilevelPaper, PaperSettings
from offramp_trainer.learners.d3qn.learner import D3qn, D3qnSettings
from offramp_trainer.learners.rosco.learner import Rosco
from offramp_trainer.learners.rosco.settings import LEARNERS, RoscoSettings
from offramp_trainer.site_log import SiteLog

Settings = D3qnSettings | BilevelSettings | RoscoSettings

_DEFAULTS: dict[str, Settings] = {
    "d3qn": D3qnSettings(),
    "bilevel": BilevelSettings(),
    "bilevel-paper": PaperSettings(),
    **LEARNERS,
}
_EVALUATION_SCENARIOS = {"bilevel": "iot-busy", "bilevel-paper": "iot"}
_RANDOM_SITES = {"d3qn": randomization.d3qn_site, "bilevel": randomization.bilevel_site}
_VALIDATION_RUNS = 12
_VALIDATION_EPISODES = 2  # the length of each validation run
_FINE_TUNING_SCALE = 0.2  # multiplies the updates and the learning rate


@dataclass(frozen=True)
class Plan:
    settings: Settings
    seed: int = 0
    scenario: Scenario | None = None  # None: randomized sites, or a paper's own site
    start: str | None = None  # the bundle that it starts from
    # A checkpoint keeps the digest alone, so its plan plays the scenario's own arrivals.
    log: SiteLog | None = field(default=None, compare=False)
    log_digest: str | None = None

    def __post_init__(self) -> None:
        if self.log:
            if self.kind not in _RANDOM_SITES:
                raise UsageError(f"--trace is for d3qn and bilevel, not for {self.kind}")
            object.__setattr__(self, "log_digest", self.log.trace.digest)

    @property
    def kind(self) -> Kind:
        return "d3qn" if isinstance(self.settings, D3qnSettings) else self.settings.kind

    @property
    def feature_version(self) -> int:
        if isinstance(self.settings, D3qnSettings):
            return self.settings.feature_version
        return len(VERSIONS[self.kind])

    @property
    def feature_names(self) -> tuple[str, ...]:
        return VERSIONS[self.kind][self.feature_version - 1].names

    @property
    def is_randomized(self) -> bool:
        return self.scenario is None and self.kind in _RANDOM_SITES

    @property
    def evaluation_scenario(self) -> Scenario:
        """Where the result is evaluated, and whose cost weights the bundle carries."""
        scenario = self.scenario or load_scenario(_EVALUATION_SCENARIOS.get(self.kind, "reference"))
        if isinstance(self.settings, RoscoSettings):
            return self.settings.site(scenario)
        if isinstance(self.settings, PaperSettings):
            return changed(scenario, printed={"paper": "bilevel"})
        return scenario

    def sites(self, tasks: int, validating: bool = False) -> Sites:
        if self.log:
            rows = self.log.validation if validating else self.log.training
            return partial(self.log.episode, rows=rows, tasks=tasks)
        if self.is_randomized:
            return partial(_RANDOM_SITES[self.kind], tasks=tasks)
        draw = randomization.varied_load if self.kind in _RANDOM_SITES else randomization.same_site
        return partial(draw, scenario=self.evaluation_scenario, tasks=tasks)

    def validation(self) -> list[Run]:
        sites = self.sites(_VALIDATION_EPISODES * self.settings.episode_tasks, validating=True)
        return validation_runs(sites, _VALIDATION_RUNS)

    def learner(self, device: str = "cpu", update: int = 0) -> Learner:
        if device == "cuda" and isinstance(self.settings, RoscoSettings):
            raise OfframpError(f"--device cuda: {self.kind} learns on the CPU alone")
        if device == "cuda" and not torch.cuda.is_available():
            raise OfframpError("--device cuda: torch finds no usable GPU here")
        if self.scenario and self.scenario.steps and self.kind != "d3qn":
            raise OfframpError(
                f"{self.kind} learns from whole tasks, so only d3qn trains on pipelines"
            )
        random = seeded(self.seed, update)
        sites = self.sites(self.settings.episode_tasks)
        if isinstance(self.settings, D3qnSettings):
            return D3qn(self.settings, sites, random, device)
        if isinstance(self.settings, RoscoSettings):
            return Rosco(self.settings, [sites], self.seed, update)
        learner = BilevelPaper if isinstance(self.settings, PaperSettings) else Bilevel
        return learner(self.settings, sites, random, device)

    def as_dict(self) -> dict[str, Any]:
        return {
            "kind": self.kind,
            "settings": asdict(self.settings),
            "seed": self.seed,
            "scenario": self.scenario and self.scenario.model_dump(mode="json"),
            "start": self.start,
            "trace": self.log_digest,
        }

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Plan":
        absent = {"feature_version": 1} if stored["kind"] == "d3qn" else {}
        settings = replace(_DEFAULTS[stored["kind"]], **absent | stored["settings"])
        scenario = Scenario.model_validate(stored["scenario"]) if stored["scenario"] else None
        return cls(settings, stored["seed"], scenario, stored["start"], None, stored.get("trace"))


def default_settings(kind: Kind, start: Metadata | None = None) -> Settings:
    """`start` describes the bundle that is to be fine-tuned, which keeps its features."""
    settings = _DEFAULTS[kind]
    if not (start and isinstance(settings, D3qnSettings)):
        return settings
    return replace(
        settings,
        feature_version=start.feature_version,
        updates=int(_FINE_TUNING_SCALE * settings.updates),
        learning_rate=_FINE_TUNING_SCALE * settings.learning_rate,
        first_epsilon=settings.last_epsilon,
    )
