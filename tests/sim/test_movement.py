"""Positions, ranges and movement. At its range a link carries a byte a second."""

import math
import zipfile

import numpy as np
import pytest

from offramp.errors import OfframpError
from offramp_controller.core.decision.context import LOCAL, REJECT
from offramp_sim.engine.simulation import Simulation
from offramp_sim.run import Run
from offramp_sim.scenario.coordinates import read_positions, read_tracks
from offramp_sim.scenario.model import load_scenario
from offramp_sim.scenario.variations import slowed
from offramp_sim.workload.movement import node_positions, terminal_tracks
from worlds import built_in, plain, play, scripted

ON_TIME, REFUSED = 1, 3


def street(*xs, terminal, path_loss=0, more_nodes=(), **changes):
    """Nodes along a line, each with a range of 100 m."""
    nodes = [{"speed_hz": 1, "range_m": 100, "positions": [[x, 0]]} for x in xs]
    links = {"model": "distance", "bandwidth_hz": 8, "path_loss": path_loss}
    return plain(terminal=terminal, nodes=[*nodes, *more_nodes], links=links, **changes)


@pytest.fixture
def driving(tmp_path):
    """From x = 50 at 10 m/s, so it leaves the range of a node at 0 after 5 s."""
    (tmp_path / "track.csv").write_text("time,x,y\n0,50,0\n100,1050,0\n")
    return {"tracks": tmp_path / "track.csv"}


@pytest.mark.parametrize(("x", "bits_per_s"), [(100, 8), (50, 8 * math.log2(5)), (101, None)])
def test_the_rate_follows_the_distance_and_a_node_out_of_range_is_masked(x, bits_per_s):
    site = street(0, terminal={"positions": [[x, 0]]}, path_loss=2)
    [task] = play(scripted(site, time=[0], size=4))[1]
    if bits_per_s is None:
        assert (task["node"], task["outcome"]) == (REJECT, REFUSED)
    else:
        assert task["upload_s"] == pytest.approx(32 / bits_per_s)


def test_a_moving_terminal_uses_the_node_that_is_in_range_then(driving):
    tasks = play(scripted(street(0, 300, terminal=driving), time=[0, 10, 20, 40]))[1]
    assert tasks["node"].tolist() == [0, REJECT, 1, REJECT]


def test_the_rate_changes_during_an_upload(driving):
    [task] = play(
        scripted(street(0, terminal=driving, path_loss=2), time=[0], size=6.68, work=0.1)
    )[1]
    xs = np.linspace(50, 50 + 10 * task["upload_s"], 1000)
    assert np.log2(1 + (100 / xs) ** 2).mean() * task["upload_s"] == pytest.approx(6.68, rel=0.01)
    assert task["upload_s"] > 1.3 * 6.68 / math.log2(5)  # as it would take at its first rate


@pytest.mark.parametrize(
    ("size", "work", "output"), [(7, 1, 0), (1, 7, 0), (1, 1, 7)], ids=["upload", "run", "reply"]
)
def test_a_task_whose_link_breaks_goes_on_to_its_fallback_at_once(driving, size, work, output):
    tasks = {"size_bytes": 1, "work_cycles": 1, "deadline_s": 100, "output_bytes": output}
    simulation = Simulation(
        scripted(street(0, 140, terminal=driving, tasks=tasks), time=[0], size=size, work=work)
    )
    simulation.step()
    task = simulation.task
    simulation.step(0)
    simulation.world.finish()
    assert (task.ran_on, task.outcome, task.given_up) == (1, ON_TIME, (("node-0", 0),))
    assert task.end_s == pytest.approx(5 + size + work + output)


def test_a_node_runs_on_with_a_task_whose_terminal_has_left(driving):
    groups = [
        {"speed_hz": 1, "cpu": "parallel"} | driving,
        {"speed_hz": 1, "cpu": "none", "positions": [[0, 0]]},
    ]
    site = street(0, terminal={}, terminals=groups)
    tasks = play(scripted(site, time=[0, 6], work=[10, 1], terminal=[0, 1]))[1]
    assert tasks["ran_on"].tolist() == [LOCAL, 0]
    assert tasks["end_s"] == pytest.approx([5 + 10, 10 + 1])


def test_the_budget_counts_a_run_whose_terminal_has_left(tmp_path):
    rows = [
        f"{10 * i + at_s},{x},0"
        for i in range(9)
        for at_s, x in ((0, 50), (1, 50), (2, 500), (9, 500))
    ]
    (tmp_path / "track.csv").write_text("\n".join(["time,x,y", *rows]))
    node = {"range_m": 100, "positions": [[0, 0]], "price_per_s": 1}
    site = plain(
        node, {"tracks": tmp_path / "track.csv"}, links={"model": "distance"}, budget={"amount": 7}
    )
    assert play(scripted(site, time=np.arange(0, 90, 10), work=3))[1]["price"].sum() == 6


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("who,time,x,y\na,0,1,1\nb,0,2,2\n", "two places at one time"),
        ("id,time,x,y\n1,0,1,1\n2,5,2,2\n", "no track has two points"),
        ("time,x,y\n46053.5,1,1\n46053.50006,2,2\n", "spreadsheet's dates"),
    ],
)
def test_tracks_that_would_be_misread_are_refused(tmp_path, content, cause):
    (tmp_path / "tracks.csv").write_text(content)
    with pytest.raises(OfframpError, match=cause):
        read_tracks(tmp_path / "tracks.csv", None, 9)


def test_a_fallback_that_is_out_of_range_by_then_is_passed_over(driving):
    [task] = play(scripted(street(0, -40, terminal=driving), time=[0], work=7), "greedy")[1]
    assert (task["outcome"], task["end_s"]) == (REFUSED, pytest.approx(5))


def test_a_node_with_no_position_is_reached_through_any_that_is_in_range(driving):
    cloud = {"speed_hz": 100}
    site = street(0, 140, terminal=driving, more_nodes=[cloud])
    tasks = play(scripted(site, time=[0, 30], size=8, work=50), "greedy")[1]
    assert tasks["ran_on"].tolist() == [2, REJECT]
    assert tasks["end_s"][0] == pytest.approx(8.5)


def test_random_waypoints_keep_to_the_area_the_speeds_and_the_pauses():
    scenario = built_in("city").scenario
    tracks = terminal_tracks(scenario, 0, 3000, None)
    for track in tracks[:40]:
        assert track[-1, 0] >= 3000
        assert (track[:, 1:] >= 0).all() and (track[:, 1:] <= [2000, 1000]).all()
        gaps_s, lengths_m = np.diff(track[:, 0]), np.hypot(*np.diff(track[:, 1:], axis=0).T)
        assert gaps_s[1::2] == pytest.approx(10) and not lengths_m[1::2].any()
        assert (np.abs(lengths_m[::2] / gaps_s[::2] - 1.25) <= 0.75 + 1e-9).all()
    shorter = terminal_tracks(scenario, 0, 30, None)[700]
    assert np.array_equal(shorter, tracks[700][: len(shorter)])


def test_nodes_with_no_positions_cover_the_area_evenly():
    points = np.array(node_positions(built_in("city").scenario))
    nearest_m = np.sort(np.hypot(*(points[:, None] - points).T), axis=1)[:, 1]
    assert len(points) == 125 and nearest_m.min() > 120 and nearest_m.max() < 135


def test_slowing_a_scenario_down_slows_its_tracks(driving):
    run = scripted(slowed(street(0, 300, terminal=driving), 10), time=[0, 100, 200])
    assert play(run)[1]["node"].tolist() == [0, REJECT, 1]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"node": {"range_m": 5}}, 'need links.model = "distance"'),
        ({"links": {"model": "distance"}}, "needs a node with range_m"),
        ({"links": {"model": "distance"}, "node": {"range_m": 5}}, "give links.area_m"),
        ({"node": {"positions": [[0, 0]]}}, "needs range_m"),
        ({"node": {"positions": [[0, 0]], "range_m": 5, "count": 2}}, "positions has 1"),
        ({"terminal": {"speed_m_per_s": 1, "tracks": "a.csv"}}, "give only one of"),
    ],
)
def test_a_layout_that_makes_no_sense_is_named(changes, cause):
    with pytest.raises(ValueError, match=cause):
        plain(**changes)


@pytest.mark.parametrize(
    "content",
    [
        b"x,y\n1.5,-2\n1500,0\n",
        b'\xef\xbb\xbfName,Y (m),X (m)\r\n"a, b",-2,1.5\r\n\r\nc,0,1.5 km',
        "Sites\nx;y\n1,5;-2\n1500;0\n".encode("utf-16"),
    ],
)
def test_positions_are_read_as_people_save_them(tmp_path, content):
    (tmp_path / "at.csv").write_bytes(content)
    assert read_positions(tmp_path / "at.csv", None) == ([[1.5, -2], [1500, 0]], None)


def test_degrees_become_metres_from_the_first_point_even_across_the_date_line(tmp_path):
    (tmp_path / "at.csv").write_text("lon,lat\n179.99,60\n-179.99,60.01\n")
    points, origin = read_positions(tmp_path / "at.csv", None)
    assert origin == (60, 179.99)
    assert points[1] == pytest.approx([1112, 1112], abs=1)  # at 60° a degree east is half as long


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "is empty"),
        ("1,2\n3,4\n", "needs a header with x and y"),
        ("x,y\n", "has no rows"),
        ("x,z\n1,2\n", "no column for y"),
        ("x,y\n1,2\n3,far\n", "row 3, y: found 'far'"),
        ("x,y\n1,5,2,5\n", "row 2: it has more cells"),
        ('x,y\n"1,500",2\n', "decimals or for thousands"),
        ("lat,lon\n144.9,-37.8\n", "row 2, latitude: .* at most 90"),
    ],
)
def test_a_bad_file_of_positions_is_named(tmp_path, content, cause):
    (tmp_path / "at.csv").write_text(content)
    with pytest.raises(OfframpError, match=cause):
        read_positions(tmp_path / "at.csv", None)


def test_tracks_come_from_a_column_that_names_them_or_from_an_archive(tmp_path):
    rows = ["2026-01-31 10:00:05,3,4", "2026-01-31 10:00:00,1,2", "2026-01-31T11:00:00Z,5,6"]
    named = [f"{i},{'aab'[i]},{row}" for i, row in enumerate(rows)]
    (tmp_path / "all.csv").write_text("\n".join(["id,vehicle,timestamp,x,y", *named]))
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        archive.writestr("tracks/2.csv", "\n".join(["time,x,y", rows[2]]))
        archive.writestr("tracks/1.csv", "\n".join(["time,x,y", *rows[:2]]))
        archive.writestr("__MACOSX/tracks/._1.csv", b"\0\5")
    for file in ("all.csv", "all.zip"):
        tracks = [each.tolist() for each in read_tracks(tmp_path / file, None, 9)[0]]
        assert tracks == [[[0, 1, 2], [5, 3, 4]], [[0, 5, 6]]]


def test_the_real_sites_and_tracks_run(tmp_path, public_data):
    (tmp_path / "melbourne.toml").write_text(f"""
        version = 1
        duration_s = 360
        slot_s = 5
        arrivals = {{ rate_per_s = 5 }}
        tasks = {{ size_bytes = "1 MB", work_cycles = 2e9, deadline_s = 5 }}
        links = {{ model = "distance", bandwidth_hz = "10 MHz" }}
        [[nodes]]
        speed_hz = 1e9
        range_m = 150
        positions = '{public_data / "eua/site-optus-melbCBD.csv"}'
        [[terminals]]
        speed_hz = 1e9
        cpu = "none"
        positions = '{public_data / "eua/users-melbcbd-generated.csv"}'
        tracks = '{public_data / "goal-trajectories/trajectories.zip"}'
    """)
    run = Run(load_scenario(tmp_path / "melbourne.toml"))
    assert (len(run.scenario.each_node), run.scenario.terminal_count) == (125, 816)
    assert len(run.tracks.by_group[0]) == 805
    sites = np.array(node_positions(run.scenario))
    assert math.dist(*sites[:2]) == pytest.approx(1950, abs=5)  # by the haversine formula
    figures, tasks = play(run, "d3qn")
    tracks = terminal_tracks(run.scenario, 0, 360, run.tracks)
    for task in tasks:
        track = tracks[task["terminal"]]
        at = [np.interp(task["arrival_s"], track[:, 0], track[:, axis]) for axis in (1, 2)]
        distances_m = np.hypot(*(sites - at).T)
        assert task["node"] == REJECT or distances_m[task["node"]] <= 150
    assert figures.violations == 0 and figures.outcomes["on_time"] > figures.tasks / 2
    assert ((tasks["node"] >= 0) & (tasks["ran_on"] != tasks["node"])).any()  # some links broke
