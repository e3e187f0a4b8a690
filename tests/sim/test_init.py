"""`offramp init` and `offramp check`."""

import json
import shlex
from pathlib import Path

import numpy as np
import pytest

from in_process import call, result
from manual import ROOT
from offramp.errors import OfframpError
from offramp_controller.policies.bundle import bundle_path
from offramp_controller.service.config import load_config
from offramp_sim.scaffold import fitting
from offramp_sim.scenario.distributions import Distribution
from offramp_sim.scenario.model import load_scenario
from offramp_sim.scenario.site import daemon_config
from offramp_sim.scenario.variations import changed, slowed
from offramp_sim.workload.tasks import chunks

LOG = shlex.quote(str(ROOT / "examples" / "site" / "requests.csv"))


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_scaffolded_files_are_valid_and_run():
    assert (call("init")[0], call("init config")[0]) == (0, 0)
    files = result("check scenario.toml offramp.toml d3qn iot")["files"]
    assert [file["kind"] for file in files.values()] == ["scenario", "config", "bundle", "scenario"]
    assert result("simulate --scenario scenario.toml --policy greedy --duration 5")["tasks"] > 100
    config = load_config(Path("offramp.toml"))
    for written, made in zip(config.nodes, daemon_config("scenario.toml").nodes, strict=True):
        assert written.full_load_cycles == pytest.approx(made.full_load_cycles)
        assert written.model_copy(update={"full_load_cycles": made.full_load_cycles}) == made
    assert "# of one core" in Path("offramp.toml").read_text()


def test_nothing_is_overwritten_unasked():
    Path("scenario.toml").write_text("time\n0\n1\n")
    assert "scenario.toml exists" in call("init")[2]
    assert call("init --force --trace scenario.toml")[0] == 2
    assert Path("scenario.toml").read_text() == "time\n0\n1\n"
    assert call("init --force")[0] == 0
    assert load_scenario("scenario.toml").terminal_count == 20


def test_a_spreadsheets_log_gives_the_site_that_made_it():
    code, out, _ = call(f"init --trace {LOG} --deadline detect=250ms")
    site = load_scenario("scenario.toml")
    nodes = {node.name: node for node in site.nodes}
    speeds = {name: node.speed_hz / nodes["rack-b"].speed_hz for name, node in nodes.items()}
    assert speeds == pytest.approx({"gatehouse": 0.6, "rack-a": 1.5, "rack-b": 1}, rel=0.03)
    assert (code, nodes["gatehouse"].services, site.terminal_count) == (0, ("detect",), 12)
    assert site.arrivals.rate_per_s == pytest.approx(22, rel=0.05)
    assert [s.popularity for s in site.services] == pytest.approx([0.6, 0.1, 0.3], abs=0.03)
    assert site.services[0].deadline_s.expected == 0.25
    assert "The node is in the column 'Server'" in out
    assert "idle node: inspect" in out
    line = f"compare --scenario scenario.toml --trace {LOG} --policy recorded --policy least-loaded"
    compared = result(f"{line} --seeds 1")
    assert compared["recorded"]["repeated"] == 1500
    assert compared["differences"]["least-loaded"]["drop_rate"]["mean"] < 0


def test_a_faster_node_does_not_make_its_logged_tasks_heavier():
    call(f"init --trace {LOG}")
    line = f"simulate --scenario scenario.toml --trace {LOG} --policy recorded"
    before, path = result(line), Path("scenario.toml")
    path.write_text(path.read_text().replace('speed_hz = "3 GHz"', 'speed_hz = "30 GHz"'))
    assert result(line)["mean_delay_s"] < 0.9 * before["mean_delay_s"]


def test_work_and_run_times_give_true_speeds_and_names_stay_text():
    odd = 'a "b"\x7f\n[c] # é'
    rows = [(0, odd, 4e9, 2), (1, "local", 1e9, 2), (2, odd, 6e9, 3)]
    keys = ("time", "node", "work", "run_time")
    lines = [json.dumps(dict(zip(keys, row, strict=True)) | {"service": odd}) for row in rows]
    Path("log.jsonl").write_text("\n".join(lines))
    assert call("init --trace log.jsonl")[0] == call("init config --trace log.jsonl")[0] == 0
    [node] = load_config(Path("offramp.toml")).nodes
    assert (node.name, node.services, node.speed_hz, node.cores) == (odd, (odd,), 2e9, 4)
    assert load_scenario("scenario.toml").terminals[0].speed_hz.expected == 5e8


def test_a_log_of_times_alone_is_enough():
    Path("log.csv").write_text("Timestamp\n0\n1\n2\n")
    assert "There are 3 like nodes" in call("init --trace log.csv")[1]
    assert result("simulate --scenario scenario.toml --trace log.csv --policy greedy")["tasks"] == 3


def init_from(times_s, **columns):
    """What `init` prints for such a log, and the figures without and with it."""
    rows = zip(times_s, *columns.values(), strict=True)
    lines = [",".join(["time", *columns]), *(",".join(map(str, row)) for row in rows)]
    Path("log.csv").write_text("\n".join(lines))
    line = "simulate --scenario scenario.toml --policy greedy"
    return call("init --trace log.csv")[1], result(line), result(f"{line} --trace log.csv")


def test_each_service_keeps_its_own_sizes_and_work_with_their_zeros():
    random = np.random.default_rng(0)
    heavy = random.random(1000) < 0.1
    run_s = np.where(heavy, 0.6, 0.01 * (random.random(1000) > 0.2))
    out, alone, traced = init_from(
        np.cumsum(random.exponential(0.05, 1000)),
        service=np.where(heavy, "report", "ping"),
        size=np.where(heavy, 9000, 10),
        run_time=run_s,
    )
    ping, report = load_scenario("scenario.toml").services
    assert (ping.size_bytes.expected, report.size_bytes.expected) == (10, 9000)
    assert (ping.work_cycles.values, report.work_cycles.expected) == ((1, 3e7), 1.8e9)
    assert ping.work_cycles.weights == pytest.approx([0.2, 0.8], abs=0.03)
    assert alone["drop_rate"] == pytest.approx(traced["drop_rate"], abs=0.03)
    assert alone["mean_delay_s"] == pytest.approx(traced["mean_delay_s"], rel=0.25)
    assert "The scenario alone behaves like the log" in out


def test_a_distribution_of_values_takes_units_and_is_checked():
    site = changed(
        load_scenario("reference"),
        tasks={"deadline_s": {"values": ["1 s", "3 s"], "weights": [3, 1]}},
    )
    assert slowed(site, 2).tasks.deadline_s.expected == 3
    with pytest.raises(OfframpError, match="one weight for each of the 2 values"):
        changed(site, tasks={"size_bytes": {"values": [1, 2], "weights": [1]}})


def test_a_heavy_tail_keeps_its_mean_and_its_end():
    values = 1 + np.random.default_rng(0).pareto(1.3, 50_000)
    fitted = Distribution(**fitting.distribution(values, least=1e-9))
    assert fitted.expected == pytest.approx(values.mean(), rel=0.01)
    assert fitted.bounds[1] > np.quantile(values, 0.999)
    drawn = fitted.draw(np.random.default_rng(1), 50_000)
    assert np.median(drawn) == pytest.approx(np.median(values), rel=0.1)


@pytest.mark.parametrize("pattern", ["poisson", "bursty"])
def test_bursts_are_found_as_the_simulator_made_them(pattern):
    bursts = {"burst_factor": 6, "burst_share": 0.1, "burst_s": 2}
    arrivals = {"rate_per_s": 20, "pattern": pattern} | bursts
    site = changed(
        load_scenario("reference"), arrivals=arrivals, duration_s=4000, tasks={"priority": 1}
    )
    times_s = np.concatenate([tasks["arrival_s"] for tasks in chunks(site, seed=0)])
    found = fitting.bursts(np.bincount((times_s / 0.025).astype(int)), 0.025)
    assert found.pop("pattern", "poisson") == pattern
    assert found == pytest.approx(bursts if pattern == "bursty" else {}, rel=0.3)


def test_init_says_when_the_scenario_alone_is_unlike_its_log():
    evenly_s = np.arange(300) / 23
    out, alone, traced = init_from(evenly_s, run_time=[0.1] * 300, deadline=[0.13] * 300)
    assert alone["drop_rate"] > traced["drop_rate"] + 0.03
    assert "The scenario alone does not behave like the log" in out


def test_a_deadline_by_flag_overrides_the_scenarios_and_the_traces():
    call("init")
    Path("log.csv").write_text("time,service,deadline,work\n0,detect,5,1e15\n1,read-plate,7,1e15\n")
    line = "simulate --scenario scenario.toml --trace log.csv --policy greedy"
    for flags, delay_s in {
        "": 6,
        "--deadline detect=1s": 4,
        "--deadline detect=1s --deadline 3s": 2,
        "--map deadline=": 0.35,
        "--map deadline= --deadline detect=1.5": 1,
    }.items():
        assert result(f"{line} {flags}")["mean_delay_s"] == pytest.approx(delay_s)
    assert "did you mean 'detect'" in call(f"{line} --deadline detec=1s")[2]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.toml", 'version = 1\npolicy = "gredy"', "a.toml: unknown policy 'gredy'"),
        ("a.toml", 'version = 1\nlisten = "0.0.0.0:1"', "beyond loopback"),
        ("a.toml", 'version = 1\ntls_cert = "c"\ntls_key = "k"', "cannot read"),
        ("a.toml", "version = 2", "needs a newer Offramp"),
        ("a.toml", "version = 1\nslot_s = 1\n[arivals]", "did you mean 'arrivals'"),
        ("a.toml", "a = " + "[" * 5000 + "]" * 5000, "nested too deeply"),
        ("a.toml", "a = " + "1" * 5000, "too many digits"),
        ("a.onnx", bundle_path("d3qn").read_bytes()[:900], "not a whole ONNX model"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "bytes",
)
def test_check_names_the_cause_and_goes_on(name, content, message):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    code, out, error = call(f"check {name} reference")
    assert (code, message in error, "reference is a valid scenario" in out) == (1, True, True)


def test_raycloudsim_runs_in_its_own_units(public_data):
    trace = f"--trace {shlex.quote(str(public_data / 'raycloudsim' / '25N50E-testset.csv'))}"
    call(f"init {trace} --map size=TaskSize:Mbit --map deadline=DDL --map uplink=TransBitRate:Mbps")
    figures = result(f"simulate --scenario scenario.toml {trace} --policy greedy")
    assert (figures["tasks"], figures["violations"]) == (800, 0)
    assert 5 < figures["mean_delay_s"] < 60
    alone = result("simulate --scenario scenario.toml --policy greedy")
    assert alone["drop_rate"] == pytest.approx(figures["drop_rate"], abs=0.03)
