"""How much training and testing an experiment gets."""

from dataclasses import dataclass, replace

TASKS_PER_SLOT = 250  # at RoSCo's fixed arrival rate, which its episodes are counted in
TEST_SEEDS = range(2000, 3000)  # which no training, tuning or other figure uses


@dataclass(frozen=True)
class Budget:
    name: str
    seeds: int
    episodes: int  # of each RoSCo learner, which makes one update a decision
    episode_slots: float
    stage_episodes: int  # trained in one job; a stopped run loses no more
    test_slots: int
    snapshots: int  # of the network, tested in each of the last two quarters of training
    bilevel_episodes: int  # of 40 epochs
    bilevel_worlds: int  # decisions for each update
    bilevel_test_episodes: int
    full: bool = True  # False: only the ends of each axis, and rules that are not tuned

    @property
    def episode_tasks(self) -> int:
        return round(self.episode_slots * TASKS_PER_SLOT)

    @property
    def updates(self) -> int:
        return self.episodes * self.episode_tasks

    def tested_episodes(self, quarters_before_end: int) -> list[int]:
        """The episodes, evenly spaced in one quarter, after which the network is tested."""
        quarter = self.episodes // 4
        end = self.episodes - quarters_before_end * quarter
        return [end - quarter * number // self.snapshots for number in range(self.snapshots)]


_STANDARD = Budget(
    name="standard",
    seeds=5,
    episodes=80,
    episode_slots=4,
    stage_episodes=80,
    test_slots=50,
    snapshots=1,
    bilevel_episodes=1000,
    bilevel_worlds=16,
    bilevel_test_episodes=20,
)
_SMOKE = replace(
    _STANDARD,
    name="smoke",
    seeds=2,
    episodes=4,
    episode_slots=0.2,
    test_slots=1,
    bilevel_episodes=4,
    bilevel_test_episodes=1,
    full=False,
)
_LONG = replace(_STANDARD, name="long", episodes=400, snapshots=10)
_PAPER = replace(
    _STANDARD,
    name="paper",
    episodes=1000,
    episode_slots=200,
    stage_episodes=20,
    test_slots=200,
    snapshots=10,
    bilevel_worlds=5,
    bilevel_test_episodes=100,
)
BUDGETS = {budget.name: budget for budget in (_SMOKE, _STANDARD, _LONG, _PAPER)}
