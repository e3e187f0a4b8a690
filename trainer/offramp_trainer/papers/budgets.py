"""How much training and testing an experiment gets."""

from dataclasses import dataclass

TASKS_PER_SLOT = 250  # at RoSCo's fixed arrival rate, which its episodes are counted in
TEST_SEEDS = range(2000, 3000)  # seed i is trained under the number i, and tested from the ith


@dataclass(frozen=True)
class Budget:
    name: str
    seeds: int
    episodes: int  # of each RoSCo learner, which makes one update a decision
    episode_slots: int
    stage_episodes: int  # trained in one job; a stopped run loses no more
    test_slots: int
    bilevel_episodes: int  # of 40 epochs
    bilevel_worlds: int  # decisions for each update
    bilevel_test_episodes: int
    whole: bool = True  # False: only the ends of each axis, and rules that are not tuned

    @property
    def episode_tasks(self) -> int:
        return self.episode_slots * TASKS_PER_SLOT

    @property
    def updates(self) -> int:
        return self.episodes * self.episode_tasks


BUDGETS = {
    budget.name: budget
    for budget in (
        Budget("smoke", 2, 4, 1, 4, 1, 4, 8, 1, whole=False),
        Budget("standard", 5, 64, 5, 64, 50, 1000, 20, 20),
        Budget("paper", 5, 1000, 200, 5, 200, 1000, 5, 100),
    )
}
