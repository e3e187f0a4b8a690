"""Where nodes stand and how terminals move. It depends on the scenario and the seed alone."""

import hashlib
import math

import numpy as np

from offramp.errors import OfframpError
from offramp_controller.arrays import Array
from offramp_sim.scenario.coordinates import MOST_POINTS, read_tracks
from offramp_sim.scenario.model import Scenario
from offramp_sim.scenario.site import generator
from offramp_sim.scenario.tables import TerminalGroup

_LEGS_AT_ONCE = 8


class RecordedTracks:
    """A scenario's tracks, read into memory so that a run no longer needs their files."""

    def __init__(self, scenario: Scenario) -> None:
        self._source, origin = self._source_of(scenario), scenario.links.origin_deg
        self.by_group: dict[int, list[Array]] = {}
        for index, group in enumerate(scenario.terminals):
            if group.tracks:
                self.by_group[index], origin = read_tracks(group.tracks, origin, group.count)

    @staticmethod
    def _source_of(scenario: Scenario) -> object:
        return scenario.links.origin_deg, [(each.tracks, each.count) for each in scenario.terminals]

    def match(self, scenario: Scenario) -> bool:
        return self._source == self._source_of(scenario)

    @property
    def digest(self) -> str:
        tracks = [track for group in self.by_group.values() for track in group]
        return hashlib.sha256(b"".join(track.tobytes() for track in tracks)).hexdigest()


def _area(scenario: Scenario) -> tuple[Array, Array]:
    """Its corner and its size."""
    if scenario.links.area_m:
        return np.zeros(2), np.array(scenario.links.area_m)
    points = np.array([point for node in scenario.nodes for point in node.positions[: node.count]])
    return points.min(axis=0), np.ptp(points, axis=0)


def node_positions(scenario: Scenario) -> list[tuple[float, float] | None]:
    """Those with a range but no position share a grid over the area, whose rows are all full."""
    nodes, (corner, size) = scenario.each_node, _area(scenario)
    grid: list[tuple[float, float]] = []
    if count := sum(bool(node.range_m) and not node.positions for node in nodes):
        rows = min(max(round(math.sqrt(count * size[1] / size[0])), 1), count)
        for row in range(rows):
            columns = count * (row + 1) // rows - count * row // rows
            y = float(corner[1] + size[1] * (row + 0.5) / rows)
            grid += [(float(corner[0] + size[0] * (i + 0.5) / columns), y) for i in range(columns)]
    on_grid = iter(grid)
    return [
        node.positions[0] if node.positions else next(on_grid) if node.range_m else None
        for node in nodes
    ]


def _random_waypoints(
    group: TerminalGroup,
    start: Array,
    area: tuple[Array, Array],
    until_s: float,
    seed: int,
    name: str,
) -> Array:
    assert group.speed_m_per_s is not None
    random, legs, most = generator(seed, "movement", name), [np.array([[0.0, *start]])], 0
    while (last := legs[-1][-1])[0] < until_s and area[1].any():
        points = area[0] + area[1] * random.random((_LEGS_AT_ONCE, 2))
        lengths_m = np.hypot(*np.diff([last[1:], *points], axis=0).T)
        walks_s = lengths_m / group.speed_m_per_s.draw(random, _LEGS_AT_ONCE)
        times_s = last[0] + np.cumsum(
            np.column_stack([walks_s, np.full_like(walks_s, group.pause_s)])
        )
        legs.append(np.column_stack([times_s, np.repeat(points, 2, axis=0)]))
        if (most := most + 2 * _LEGS_AT_ONCE * group.count) > MOST_POINTS:
            raise OfframpError(
                f"a group of terminals would pass over {MOST_POINTS:,} points; "
                "shorten the run, slow them down or widen the area"
            )
    return np.concatenate(legs)


def terminal_tracks(
    scenario: Scenario, seed: int, until_s: float, recorded: RecordedTracks | None
) -> list[Array]:
    """Each terminal's rows of time, x and y. It goes straight between them, and then stays."""
    area, tracks = _area(scenario), list[Array]()
    for number, group in enumerate(scenario.terminals):
        starts = area[0] + area[1] * generator(seed, "position", str(number)).random(
            (group.count, 2)
        )
        if group.positions:
            starts = np.resize(group.positions, (group.count, 2))
        for index, start in enumerate(starts):
            if recorded is not None and (own := recorded.by_group.get(number)):
                track = own[index % len(own)] * [group.track_tick_s, 1.0, 1.0]
                track[:, 1:] += start - track[0, 1:] if group.positions else 0.0
            elif group.speed_m_per_s:
                track = _random_waypoints(group, start, area, until_s, seed, f"{number} {index}")
            else:
                track = np.array([[0.0, *start]])
            tracks.append(track)
    return tracks
