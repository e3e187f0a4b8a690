"""`reference` on the wall clock, beside the simulator with the same lag."""

from dataclasses import replace

from daemons import daemon

from offramp.errors import OfframpError
from offramp_controller.policies import load_policy
from offramp_sim.engine.simulation import simulate
from offramp_sim.replay.harness import replay
from offramp_sim.replay.wall_clock import Timing
from speed.line import Line
from speed.reference import RUN


def _simulated_drop_rate(lag_s: float) -> float:
    control = RUN.scenario.control.model_copy(update={"decision_lag_s": lag_s})
    run = replace(RUN, scenario=RUN.scenario.model_copy(update={"control": control}))
    return simulate(run, load_policy("d3qn").policy).drop_rate


def _replayed() -> tuple[float, Timing]:
    with daemon() as served:
        replayed = replay(RUN, served.target, speed=1.0)
    timing, figures = replayed.timing, replayed.figures
    if timing is None or not replayed.counts_agree or figures.fallbacks:
        raise OfframpError(
            f"the daemon counted {replayed.daemon_outcomes} and {figures.fallbacks} fallbacks, "
            f"and the harness {figures.outcomes}"
        )
    return figures.drop_rate, timing


def full_speed() -> list[Line]:
    """The fourth best of five runs is judged."""
    runs = sorted((_replayed() for _ in range(5)), key=lambda run: run[0])
    drop_rate, timing = runs[3]
    conditions = (
        f"five runs dropped {', '.join(f'{rate:.3f}' for rate, _ in runs)}; in the fourth "
        f"the lag was {1e3 * timing.mean_lag_s:.2f} ms on average and "
        f"{1e3 * timing.max_lag_s:.0f} ms at most; `simulate` drops "
        f"{_simulated_drop_rate(timing.mean_lag_s):.3f} with that mean lag, and "
        f"{_simulated_drop_rate(0.0):.3f} with none"
    )
    return [Line("Drop rate at full speed", "", drop_rate, None, "at most", 0.12, conditions)]
