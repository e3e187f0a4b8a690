"""What the papers claim, in a form that can be measured. Changes are in percent."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from offramp_controller.arrays import Array
from offramp_trainer.experiments.papers.labels import LABELS
from offramp_trainer.experiments.papers.plans import FIFO_GREEDY, PER_SLOT
from offramp_trainer.experiments.papers.series import Part
from offramp_trainer.experiments.papers.verdicts import Finding, changes, is_undertrained, judge

Parts = Mapping[str, Part]  # an experiment's parts, by name
Side = tuple[str, Array]  # one side of a comparison: a series' name, and a figure for each seed
# Picks a claim's subject and baseline, given a figure's key. None: the budget lacks that point.
Sides = Callable[[Part, str], tuple[Side, Side] | None]

_LOWER, _HIGHER = float("-inf"), float("inf")  # for a claim that gives no size
_BASELINES = (FIFO_GREEDY, "dqn", "ddqn", "ca-rl", "ps-rl")
_MAIN = ("drop_rate", "mean_delay_s", "energy_j_per_task", "load_cv")
_RISING = ("drop_rate", "mean_delay_s", "load_cv")  # the figures that rise with the load
_HIGH = "high_priority_delay_s"
_OVER_CA_RL = (-4.67, -3.22, -1.12, -8.95)  # in `_MAIN`, over the rates of Fig. 3
_OVER_PS_RL = (-2.60, -4.72, -1.04, -7.22)  # with 80 terminals, in Fig. 4
_WITHOUT = {  # in `_MAIN` and `_HIGH`: as the text gives them, or else worked out from Table 2
    "mask": (14.87, 12.95, 3.57, 26.27, 6.17),
    "priority": (13.29, 8.51, 5.20, 15.92, 7.98),
    "load term": (9.69, 6.10, 3.33, 20.72, 1.49),
}


class Claim(NamedTuple):
    part: str
    comparison: str
    sides: Sides
    percents: Mapping[str, float]  # the claimed change in each figure, by its key
    rivals: Sequence[str] = ()  # if the baseline is the best of several, all of them


class ClaimResult(NamedTuple):
    comparison: str
    figure: str
    claimed: float
    printed: Finding | None  # None: the figure has no such form
    realised: Finding | None


def _against(subject: str, *baselines: str, at: float | None = None) -> Sides:
    """The mean over the axis, or one point of it, against the lowest of the `baselines`."""

    def sides(part: Part, key: str) -> tuple[Side, Side] | None:
        points = part[subject].points
        if at is not None and at not in points:
            return None

        def side(name: str) -> Side:
            values = part[name].values(key)
            return name, values.mean(axis=0) if at is None else values[points.index(at)]

        return side(subject), min(map(side, baselines), key=lambda each: each[1].mean())

    return sides


def _axis_ends(part: Part, key: str) -> tuple[Side, Side]:
    values = part["rosco"].values(key)
    return ("rosco", values[-1]), ("rosco", values[0])


def _last_against_first(part: Part, key: str) -> tuple[Side, Side]:
    name = "bilevel-paper"
    curve = part[name].curve(key)
    tenth = max(curve.shape[1] // 10, 1)
    return (name, curve[:, -tenth:].mean(axis=1)), (name, curve[:, :tenth].mean(axis=1))


def _versus(
    part: str, subject: str, baseline: str, percents: Mapping[str, float], at: float | None = None
) -> Claim:
    where = "" if at is None else f", at {at:g}"
    return Claim(
        part, f"{subject} against {baseline}{where}", _against(subject, baseline, at=at), percents
    )


def _percents(keys: Sequence[str], *changes: float) -> dict[str, float]:
    return dict(zip(keys, changes, strict=True))


def _returns(subject: str, baseline: str, claimed: float, suffix: str) -> Claim:
    """Compares the last twentieth of training, as the paper's last 50 episodes are."""

    def sides(part: Part, key: str) -> tuple[Side, Side]:
        def side(name: str) -> Side:
            curve = np.array(part[name].returns)
            return name, curve[:, -max(curve.shape[1] // 20, 1) :].mean(axis=1)

        return side(subject + suffix), side(baseline + suffix)

    comparison = f"{subject} against {baseline}{suffix}"
    return Claim("fixed", comparison, sides, {"training_return": claimed})


CLAIMS: dict[str, list[Claim]] = {
    "arrival-rate": [
        _versus("axis", "rosco", "ca-rl", _percents(_MAIN, *_OVER_CA_RL)),
        _versus("axis", "rosco", "ca-rl", _percents(_MAIN, -0.86, -1.04, -0.75, -7.14), at=420),
        _versus("axis", "rosco", FIFO_GREEDY, dict.fromkeys(_RISING, _LOWER)),
        _versus("axis", "rosco", "greedy", dict.fromkeys(_RISING, _LOWER)),
        Claim("axis", "rosco at 420 against 80", _axis_ends, dict.fromkeys(_RISING, _HIGHER)),
    ],
    "terminals": [
        Claim(
            "axis",
            "rosco against the best baseline",
            _against("rosco", *_BASELINES),
            _percents(_MAIN, -5.00, -3.69, -1.16, -9.62),
            rivals=_BASELINES,
        ),
        _versus("axis", "rosco", "ps-rl", _percents(_MAIN, *_OVER_PS_RL), at=80),
        Claim("axis", "rosco at 100 against 20", _axis_ends, dict.fromkeys(_RISING, _HIGHER)),
    ],
    "convergence": [
        _returns(subject, baseline, claimed, suffix)
        for suffix in ("", PER_SLOT)
        for subject, baseline, claimed in (("rosco", "ca-rl", 6.40), ("dqn", "ddqn", _LOWER))
    ],
    "mechanisms": [
        # A masked learner never updates an infeasible action's value, so nothing lowers this share.
        _versus("axis", "rosco", "ddqn", {"infeasible_share": -93.80}),
        _versus("axis", "rosco", "ca-rl", {"infeasible_share": -52.39}),
        _versus("axis", "rosco", "ddqn", {"infeasible_share": -94.40}, at=0.2),
        _versus("axis", "rosco", "ca-rl", {"infeasible_share": -53.15}, at=0.2),
        _versus("fixed", "rosco", "ca-rl", {_HIGH: -8.17}),
        _versus("fixed", "rosco", "ps-rl", {_HIGH: -3.20}),
    ],
    "ablation": [
        _versus("fixed", "rosco", "ca-rl", _percents((*_MAIN, _HIGH), *_OVER_CA_RL, -8.17)),
        _versus("fixed", "rosco", "ps-rl", _percents((*_MAIN, _HIGH), *_OVER_PS_RL, -3.20)),
        *(
            _versus("fixed", f"rosco, no {part}", "rosco", _percents((*_MAIN, _HIGH), *percents))
            for part, percents in _WITHOUT.items()
        ),
    ],
    "bilevel": [
        Claim(
            "iot",
            "bilevel-paper, last tenth against first",
            _last_against_first,
            {"reward": _HIGHER}
            | dict.fromkeys(("device_power_w", "server_power_w", "load_cv"), _LOWER),
        )
    ],
}


def _finding(claim: Claim, part: Part, key: str, claimed: float) -> Finding | None:
    is_measured = key == "printed_training_return" or key in next(iter(part.values())).rows[0]
    if not is_measured or not (sides := claim.sides(part, key)):
        return None
    (subject, values), (baseline, base_values) = sides
    before = claim.sides({name: series.earlier for name, series in part.items()}, key)
    assert before
    (_, earlier), (_, base_earlier) = before
    compared = (subject, baseline, *claim.rivals)
    undertrained = any(is_undertrained(name, part[name]) for name in compared)
    last = changes(values, base_values)
    finding = judge(last, changes(earlier, base_earlier), claimed, undertrained)
    return finding._replace(baseline=baseline if claim.rivals else "")


def results(experiment: str, parts: Parts) -> Iterator[ClaimResult]:
    for claim in CLAIMS[experiment]:
        for key, claimed in claim.percents.items():
            forms = (f"printed_{key}", key)
            printed, realised = (_finding(claim, parts[claim.part], f, claimed) for f in forms)
            if printed or realised:
                yield ClaimResult(claim.comparison, LABELS[key].text, claimed, printed, realised)
