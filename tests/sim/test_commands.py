"""The command line, as users and their scripts see it."""

import json
import re
import subprocess
import sys
from importlib.resources import files
from types import SimpleNamespace

import pytest

from offramp.cli import main
from offramp_sim.evaluation.comparison import Comparison
from offramp_sim.evaluation.report import HtmlReport
from processes import daemon_process, offramp

KEYS = {
    *("tasks", "drop_rate", "mean_delay_s", "p99_delay_s", "high_priority_delay_s", "load_cv"),
    *("energy_j_per_task", "cost", "local_share", "violations", "decisions_sha256", "printed"),
}


@pytest.fixture
def call(capsys):
    """Runs a command in this process, and returns its exit code, output and errors."""

    def run(line):
        with pytest.raises(SystemExit) as stop:
            main(line.split())
        return stop.value.code, *capsys.readouterr()

    return run


def test_simulate_and_a_lockstep_replay_print_the_same_json(tmp_path):
    flags = ["--duration", 0.3, "--nodes", 5, "--work-error", 0.2, "--seed", 4, "--json"]
    simulated = json.loads(offramp("simulate", *flags).stdout)
    with daemon_process("--clock", "replay") as (_, address):
        seen = ["--metrics-file", tmp_path / "seen.prom"]
        replayed = json.loads(
            offramp("replay", "--lockstep", "--target", address, *seen, *flags).stdout
        )
    assert simulated.keys() >= KEYS
    assert replayed.items() >= simulated.items()
    count = f"offramp_harness_task_delay_seconds_count {simulated['tasks']}.0"
    assert count in (tmp_path / "seen.prom").read_text()


def test_compare_gives_means_and_paired_intervals(call):
    code, out, _ = call(
        "compare --policy greedy --policy d3qn --seeds 3 --duration 0.3 --bound --json"
    )
    result = json.loads(out)
    assert code == 0
    assert result["policies"]["d3qn"].keys() >= KEYS
    drop_rate = result["intervals"]["d3qn"]["drop_rate"]
    assert drop_rate["low"] < result["policies"]["d3qn"]["drop_rate"] < drop_rate["high"]
    assert result["differences"]["d3qn"]["cost"]["high"] < 0
    assert result["bound"]["drop_rate"]["mean"] < drop_rate["mean"]


def test_compare_says_which_policies_cannot_be_told_apart(call):
    line = "compare --policy two-choices --policy greedy --policy round-robin --duration 0.1"
    differences = json.loads(call(f"{line} --json")[1])["differences"]
    ties = [name for name, d in differences.items() if d["cost"]["low"] < 0 < d["cost"]["high"]]
    assert len(ties) == 1
    assert f"By cost, {ties[0]} cannot be told apart from two-choices with 5" in call(line)[1]


def test_ties_are_found_between_any_two_policies_and_by_either_figure():
    def seeds(costs, drop_rates):
        return [
            SimpleNamespace(cost=c, drop_rate=d) for c, d in zip(costs, drop_rates, strict=True)
        ]

    results = {
        "a": seeds([1, 2, 3], [0.1, 0.2, 0.3]),
        "b": seeds([5, 6, 7], [0.2, 0.1, 0.3]),
        "c": seeds([6, 5, 7], [0.7, 0.7, 0.85]),
    }
    assert Comparison(results, "a").ties() == [
        "By cost, c cannot be told apart from b with 3 seeds.",
        "By drop rate, b cannot be told apart from a with 3 seeds.",
    ]
    assert Comparison({name: each[:1] for name, each in results.items()}, "a").ties() == []


def test_a_rule_tuned_for_drops_gives_up_cost_for_them(call, tmp_path):
    """A drop counts for little here, so the cheapest setting saves energy by dropping."""
    scenario = tmp_path / "thrifty.toml"
    text = (files("offramp_sim.scenario") / "built_in" / "reference.toml").read_text()
    scenario.write_text(re.sub(r"(?m)^drop = .*", "drop = 0.01", text))
    line = f"compare --scenario {scenario} --policy priced --duration 0.1 --json --tune-for"
    cost, drops = (
        json.loads(call(f"{line} {aim}")[1])["policies"]["priced"] for aim in ("cost", "drops")
    )
    assert drops["drop_rate"] < cost["drop_rate"] - 0.01
    assert drops["cost"] > cost["cost"]


def test_curves_vary_the_weight_of_a_drop_but_score_by_the_scenarios(call, tmp_path):
    line = "compare --policy least-loaded --policy d3qn --seeds 2 --duration 0.4 --json"
    result = json.loads(call(f"{line} --curves {tmp_path / 'curves.html'}")[1])
    rule, learnt = result["curves"]["least-loaded"], result["curves"]["d3qn"]
    assert [point["drop_weight"] for point in learnt] == [0.5, 1, 2, 4, 8]
    cost = result["policies"]["least-loaded"]["cost"]
    assert [point["cost"]["mean"] for point in rule] == pytest.approx([cost] * 5)
    assert learnt[1]["cost"] == result["intervals"]["d3qn"]["cost"]
    assert learnt[-1]["drop_rate"]["mean"] < learnt[0]["drop_rate"]["mean"]
    page = (tmp_path / "curves.html").read_text()
    assert (page.count("<svg"), page.count("<td>d3qn")) == (1, 5)
    assert call(f"{line} --curves {tmp_path / 'absent' / 'curves.html'}")[:2] == (2, "")


def test_status_decide_drain_and_reload(call, serve):
    nodes = [{"name": "[bold]a\x1b", "services": ["blur"]}, {"name": "b", "services": ["blur"]}]
    target = f"--target {serve(policy='least-loaded', nodes=nodes).address}"
    assert call(f"drain b {target}")[0] == 0
    decision = json.loads(call(f"decide --service blur --deadline 5 --work 1e6 --json {target}")[1])
    assert (decision["placement"], decision["node"]) == ("edge", "[bold]a\x1b")
    assert "Serving d3qn" in call(f"reload --policy d3qn {target}")[1]
    code, _, error = call(f"reload --policy missing.onnx {target}")
    assert (code, "cannot read missing.onnx" in error) == (1, True)
    assert "loaded only when the daemon starts" in call(f"reload --policy os:getcwd {target}")[2]
    shown = call(f"status {target}")[1]
    assert all(text in shown for text in ("Policy d3qn", "[bold]a\\x1b", "draining"))


def test_fine_tuning_says_whether_it_helped(call, tmp_path):
    code, out, _ = call(f"train --from d3qn --scenario iot --updates 5 --out {tmp_path}")
    assert code == 0
    assert "On iot, the tuned policy is" in out


def test_a_policy_that_lacks_a_file_names_the_file(call, tmp_path, monkeypatch):
    (tmp_path / "needs_weights.py").write_text("open('weights.zip')")
    monkeypatch.chdir(tmp_path)
    code, _, error = call("simulate --policy needs_weights:Rule")
    assert (code, "weights.zip" in error) == (1, True)


@pytest.mark.parametrize(
    ("line", "code", "message"),
    [
        ("simulate --policy gredy", 2, "did you mean 'greedy'"),
        ("simulate --policy priced,d=1", 2, "no parameter 'd'"),
        ("simulate --policy nowhere:Rule", 1, "cannot import nowhere"),
        ("simulate --scenario referense", 2, "did you mean 'reference'"),
        ("simulate --scenario missing.toml", 1, "cannot read missing.toml"),
        ("simulate --rate 0", 2, "--rate"),
        ("simulate --rate 1e-9 --policy local", 1, "no task arrived"),
        ("simulate --eligibility 2", 2, "--eligibility"),
        ("simulate --fit", 2, "need --trace"),
        ("simulate --trace log.csv --map tim=x", 2, "did you mean 'time'"),
        ("replay --lockstep --speed 1", 2, "not both"),
        ("serve --listen nowhere", 2, "expected HOST:PORT"),
        ("status --watch --json", 2, "not both"),
        ("status --interval 1", 2, "needs --watch"),
        ("status --watch --interval nan", 2, "from 0.1 to 3600"),
        ("train --agents per-terminal", 2, "needs --policy bilevel"),
        ("export missing", 1, "holds no checkpoint"),
    ],
)
def test_a_mistake_gets_a_message_and_its_exit_code(call, line, code, message):
    found, out, error = call(line)
    assert (found, out) == (code, "")
    assert message in error


def test_a_daemon_that_has_stopped_is_named(call, serve):
    server = serve()
    server.close()
    code, _, error = call(f"status --target {server.address}")
    assert (code, f"no daemon answers at {server.address}" in error) == (1, True)


@pytest.mark.parametrize(
    ("code", "absent"),
    [
        ("import offramp", {"numba", "numpy", "onnxruntime"}),
        ("from offramp.cli import main; main(['--help'])", {"torch", "matplotlib"}),
        ("from offramp.cli import main; main(['--version'])", {"numpy", "grpc"}),
        ("from offramp.cli import main; main(['status', '--help'])", {"numba", "onnxruntime"}),
    ],
)
def test_heavy_libraries_load_only_when_needed(code, absent):
    script = f"import atexit, sys; atexit.register(lambda: print(*sys.modules)); {code}"
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    assert not absent & set(done.stdout.splitlines()[-1].split())


def test_users_text_stays_text_in_a_report(tmp_path):
    text, report = "<script>$\\x$</script>", HtmlReport("<b>")
    report.table([text], [[text]])
    report.bars({text: {text: 1.0}}, accented=[])
    report.write(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert "<script>" not in page
    assert "<td>&lt;script&gt;$\\x$&lt;/script&gt;</td>" in page
