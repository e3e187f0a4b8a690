"""How each figure is named and shown."""

from typing import NamedTuple

from offramp_controller.arrays import Array


class Name(NamedTuple):
    words: str
    unit: str = ""
    factor: float = 1.0  # from the key's unit to the one shown
    form: str = ".3f"

    @property
    def label(self) -> str:
        return f"{self.words} ({self.unit})" if self.unit else self.words

    def spread(self, values: Array) -> str:
        """The mean and the standard deviation of a figure for each seed."""
        shown = self.factor * values
        return f"{shown.mean():{self.form}} ± {shown.std(ddof=1):{self.form}}"


NAMES = {
    "drop_rate": Name("drop rate"),
    "mean_delay_s": Name("mean delay", "ms", 1e3, ".1f"),
    "high_priority_delay_s": Name("high-priority delay", "ms", 1e3, ".1f"),
    "energy_j_per_task": Name("energy a task", "J"),
    "load_cv": Name("load CV"),
    "local_share": Name("local share"),
    "cost": Name("realised cost a task"),
    "return": Name("return a task"),
    "training_return": Name("return at the end of training"),
    "infeasible_share": Name("infeasible before the mask"),
    "reward": Name("reward an episode", form=",.0f"),
    "device_power_w": Name("device power", "W", form=",.0f"),
    "server_power_w": Name("server power", "W", form=",.0f"),
}
