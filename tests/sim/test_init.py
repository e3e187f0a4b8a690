"""`offramp init` and `offramp check`."""

import json
import shlex
from pathlib import Path

import pytest

from in_process import call, result
from manual import ROOT
from offramp_controller.policies.bundle import bundle_path
from offramp_controller.service.config import load_config
from offramp_sim.scenario.model import load_scenario
from offramp_sim.scenario.site import daemon_config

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
