"""Uplink rates from measured traces."""

import pickle

import numpy as np
import pytest

from in_process import call, result
from offramp.errors import OfframpError
from offramp_sim.evaluation.bound import hindsight_drop_rate
from offramp_sim.replay.harness import replay
from offramp_sim.run import Run
from offramp_sim.scenario.model import BUILT_IN, load_scenario
from offramp_sim.scenario.variations import slowed
from offramp_trainer.experiments.cases import suite_cases
from worlds import built_in, plain, play, scripted


@pytest.fixture
def links(tmp_path):
    """One packet in the first second, none in the next, and three in the last."""
    path = tmp_path / "link.up"
    path.write_text("500\r\n2001\r\n2001\r\n\r\n3000")
    return {"model": "measured", "files": [path]}


def test_a_trace_loops_and_an_outage_cuts_the_terminal_off(links):
    run = scripted(plain(links=links), time=np.arange(6) + 0.5, size=1500, work=0.01)
    figures, tasks = play(run)
    rates = tasks["uplink_bits_per_s"].tolist()
    start = rates.index(12_000)
    assert rates[start : start + 3] == [12_000, 0, 36_000]
    assert rates[:3] == rates[3:]
    assert tasks["upload_s"][[start, start + 2]].tolist() == pytest.approx([1, 1 / 3])
    assert (figures.outcomes["refused"], figures.violations) == (2, 0)
    assert hindsight_drop_rate(run) == pytest.approx(1 / 3)


def test_rates_follow_a_mean_and_a_slowdown(links):
    scaled = Run(plain(links=links | {"mean_bits_per_s": "4 Mbit/s"}))
    assert scaled.uplinks.rates[0].tolist() == pytest.approx([3e6, 0, 9e6])
    slow = Run(slowed(plain(links=links), 10))
    assert slow.uplinks.rates[0].tolist() == pytest.approx([1200, 0, 3600])


@pytest.mark.parametrize("policy", ["d3qn", "bilevel"])
def test_lockstep_equals_the_simulator_through_outages(serve, links, policy):
    links["files"][0].write_text("".join(f"{t}\n" for t in [*range(1, 200), 500]))
    control = {"window_s": 0.002 * (policy == "bilevel")}
    run = built_in(duration_s=0.25, links=links | {"mean_bits_per_s": 1e8}, control=control)
    figures, tasks = play(run, policy)
    cut_off = tasks["uplink_bits_per_s"] == 0
    assert 0.2 < cut_off.mean() < 0.6
    assert np.all(tasks["node"][cut_off] < 0) and np.any(tasks["node"] >= 0)
    assert replay(run, serve(policy=policy, clock="replay").address, None).figures == figures


def test_a_run_carries_its_rates_and_its_digest_follows_them(links):
    run = Run(plain(links=links))
    links["files"][0].write_text("1\n3000\n")
    assert Run(run.scenario).digest != run.digest
    links["files"][0].unlink()
    copy = pickle.loads(pickle.dumps(run)).with_seed(1).shortened(50)
    assert play(copy)[0] == play(run.with_seed(1).shortened(50))[0]


def test_a_scenario_finds_its_files_beside_it_and_the_flag_does_the_same(links, tmp_path):
    text = BUILT_IN["iot"].read_text()
    path = tmp_path / "site.toml"
    path.write_text(text.replace('model = "bilevel"', 'model = "measured"\nfiles = ["link.up"]'))
    assert load_scenario(path).links.files == tuple(links["files"])
    line = "simulate --policy greedy --uplink-mean 20Mbit/s --scenario"
    assert result(f"{line} {path}") == result(f"{line} iot --uplink {links['files'][0]}")
    assert "out in 33.3% of the slots" in call(f"{line} {path}")[2]


@pytest.mark.parametrize(
    ("content", "message"),
    [("1\n2.5\n", "row 2: found '2.5'"), ("0\n", "no time above 0"), ("9" * 13, "from its start")],
)
def test_a_wrong_file_names_the_cause(links, content, message):
    links["files"][0].write_text(content)
    with pytest.raises(OfframpError, match=message):
        Run(plain(links=links))


def test_the_public_uplinks_keep_their_packets_and_become_a_case(public_data):
    run = suite_cases(0.1, public_data)["measured-uplinks"]
    files = run.scenario.links.files
    as_measured = built_in(links={"model": "measured", "files": files})
    for file, rates, scaled in zip(
        files, as_measured.uplinks.rates, run.uplinks.rates, strict=True
    ):
        ticks = file.read_text().split()
        assert rates.mean() == pytest.approx(len(ticks) * 12_000 / (int(ticks[-1]) / 1000))
        assert (scaled.mean(), scaled.min()) == (pytest.approx(1e8), 0)
