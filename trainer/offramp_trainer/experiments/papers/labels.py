"""How each figure is named and shown."""

from typing import NamedTuple


class Label(NamedTuple):
    text: str
    unit: str = ""
    factor: float = 1.0  # from the key's unit to the one shown
    form: str = ".3f"


LABELS = {
    "drop_rate": Label("drop rate"),
    "mean_delay_s": Label("mean delay", "ms", 1e3, ".1f"),
    "high_priority_delay_s": Label("high-priority delay", "ms", 1e3, ".1f"),
    "energy_j_per_task": Label("energy a task", "J"),
    "load_cv": Label("load CV"),
    "local_share": Label("local share"),
    "cost": Label("realised cost a task"),
    "return": Label("return a task"),
    "training_return": Label("return at the end of training"),
    "infeasible_share": Label("infeasible before the mask"),
    "reward": Label("reward an episode", form=",.0f"),
    "device_power_w": Label("device power", "W", form=",.0f"),
    "server_power_w": Label("server power", "W", form=",.0f"),
}
