"""Links whose rate follows the distance from a moving terminal to a node.

The signal-to-noise ratio falls as a power of the distance, and the rate is Shannon's. A node with
no position is reached through the best link in range. Only nearby nodes are ever looked at, so a
task costs the same in a site of any size.
"""

import math
import statistics
from typing import Final

from librt.vecs import append, vec
from mypy_extensions import i64

from offramp_controller.arrays import Array
from offramp_sim.run import Run
from offramp_sim.workload.movement import node_positions, terminal_tracks

_STRIDE: Final = 0.01  # of a node's range: how far a terminal goes before its link is looked at
_HALVINGS: Final = 24  # in finding when a link breaks
_AFTER_THE_END: Final = 4.0  # longest deadlines, for which terminals go on moving
_LOG_2: Final = math.log(2.0)


class _Track:
    """After `move_to`, `x` and `y` are the terminal's position."""

    def __init__(self, rows: Array) -> None:
        self._times_s = vec[float](rows[:, 0].copy())
        self._xs, self._ys = vec[float](rows[:, 1].copy()), vec[float](rows[:, 2].copy())
        self._leg: i64 = 0
        self.x = self.y = 0.0

    def move_to(self, at_s: float) -> None:
        times_s, xs, ys, leg = self._times_s, self._xs, self._ys, self._leg
        while leg > 0 and times_s[leg] > at_s:
            leg -= 1
        while leg + 1 < len(times_s) and times_s[leg + 1] <= at_s:
            leg += 1
        self._leg, self.x, self.y = leg, xs[leg], ys[leg]
        if leg + 1 < len(times_s):
            part = (at_s - times_s[leg]) / (times_s[leg + 1] - times_s[leg])
            self.x += part * (xs[leg + 1] - xs[leg])
            self.y += part * (ys[leg + 1] - ys[leg])

    def stride_ends_s(self, at_s: float, stride_m: float) -> float:
        """When it has gone so far, or turns. Call `move_to(at_s)` first."""
        leg, times_s = self._leg, self._times_s
        if leg + 1 == len(times_s):
            return math.inf
        dx, dy = self._xs[leg + 1] - self._xs[leg], self._ys[leg + 1] - self._ys[leg]
        length_m = max(math.sqrt(dx * dx + dy * dy), stride_m)
        ends_s = at_s + (times_s[leg + 1] - times_s[leg]) * stride_m / length_m
        return ends_s if at_s < ends_s < times_s[leg + 1] else times_s[leg + 1]


class Radio:
    """Inside it, a distance is the square of the part of a node's range that it is."""

    def __init__(self, run: Run) -> None:
        scenario, links, positions = run.scenario, run.scenario.links, node_positions(run.scenario)
        deadlines = [each.deadline_s or scenario.tasks.deadline_s for each in scenario.services]
        until_s = run.duration_s + _AFTER_THE_END * max([each.bounds[1] for each in deadlines])
        tracks = terminal_tracks(scenario, run.seed, until_s, run.tracks)
        ranges_m = [node.range_m or 0.0 for node in scenario.each_node]
        self._tracks = [_Track(rows) for rows in tracks]
        self._xs = vec[float]([point[0] if point else 0.0 for point in positions])
        self._ys = vec[float]([point[1] if point else 0.0 for point in positions])
        self._ranges_m = vec[float](ranges_m)
        self._unplaced = [index for index, point in enumerate(positions) if point is None]
        self._cell_m = max(ranges_m) / 2.0
        usual_m: float = statistics.median([range_m for range_m in ranges_m if range_m])
        self._strides_m = vec[float]([_STRIDE * (range_m or usual_m) for range_m in ranges_m])
        self._bandwidth_hz, self._exponent = links.bandwidth_hz, -links.path_loss / 2.0
        self._snr_at_range = math.pow(10.0, links.snr_at_range_db / 10.0)
        self._cells: dict[int, vec[i64]] = {}  # the nodes whose ranges reach into each
        for index, point in enumerate(positions):
            if point is not None:
                self._cover(index, point[0], point[1], ranges_m[index])

    def _line(self, metres: float) -> int:
        return math.floor(metres / self._cell_m)

    def _cover(self, node: int, x: float, y: float, range_m: float) -> None:
        for column in range(self._line(x - range_m), self._line(x + range_m) + 1):
            for row in range(self._line(y - range_m), self._line(y + range_m) + 1):
                cell = (column << 30) + row
                self._cells[cell] = append(self._cells.get(cell, vec[i64]()), node)

    def _nearby(self, track: _Track) -> vec[i64]:
        cell = (self._line(track.x) << 30) + self._line(track.y)
        return self._cells[cell] if cell in self._cells else vec[i64]()

    def _distance(self, track: _Track, node: i64) -> float:
        if not (range_m := self._ranges_m[node]):
            least = math.inf
            for other in self._nearby(track):
                least = min(least, self._distance(track, other))
            return least
        dx, dy = track.x - self._xs[node], track.y - self._ys[node]
        return max(dx * dx + dy * dy, min(range_m * range_m, 1.0)) / (range_m * range_m)

    def _rate(self, distance: float) -> float:
        snr = self._snr_at_range * math.pow(min(distance, 1.0), self._exponent)
        return self._bandwidth_hz * math.log(1.0 + snr) / _LOG_2

    def in_range(self, terminal: int, at_s: float) -> tuple[list[int], vec[float]]:
        """The nodes that a terminal reaches, and the rate to each."""
        track, rates, best = self._tracks[terminal], vec[float](), 0.0
        nodes: list[int] = []
        track.move_to(at_s)
        for node in self._nearby(track):
            if (distance := self._distance(track, node)) <= 1.0:
                nodes.append(node)
                rates = append(rates, rate := self._rate(distance))
                best = max(best, rate)
        if best:
            for other in self._unplaced:
                nodes.append(other)
                rates = append(rates, best)
        return nodes, rates

    def _reaches(self, track: _Track, node: int, at_s: float) -> bool:
        track.move_to(at_s)
        return self._distance(track, node) <= 1.0

    def breaks_s(self, terminal: int, node: int, start_s: float, until_s: float) -> float:
        """The first time from `start_s` on at which the node is out of range, or infinity."""
        track, before_s, after_s = self._tracks[terminal], start_s, start_s
        while self._reaches(track, node, after_s):
            if after_s >= until_s:
                return math.inf
            before_s, after_s = (
                after_s,
                min(track.stride_ends_s(after_s, self._strides_m[node]), until_s),
            )
        for _ in range(_HALVINGS if after_s > before_s else 0):
            if self._reaches(track, node, middle_s := (before_s + after_s) / 2.0):
                before_s = middle_s
            else:
                after_s = middle_s
        return after_s

    def transfer_s(self, terminal: int, node: int, bits: float, start_s: float) -> float:
        """If the link does not break."""
        track, at_s = self._tracks[terminal], start_s
        while True:
            track.move_to(at_s)
            rate = self._rate(self._distance(track, node))
            ends_s = track.stride_ends_s(at_s, self._strides_m[node])
            if bits <= rate * (ends_s - at_s):
                return at_s - start_s + bits / rate
            bits, at_s = bits - rate * (ends_s - at_s), ends_s
