"""The rule `recorded`, and the decision log as a trace."""

import json

import pytest

from decision_logs import logged
from in_process import call, result
from offramp.errors import OfframpError
from offramp_sim.evaluation.recorded import simulate_recorded
from offramp_sim.replay.harness import replay
from offramp_sim.run import Run
from offramp_sim.traces.trace import read_trace
from worlds import built_in, plain, scripted

LINE = (
    '{"version":1,"time":%s,"terminal":"t","task_id":"1","service":"service-0","size":1,'
    '"work":1,"deadline":1,"priority":0.5,"node":null,"placement":"local"}\n'
)


def test_it_repeats_what_it_can_and_counts_the_rest_by_cause(tmp_path):
    nodes = [{"name": "slow", "speed_hz": 0.1, "queue_limit_tasks": 1}, {"speed_hz": 1}]
    site, path = plain(nodes=nodes, terminal={"cpu": "parallel"}), tmp_path / "log.csv"
    path.write_text("time,node\n0,SLOW\n1,slow\n20,gone\n30,\n40,local\n50,slow\n")
    figures, counts = simulate_recorded(Run(site, trace=read_trace(path, site)))
    assert counts == {"repeated": 3, "masked": 1, "unknown_node": 1, "no_node": 1}
    assert (figures.fallbacks, figures.violations) == (3, 0)
    assert figures.mean_delay_s == pytest.approx((11 + 1 + 1 + 1 + 1 + 11) / 6)


def test_a_daemons_log_replays_to_its_own_decisions_and_on_other_sites(serve, tmp_path):
    path = tmp_path / "decisions.jsonl"
    server = serve(policy="d3qn", clock="replay", decision_log=path)
    live = replay(built_in(duration_s=0.3), server.address, None).figures
    server.close()
    again = result(f"simulate --trace {path} --policy recorded")
    assert again["recorded"]["repeated"] == live.tasks == again["tasks"]
    assert again["decisions_sha256"] == live.decisions_sha256
    line = f"compare --trace {path} --policy recorded --policy greedy --seeds 1"
    today, larger = result(line), result(f"{line} --add-node node-7")
    assert today["differences"]["greedy"]["drop_rate"]["mean"] > 0.1
    assert larger["policies"]["greedy"]["drop_rate"] < today["policies"]["greedy"]["drop_rate"]
    assert larger["recorded"]["repeated"] == live.tasks
    assert call(f"init --trace {path} --out {tmp_path / 'site.toml'}")[0] == 0


def test_a_replays_refused_task_ends_when_it_is_refused_not_at_its_deadline(serve, tmp_path):
    path = tmp_path / "outcomes.jsonl"
    server = serve(policy="least-loaded", clock="replay", outcome_log=path)
    site = plain(nodes=[{"speed_hz": 1, "queue_limit_tasks": 1}], terminal={"cpu": "none"})
    replay(scripted(site, time=[0, 1], work=3, deadline=5), server.address, None)
    server.close()
    assert {line["outcome"]: line["delay_s"] for line in logged(path)}["refused"] == 0


def test_a_log_from_the_wall_clock_reads_too(serve, tmp_path):
    path = tmp_path / "decisions.jsonl"
    server = serve(decision_log=path)
    for flags in ("--work 1e6", "--no-local"):
        result(f"decide --service service-0 --deadline 1 --target {server.address} {flags}")
    server.close()
    trace = read_trace(path, built_in().scenario)
    assert (len(trace), trace.node_names) == (2, ("local", "reject"))
    assert 0 < trace.duration_s < 60


def test_torn_lines_are_skipped_and_named_and_a_line_glued_to_one_is_kept(tmp_path):
    path = tmp_path / "decisions.jsonl"
    torn = (LINE % 9)[:40]
    path.write_text(LINE % 1 + torn + "\0\0" + LINE % 2 + LINE % 4 + torn)
    trace = read_trace(path, built_in().scenario)
    assert trace.columns["time"].tolist() == [0, 1, 3]
    assert "Skipped what a crash tore: rows 2, 4." in trace.notes


@pytest.mark.parametrize("before", [0, 60])
def test_a_newer_log_is_refused(tmp_path, before):
    path = tmp_path / "decisions.jsonl"
    path.write_text(LINE % 1 * before + json.dumps(json.loads(LINE % 2) | {"version": 2}))
    with pytest.raises(OfframpError, match=f"row {before + 1}: version 2 needs a newer Offramp"):
        read_trace(path, built_in().scenario)


@pytest.mark.parametrize(
    ("line", "code", "message"),
    [
        ("simulate", 2, "needs --trace"),
        ("compare --trace log.csv", 2, "--map node=COLUMN"),
        ("compare --trace log.csv --map node=host", 1, "none of the trace's nodes, such as 'a'"),
        ("simulate --trace log.csv --map node=host --placement softmax", 2, "would override"),
        ("serve", 2, "only simulate and compare"),
    ],
)
def test_where_it_cannot_work_it_says_why(tmp_path, monkeypatch, line, code, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "log.csv").write_text("time,host\n0,a\n")
    found, _, error = call(f"{line} --policy recorded")
    assert (found, message in error) == (code, True)
